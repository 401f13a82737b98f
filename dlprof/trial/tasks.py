"""The things that a workload can ask a trial to do. Each takes the trial and its own options."""

from collections.abc import Callable
from typing import Any

from dlprof.options import Config
from dlprof.probes.maker import uncollated
from dlprof.probes.sources import hook
from dlprof.trial import overview, steps
from dlprof.trial.build import Pipeline, Trial
from dlprof.trial.devices import Device, Step
from dlprof.trial.loop import measure

MAIN_LOADER = "train"
ONE_BY_ONE = {
    "_target_": "dlprof.loaders.torch_loader.torch_loader",
    "batch_size": None,
    "shuffle": True,
    "collate_fn": f"{uncollated.__module__}.uncollated",
}
# The videos whose reads are kept for `source_time`, each of which is opened again afterwards.
VIDEOS_TIMED = 200


def fetch(trial: Trial, step_time: float) -> None:
    step = steps.pause(trial.device, step_time)
    _measure(trial, MAIN_LOADER, _main_pipeline(trial), step)
    _measure_test_datasets(trial, lambda: step)


def train(trial: Trial) -> None:
    pipeline = _main_pipeline(trial)
    model = steps.ModelStep(trial, pipeline.dataset)
    _measure(trial, MAIN_LOADER, pipeline, model)
    del pipeline
    _measure_test_datasets(trial, model.evaluating)


def sample(trial: Trial) -> None:
    pipeline = Pipeline(trial, trial.config["dataset"], ONE_BY_ONE)
    seconds: dict[str, list[float]] = {}

    def keep(file: str, took: float) -> None:
        if file in seconds or len(seconds) < VIDEOS_TIMED:
            seconds.setdefault(file, []).append(took)

    if videos := hook(pipeline.dataset, "videos"):
        videos.on_read = keep
    consume = Device("cpu", False, ()).consumer(None)
    measure(trial.session, MAIN_LOADER, pipeline.loader, consume, **pipeline.facts)
    for record in overview.source_times(seconds):
        trial.session.record("source_time", loader=MAIN_LOADER, **record)


def describe(trial: Trial) -> None:
    pipeline = Pipeline(trial, trial.config["dataset"], ONE_BY_ONE)
    trial.session.announce("reading a sample and inspecting its sources")
    trial.session.record("overview", **overview.overview(pipeline.dataset), **pipeline.facts)


def _main_pipeline(trial: Trial) -> Pipeline:
    return Pipeline(trial, trial.config["dataset"], trial.config["loader"])


def _measure_test_datasets(trial: Trial, make_step: Callable[[], Step | None]) -> None:
    for name, dataset in (trial.config["test_datasets"] or {}).items():
        options = {key: value for key, value in dataset.items() if key != "batch_size"}
        loader = _for_testing(trial.config["loader"], dataset.get("batch_size"))
        _measure(trial, str(name), Pipeline(trial, options, loader), make_step())


def _for_testing(loader: Config, batch_size: int | None) -> Config:
    """The main loader's settings, but every sample once and in order."""
    changes: dict[str, Any] = {"shuffle": False, "drop_last": False, "for_testing": True}
    changes |= {"sampler": None, "batch_sampler": None}
    sized = {"batch_size": batch_size} if batch_size else {}
    return loader | {key: value for key, value in changes.items() if key in loader} | sized


def _measure(trial: Trial, name: str, pipeline: Pipeline, step: Step | None) -> None:
    consume = trial.device.consumer(step, hook(pipeline.dataset, "on_device"))
    facts = pipeline.facts | {"dataset": pipeline.dataset, "device": trial.device.name}
    measure(trial.session, name, pipeline.loader, consume, **facts)
