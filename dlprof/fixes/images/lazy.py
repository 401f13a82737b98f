"""Pillow images that have their size and metadata at once, and their pixels when those are used."""

from typing import Any, ClassVar

from PIL import Image

Box = tuple[int, int, int, int]


class LazyImage(Image.Image):
    """An undecoded image. Any use of its pixels turns it into the one Pillow would have given."""

    real_class: ClassVar[type[Image.Image]] = Image.Image
    _source: Any

    def decode(self) -> None:
        """Set `im`."""
        raise NotImplementedError

    @property
    def im(self) -> Any:
        self.decode()
        return self.im

    @im.setter
    def im(self, core: Any) -> None:
        del self._source
        self.__class__ = self.real_class  # type: ignore[assignment]
        self.im = core

    def load(self) -> Any:
        return _PixelAccess(self)

    def putpalette(self, *args: Any, **kwargs: Any) -> None:
        self.decode()  # Pillow's `load` is what hands the palette on
        self.putpalette(*args, **kwargs)

    def close(self) -> None:
        self.im = None
        self.close()

    def __eq__(self, other: object) -> bool:
        for image in (self, other):
            if isinstance(image, LazyImage):
                image.decode()
        return self == other

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.decode()
        return self.__reduce_ex__(protocol)


class CroppedLazily(LazyImage):
    """A lazy RGB image whose copies and crops are lazy too."""

    _box: Box

    def copy(self) -> Image.Image:
        if self._is_current():
            return self._part(self._box)
        self.decode()
        return self.copy()

    __copy__ = copy

    def convert(self, mode: str | None = None, *args: Any, **kwargs: Any) -> Image.Image:
        if mode == "RGB" and not (args or kwargs):
            return self.copy()
        self.decode()
        return self.convert(mode, *args, **kwargs)

    def crop(self, box: Any = None) -> Image.Image:
        if self._is_current() and box is not None and all(type(edge) is int for edge in box):
            left, top, right, bottom = box
            if 0 <= left < right <= self.width and 0 <= top < bottom <= self.height:
                x, y = self._box[:2]
                return self._part((x + left, y + top, x + right, y + bottom))
        self.decode()
        return self.crop(box)

    def _is_current(self) -> bool:
        raise NotImplementedError

    def _part(self, box: Box) -> Image.Image:
        raise NotImplementedError


class _PixelAccess:
    """Stands in for the result of `load()`, which is hardly ever used."""

    def __init__(self, image: Image.Image) -> None:
        self._image = image

    def __getitem__(self, place: Any) -> Any:
        return self._image.getpixel(place)

    def __setitem__(self, place: Any, colour: Any) -> None:
        self._image.putpixel(place, colour)
