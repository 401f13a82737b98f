"""The fixes that spare single calls, whatever the dataset does around them.

| File | Job |
|---|---|
| `table.py` | the libraries' readers and fixed operations. A new one is a line there |
| `hooking.py` | routes their calls, and those of named functions, to a fix |
| `keys.py` | names a call by its arguments, files, code and state |
| `running.py`, `serving.py` | find and store results, in the sample cache's store |
| `readers.py`, `pillow.py` | serve the table's calls and the user's functions, and Pillow |
| `blanks.py` | stands in for an array that only feeds another cached call |
| `libraries.py`, `memos.py` | MONAI, Hugging Face datasets, and a dataset's own dict |
| `choosing.py` | finds what is worth caching |
| `hoisting.py` | keeps in memory what every sample sets up anew |
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from dlprof.config.options import Rule
from dlprof.fixes.base import Candidate, Fix, FixContext, LoaderHooks, Refusal

THEN = " > "  # in a chain, between a call and one that takes its result
CHAIN = re.compile(rf"[\w.:]+({THEN}[\w.:]+)*")
Names = Annotated[
    Any,
    Rule(
        "a list of calls, such as [cv2.imread, cv2.imread > cv2.resize]",
        lambda v: type(v) is list and all(type(e) is str and CHAIN.fullmatch(e) for e in v),
    ),
]


@dataclass(frozen=True)
class CallCache(Fix):
    """Caches the results of readers, and of the fixed operations that follow them."""

    name = "call_cache"
    group = "cache"
    warms_up = True
    depends_on = ("dataset", "transforms")

    calls: Names

    @property
    def defers_images(self) -> bool:
        return any(each.startswith("PIL.") and THEN in each for each in self.calls)

    @classmethod
    def candidates(cls, context: FixContext) -> Iterator[Candidate]:
        from dlprof.fixes.calls import choosing

        if context.profile["epochs"] > 1 and (found := choosing.best(context)):
            yield found

    @classmethod
    def before_the_survey(cls) -> None:
        from dlprof.fixes.calls.readers import hook_openers
        from dlprof.instrument.core.hooks import now_and_after_imports

        now_and_after_imports(cls, hook_openers)

    def install(self, loader: Any, fixes: Sequence[Fix]) -> LoaderHooks | Refusal:
        from dlprof.fixes.calls import running

        return running.install(self, loader, fixes)


@dataclass(frozen=True)
class Hoist(Fix):
    """Makes a call that gives the same result for every sample only once in each worker."""

    name = "hoist"
    depends_on = ("dataset", "transforms")

    calls: Names

    @classmethod
    def candidates(cls, context: FixContext) -> Iterator[Candidate]:
        from dlprof.fixes.calls import hoisting

        if found := hoisting.best(context):
            yield found

    def install(self, loader: Any, fixes: Sequence[Fix]) -> LoaderHooks:
        from dlprof.fixes.calls import hoisting

        return hoisting.install(self, loader)
