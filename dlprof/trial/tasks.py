"""The things that a workload can ask a trial to do. Each takes the trial and its own options."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from dlprof.config.options import Config
from dlprof.datasets import script
from dlprof.instrument.loaders.devices import Device, Step
from dlprof.instrument.objects.datasets import find_dataset_hook
from dlprof.instrument.objects.transforms import bypass_transforms
from dlprof.instrument.worker.probe import uncollated
from dlprof.records import labelled
from dlprof.trial import emulation, overview
from dlprof.trial.build import Pipeline, Trial
from dlprof.trial.emulation import Replay
from dlprof.trial.loop import Consumer, measure
from dlprof.trial.model import Model, trace

MAIN_LOADER = "train"
REPLAYED_LOADER = "cached"
UNCOLLATED = f"{uncollated.__module__}.{uncollated.__name__}"
ONE_BY_ONE = {
    "_target_": "dlprof.loaders.torch_loader.torch_loader",
    "batch_size": None,
    "shuffle": True,
    "collate_fn": UNCOLLATED,
}
# The videos whose reads are kept for `source_time`, each of which is opened again afterwards.
VIDEOS_TIMED = 200
DISCARD = Consumer(Device("cpu", False, ()).consumer(None))


def fetch(trial: Trial, step_time: float | list[float]) -> None:
    step = emulation.emulated_step(trial.device, step_time)
    _measure_with_step(trial, MAIN_LOADER, _main_pipeline(trial), step)
    _measure_test_datasets(trial, step)


def feed_model(
    trial: Trial,
    trains: bool,
    amp: bool | str,
    warmup_steps: int,
    replayed: bool = False,
    trace_steps: int = 0,
    trace_file: str = "",
) -> None:
    pipeline = _main_pipeline(trial)
    model = Model(trial, pipeline.dataset, trains, amp)
    consume = trial.device.consumer(
        model.train if trains else model.evaluate, find_dataset_hook(pipeline.dataset, "on_device")
    )
    consumer = Consumer(consume, trial.device.name, warmup_steps, model.shares_gradients)
    if replayed:
        replay = Replay(trial.session, pipeline.loader())
        measure(trial.session, REPLAYED_LOADER, lambda: replay, consumer)
        return
    if trace_steps:
        path = None if trial.session.rank else Path(trace_file)
        consumer = replace(
            consumer, afterwards=partial(trace, consume, steps=trace_steps, path=path)
        )
    _measure(trial, MAIN_LOADER, pipeline, consumer)
    del pipeline
    _measure_test_datasets(trial, model.evaluate, warmup_steps)


def rung(trial: Trial, reach: Literal["records", "samples", "collated", "consumer"]) -> None:
    """Time the pipeline as far as `reach`, with no device behind it."""
    loader = trial.config["loader"]
    if reach in ("records", "samples"):
        is_adjustable = {"collate_fn", "persistent_workers"} <= loader.keys()
        loader = loader | {"collate_fn": UNCOLLATED} if is_adjustable else ONE_BY_ONE
    pipeline = Pipeline(trial, trial.config["dataset"], loader, has_device=False)
    if reach == "records" and not bypass_transforms(pipeline.dataset):
        return

    def build() -> Any:
        built: Any = pipeline.loader()
        if reach == "collated":
            built.collate_fn = _Discarding(built.collate_fn)
            built.dlprof_describe_batch = lambda _: None
        return built

    _measure(trial, MAIN_LOADER, pipeline, DISCARD, build)


@dataclass(frozen=True)
class _Discarding:
    collate: Callable[[Any], Any]

    def __call__(self, samples: Any) -> None:
        self.collate(samples)


def sample(trial: Trial) -> None:
    pipeline = Pipeline(trial, trial.config["dataset"], ONE_BY_ONE)
    seconds: dict[str, list[float]] = {}

    def keep(file: str, took: float) -> None:
        if file in seconds or len(seconds) < VIDEOS_TIMED:
            seconds.setdefault(file, []).append(took)

    if videos := find_dataset_hook(pipeline.dataset, "videos"):
        videos.on_read = keep
    _measure(trial, MAIN_LOADER, pipeline, DISCARD)
    for record in overview.source_times(seconds):
        trial.session.record(labelled(record, loader=MAIN_LOADER))


def describe(trial: Trial) -> None:
    pipeline = Pipeline(trial, trial.config["dataset"], ONE_BY_ONE)
    trial.session.announce("reading a sample and inspecting its sources")
    trial.session.record(overview.overview(pipeline.dataset, pipeline.dataset_build_s))


def describe_script(trial: Trial) -> None:
    """Send the borrowed loader's config. A part that is an object becomes a target for it."""
    settings = {
        name: part
        if isinstance(part, int | float | str | None)
        else {"_target_": f"{script.__name__}.part", "name": name}
        for name, part in script.borrowed_parts.items()
    }
    trial.session.journal.send({"event": "script", "settings": settings})


def _main_pipeline(trial: Trial) -> Pipeline:
    return Pipeline(trial, trial.config["dataset"], trial.config["loader"])


def _measure_test_datasets(trial: Trial, step: Step | None, warmup: int = 0) -> None:
    for name, dataset in trial.config["test_datasets"].items():
        options = {key: value for key, value in dataset.items() if key != "batch_size"}
        loader = _for_testing(trial.config["loader"], dataset.get("batch_size"))
        _measure_with_step(trial, str(name), Pipeline(trial, options, loader), step, warmup)


def _for_testing(loader: Config, batch_size: int | None) -> Config:
    """Return the main loader's settings, changed to read every sample once and in order."""
    changes: dict[str, Any] = {"shuffle": False, "drop_last": False, "for_testing": True}
    changes |= {"sampler": None, "batch_sampler": None}
    sized = {"batch_size": batch_size, "total_batch_size": None} if batch_size else {}
    return loader | {key: value for key, value in changes.items() if key in loader} | sized


def _measure_with_step(
    trial: Trial, name: str, pipeline: Pipeline, step: Step | None, warmup: int = 0
) -> None:
    consume = trial.device.consumer(step, find_dataset_hook(pipeline.dataset, "on_device"))
    _measure(trial, name, pipeline, Consumer(consume, trial.device.name, warmup))


def _measure(
    trial: Trial,
    name: str,
    pipeline: Pipeline,
    consumer: Consumer,
    build: Callable[[], Any] | None = None,
) -> None:
    measure(
        trial.session,
        name,
        build or pipeline.loader,
        consumer,
        dataset=pipeline.dataset,
        dataset_build_s=pipeline.dataset_build_s,
        is_training=name == MAIN_LOADER,
    )
