"""The things that a workload can ask a trial to do. Each takes the trial and its own options."""

from dlprof.probes.sources import hook
from dlprof.trial import steps
from dlprof.trial.build import Pipeline, Trial
from dlprof.trial.devices import Step
from dlprof.trial.loop import measure

MAIN_LOADER = "train"


def fetch(trial: Trial, step_time: float) -> None:
    step = steps.pause(trial.device, step_time)
    _measure(trial, MAIN_LOADER, _main_pipeline(trial), step)


def train(trial: Trial) -> None:
    pipeline = _main_pipeline(trial)
    _measure(trial, MAIN_LOADER, pipeline, steps.ModelStep(trial, pipeline.dataset))


def _main_pipeline(trial: Trial) -> Pipeline:
    return Pipeline(trial, trial.config["dataset"], trial.config["loader"])


def _measure(trial: Trial, name: str, pipeline: Pipeline, step: Step | None) -> None:
    measure(
        trial.session,
        name,
        pipeline.loader,
        trial.device.consumer(step, hook(pipeline.dataset, "on_device")),
        dataset=pipeline.dataset,
        dataset_build_s=pipeline.dataset_build_s,
        device=trial.device.name,
    )
