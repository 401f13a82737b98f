"""The calls of libraries whose result depends only on their arguments, files and settings."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from dlprof.fixes.cache.codec import Unstorable
from dlprof.fixes.calls.keys import Opened, WholeFile


class Takes(Enum):
    """What a call's first argument is."""

    FILE = auto()  # a path, an open file, or a file's bytes
    TEXT = auto()  # the same, but a string is the text itself
    RESULT = auto()  # what another cached call has just returned. Other calls of it may be random
    VALUE = auto()  # anything, which has to be seen to repeat


class Row(NamedTuple):
    path: str  # module:attribute
    takes: Takes = Takes.FILE
    # Returns what the result depends on, if not just the arguments. It may raise `Unstorable`.
    inputs: Callable[..., tuple[Any, ...]] | None = None
    opener: str | None = None  # the method that gives `self` its file

    @property
    def name(self) -> str:
        """Its name in a plan."""
        module, _, attribute = self.path.partition(":")
        return f"{module.partition('.')[0]}.{attribute}"


def _require(is_true: object) -> None:
    if not is_true:
        raise Unstorable("it is called in a way that is not known")


def _npz_member(file: Any, name: str) -> tuple[Any, ...]:
    _require(file.zip and any(each.compress_type for each in file.zip.filelist))
    return WholeFile(file.zip.fp), name, file.allow_pickle


def _nibabel_voxels(proxy: Any, slicer: Any) -> tuple[Any, ...]:
    _require(isinstance(proxy.file_like, str) and not proxy._keep_file_open)
    return proxy.file_like, slicer, proxy._shape, proxy._dtype, proxy._offset, proxy.order


def _h5py_part(data: Any, part: Any, new_dtype: Any = None) -> tuple[Any, ...]:
    _require(data._readonly and data.compression and data.name)
    _require((file := data.file).driver == "sec2" and not file.swmr_mode)
    return WholeFile(file.id.get_vfd_handle(), file.filename), data.name, part, new_dtype


def _yaml_document(stream: Any, Loader: Any) -> tuple[Any, ...]:
    makers = [*Loader.yaml_constructors.values(), *Loader.yaml_multi_constructors.values()]
    _require(all(each.__module__.startswith("yaml.") for each in makers))
    _require(Loader.__name__.endswith(("SafeLoader", "FullLoader")))
    rules = sorted({repr(e) for own in Loader.yaml_implicit_resolvers.values() for e in own})
    return stream, Loader, rules


def _of_a_decoder(decoder: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    return Opened(decoder), args, kwargs


def _resampler(step: Any, waveform: Any) -> tuple[Any, ...]:
    return waveform, step.orig_freq, step.new_freq, getattr(step, "kernel", None)


def _features(extractor: Any, speech: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    _require(not getattr(extractor, "dither", 0))
    return speech, vars(extractor), args, kwargs


def _as_given(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    return *args[:1], args[1:], kwargs


IMAGE_DECODERS = ("decode_image", "decode_jpeg", "decode_png", "decode_webp", "decode_gif")
WHISPER = "transformers.models.whisper.feature_extraction_whisper"

ROWS = (
    Row("cv2:imread"),
    Row("cv2:imdecode"),
    *(Row(f"cv2:{name}", Takes.RESULT) for name in ("cvtColor", "resize", "copyMakeBorder")),
    *(Row(f"torchvision.io.image:{name}") for name in (*IMAGE_DECODERS, "read_image")),
    *(Row(f"torchcodec.decoders:{name}") for name in IMAGE_DECODERS),
    Row("torchvision.transforms.functional:resize", Takes.RESULT),
    Row(
        "torchcodec.decoders:AudioDecoder.get_samples_played_in_range",
        inputs=_of_a_decoder,
        opener="__init__",
    ),
    Row("nibabel.arrayproxy:ArrayProxy._get_unscaled", inputs=_nibabel_voxels),
    Row("numpy.lib.npyio:NpzFile.__getitem__", inputs=_npz_member),
    Row("h5py:Dataset.__getitem__", inputs=_h5py_part),
    Row("soundfile:read"),
    Row("librosa.core.audio:load"),
    Row("torchaudio:load"),
    Row("librosa.core.audio:resample", Takes.VALUE),
    Row("soxr:resample", Takes.VALUE),
    Row("scipy.signal:resample_poly", Takes.VALUE),
    Row("torchaudio.functional:resample", Takes.VALUE),
    Row("torchaudio.transforms:Resample.forward", Takes.VALUE, _resampler),
    Row(f"{WHISPER}:WhisperFeatureExtractor.__call__", Takes.VALUE, _features),
    Row("json:loads", Takes.TEXT),
    Row("yaml:load", Takes.TEXT, _yaml_document),
    Row("numpy:loadtxt"),
    Row("numpy:genfromtxt"),
    Row("pandas:read_csv"),
)


def inputs_of(row: Row, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Return what a call reads, and then all else that its result depends on."""
    try:
        inputs = (row.inputs or _as_given)(*args, **kwargs)
    except (AttributeError, TypeError, ValueError) as error:  # another version of the library
        raise Unstorable(f"it is called in a way that is not known ({error})") from None
    _require(args and kwargs.get("out") is None and kwargs.get("dst") is None)
    return inputs
