"""What a stack of a training loop is doing, as far as the names in it tell."""

import dis
import linecache
import re
from collections.abc import Collection
from functools import lru_cache
from itertools import takewhile
from types import CodeType, FrameType
from typing import Literal, NamedTuple

from dlprof.probes.places import (
    USER,
    WAITING_NATIVELY,
    Place,
    Places,
    called_at,
    name_of,
    native_callee,
)
from dlprof.records import schema

Doing = schema.LoopActivity | Literal["model", "saving"]
Clue = Doing | Literal["named"]  # as data work is, which a function of the model may also be

DATA_MODULES = re.compile(
    r"(torchvision\.(transforms|io)|torchaudio\.(transforms|compliance)|albumentations|imgaug|PIL"
    r"|kornia\.augmentation|monai\.transforms|timm\.data\.(mixup|random_erasing|auto_augment)"
    r"|librosa|(torch_)?audiomentations|tokenizers|sentencepiece|tiktoken|skimage"
    r"|transformers\.(.*\.)?(tokenization|image_processing|feature_extraction|processing)_\w+)\b"
)
DATA_WORDS = re.compile(
    r"augment|transform(?!er)|tokeni[sz]|pre_?process|collate|mixup|cutmix|^cv2\.", re.IGNORECASE
)
STEP_WORDS = re.compile(r"step|train|loss|criterion|epoch|model", re.IGNORECASE)
MODEL_MODULES = re.compile(r"torch\.(autograd|optim|distributed|amp|_dynamo|_inductor)\b")
COPYING = re.compile(r"to_device|transfer_batch|_prepare_inputs?$|\.(to|cuda|pin_memory)$")
SAVING = re.compile(r"(^|[._])save($|_(file|model|pretrained|state|checkpoint|ckpt))")
BLOCKING = re.compile(r"^(threading\..*(wait|join|acquire|lock)|selectors\..*select)$")
FETCHING = re.compile(r"\s*(for .* in |[\w, ]+= *next\()")


class Sighting(NamedTuple):
    place: Place  # the innermost line of the user's
    doing: Doing | None
    leaf: tuple[CodeType, int]  # the innermost code, and its instruction


class Activities:
    def __init__(self, loop: Collection[CodeType]) -> None:
        """`loop` has the code that fetches, whose names say nothing about one of its lines."""
        self._places = Places(None)
        self._known: dict[CodeType, Clue | None] = dict.fromkeys(loop)

    def see(self, frames: list[FrameType]) -> Sighting | None:
        """The innermost frame comes first."""
        if not (frames := self._places.without_ours(frames)):
            return None
        code, line, instruction, callee = self._places.place(frames)
        doing = _decided([clue for frame in frames if (clue := self._clue(frame))])
        for frame in takewhile(lambda frame: frame.f_code is not code, frames):
            if doing in ("data_work", "copy") and self._clue(frame) == doing:
                callee = name_of(frame)  # in the end the outermost, which is what was asked for
        leaf = frames[0]
        return Sighting((code, line, instruction, callee), doing, (leaf.f_code, leaf.f_lasti))

    def _clue(self, frame: FrameType) -> Clue | None:
        if frame.f_code not in self._known:
            self._known[frame.f_code] = self._classify(frame)
        return self._known[frame.f_code]

    def _classify(self, frame: FrameType) -> Clue | None:
        code, name = frame.f_code, name_of(frame) or ""
        own_name = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
        if SAVING.search(name):
            return "saving"
        if DATA_MODULES.match(name):
            return "data_work"
        if COPYING.search(name):
            return "copy"
        if self._places.origin(frame) == USER and _is_data_work(own_name):
            is_a_network = code.co_name == "forward" and "transform" in own_name.lower()
            return "model" if is_a_network else "named"
        if code.co_name in ("forward", "backward") or MODEL_MODULES.match(name):
            return "model"
        return "waiting" if BLOCKING.match(name) else None


def _decided(clues: list[Clue]) -> Doing | None:
    """The innermost one decides, unless it is only a name inside the model."""
    if not clues:
        return None
    if "saving" in clues:
        return "saving"
    if (first := clues[0]) != "named":
        return first
    return "model" if "model" in clues else "data_work"


def _is_data_work(name: str) -> bool:
    return bool(DATA_WORDS.search(name)) and not STEP_WORDS.search(name.rpartition(".")[2])


def _replaces_a_batch(code: CodeType, instruction: int) -> bool:
    """To assign takes time only where it frees what the variable held."""
    if not dis.opname[code.co_code[max(0, instruction)]].startswith("STORE_"):
        return False
    line = next((n for start, end, n in code.co_lines() if start <= instruction < end), None)
    return bool(FETCHING.match(linecache.getline(code.co_filename, line or 0)))


@lru_cache(maxsize=4096)
def doing_natively(code: CodeType, instruction: int) -> Doing | None:
    """A native call has no frame, so this goes by its text. It may read the source file."""
    call, name = called_at(code, instruction) or "", native_callee(code, instruction) or ""
    if _replaces_a_batch(code, instruction):
        return "freeing"
    if WAITING_NATIVELY.search(name):
        return "waiting"
    if COPYING.search(name):
        return None if "cpu" in call.removeprefix(name) else "copy"
    return "data_work" if "(" not in name and _is_data_work(name) else None
