"""The state that the Hydra app shares with its jobs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from dlprof.records import schema

if TYPE_CHECKING:
    from dlprof.records.run import Run
    from dlprof.supervisor.cluster import Cluster


@dataclass
class Launch:
    """The state of a run or sweep, mostly filled in by the checks before its first job."""

    directory: Path | None = None
    swept_keys: list[str] = field(default_factory=list)
    jobs: int | None = None
    cluster: "Cluster | None" = None  # under torchrun
    recorded: dict[str, schema.Provenance] = field(
        default_factory=dict
    )  # a rerun's, for each job's header
    run: "Run | None" = None  # a single run's records, which a full disk may lack
    unchecked: Callable[[], None] | None = None  # a check that is put off until the run fails
    is_full: bool = False  # the terminal gets the whole report
