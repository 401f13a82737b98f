"""What was run, where, and how it ended."""

from typing import Any, Literal

from typing_extensions import NotRequired, TypedDict

from dlprof.records.schema.common import Frame, Json, OfRank, Status

CountedBy = Literal["config", "indices", "adapter", "structure"]
# What dlprof may be unable to tell of a loader: what is in each sample, what a batch costs to hand
# over, and which worker made it when.
Untold = Literal["samples", "handover", "schedule"]


class Filesystem(TypedDict):
    type: str
    mount: str
    path: str


class Environment(TypedDict):
    dlprof: str
    python: Json
    torch: Json | None
    torchvision: Json | None
    numpy: Json | None
    pillow: Json | None
    packages: dict[str, str]
    platform: str
    host: str
    cpu_model: str | None
    logical_cores: int | None
    physical_cores: int | None
    allowed_cores: int
    usable_cores: float
    ram_bytes: int
    memory_limit_bytes: int | None
    shm_bytes: int | None
    shm_free_bytes: int | None
    gpus: list[Json]
    dataset_filesystem: Filesystem | None
    variables: dict[str, str | None]
    directory: str
    git: Json | None
    seed: int | None
    code: NotRequired[dict[str, str]]
    sources: NotRequired[dict[str, str]]


class Difference(TypedDict):
    key: str
    a: Any
    b: Any


class RerunOf(TypedDict):
    directory: str
    config_hash: str | None
    changes: list[Difference]


class Provenance(TypedDict, total=False):
    overrides: list[str]
    swept: Json
    links: dict[str, str]
    watched: list[str]
    proved: list[str]
    fixed: list[str]
    attached: list[str]
    job: str
    merged: int
    rerun_of: RerunOf


class Header(Provenance):
    """The first record. `links` are the config's interpolations, `watched` is a watched
    command, `proved` are the two commands of a proof, `fixed` is one that was sped up, and
    `attached` one that was seen from outside. `job` is Slurm's attempt, and `merged` the number of
    nodes whose parts were merged."""

    kind: Literal["run"]
    schema: int
    started: str
    config: Json
    config_hash: str | None
    environment: Environment


class Trial(TypedDict):
    """Written when a trial ends."""

    kind: Literal["trial"]
    trial: int
    label: str
    repeat: int
    overrides: list[str]
    status: Status
    error: str | None


class Collection(TypedDict):
    name: str
    items: int
    bytes: int
    frame: NotRequired[Frame]


class Script(TypedDict):
    path: str | None
    module: str | None
    args: list[str]
    as_a_rank: NotRequired[bool]  # it had RANK or LOCAL_RANK in its environment
    python: NotRequired[str]
    directory: NotRequired[str | None]  # in which it started
    environment: NotRequired[str | None]  # names a private file with its variables


class Description(TypedDict):
    """The settings and properties that can be read from a loader and its dataset."""

    batch_size: int | None
    max_images: NotRequired[int | None]
    num_workers: int | None
    prefetch_factor: int | None
    persistent_workers: bool | None
    pin_memory: bool | None
    drop_last: bool | None
    in_order: bool | None
    timeout: float | None
    type: str | None
    sampler: str | None
    shuffles: bool
    reads_batches: bool
    largest_collection: Collection | None
    precedes_training: NotRequired[bool]  # another loader is named for that
    is_training: bool
    start_method: str | None
    dropped_options: list[str]
    length: int | None
    dataset_type: str | None
    dataset_length: int | None
    is_stream: bool
    sample_data: bool
    notes: list[str]
    torch_threads: int
    shards: NotRequired[int]
    dataset_at: NotRequired[Frame]  # the user's __getitem__ or __iter__
    cannot_tell: NotRequired[list[Untold]]
    spelling: NotRequired[dict[str, str]]  # of settings named differently from DataLoader's
    is_a_dataloader: NotRequired[bool]  # absent if it is one or wraps one


class Followed(Description):
    probe_problem: str | None
    counted_by: CountedBy


class LoaderFacts(Followed):
    dataset_build_s: float | None
    loader_build_s: float | None
    warmup: int
    probes: bool
    device: NotRequired[str]
    script: NotRequired[Script]
    built_at: NotRequired[str]
    node: NotRequired[str]
    world_size: NotRequired[int]


class Loader(OfRank, LoaderFacts):
    """The settings in effect on one rank. `length` is in batches."""

    kind: Literal["loader"]
    time_s: float


class Note(OfRank):
    """What to know before trusting a result, such as that a probe failed."""

    kind: Literal["note"]
    code: str
    message: str
