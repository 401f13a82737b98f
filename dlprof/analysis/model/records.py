"""Builds a run's `prediction` records, for other settings on this machine and for another one."""

from collections.abc import Iterator
from dataclasses import replace

from dlprof import units
from dlprof.analysis.loss import SHORTEST_STEP_S, time_lost
from dlprof.analysis.model.costs import Setting, costs_of
from dlprof.analysis.model.predict import WORKER_COUNTS, LoaderModel, Prediction
from dlprof.analysis.views import View
from dlprof.config.sections import WhatIf
from dlprof.records import schema

PREFETCH_FACTORS = (1, 2, 4, 8)
BATCH_SCALES = (0.5, 2, 4)
# Worker counts are predicted up to the larger of these: a total, and a number for each core.
WORKERS_SHOWN, WORKERS_A_CORE = 16, 2
# Below this share of the time, the waiting counts as ended.
WAITING = 0.1
ASSUMPTIONS = (
    "its cores are as fast as these, and free for the loader",
    "storage, locks and memory bandwidth do not slow down with more readers",
    "the step leaves the cores idle",
)


def predictions(
    view: View, what_if: WhatIf, has_limit: bool = False
) -> Iterator[schema.Prediction | schema.WhatIf]:
    """Yield the model's records. `has_limit` says that measurements already fell short of it."""
    is_modelled = view.loader["num_workers"] is not None and "cannot_tell" not in view.loader
    costs = costs_of(view) if view.loader["type"] and is_modelled else None
    if costs is None:
        return
    model, here = LoaderModel(costs), costs.measured
    machines = view.result["ranks"] / here.ranks
    shards = view.loader.get("shards")
    for varied, setting in _variations(here, bool(view.loader["batch_size"])):
        if shards and setting.workers > max(here.workers, shards / view.result["ranks"]):
            continue  # the rest would have nothing to read
        yield _record(model.predict(setting), here, varied, machines)
    if what_if != WhatIf():
        there = replace(
            here,
            cores=what_if.cores or here.cores,
            ranks=what_if.ranks or here.ranks,
            step_s=here.step_s if what_if.step_time is None else what_if.step_time,
        )
        most = _most_workers(there)
        for count in (count for count in WORKER_COUNTS if count <= most):
            yield _record(model.predict(replace(there, workers=count)), here, "what_if", 1)
        yield _scenario(model, model.fewest_workers(there, most), has_limit)
    elif fed := _with_more_cores(view, model):
        yield _what_if(fed, _to_end_the_waiting(fed), has_limit)


def _with_more_cores(view: View, model: LoaderModel) -> Prediction | None:
    """Predict for enough cores to end a real step's waiting, if this machine has too few."""
    loss, here = time_lost(view), model.measured
    if loss.waiting < 2 * WAITING or loss.is_behind_a_thread or here.step_s < SHORTEST_STEP_S:
        return None
    fed = model.fewest_cores(here, WAITING)
    return fed if fed and fed.setting.cores > here.cores else None


def _most_workers(setting: Setting) -> int:
    return round(
        max(WORKERS_SHOWN, WORKERS_A_CORE * max(setting.workers, setting.cores / setting.ranks))
    )


def _variations(here: Setting, is_batched: bool) -> Iterator[tuple[str, Setting]]:
    for count in sorted({here.workers, *(n for n in WORKER_COUNTS if n <= _most_workers(here))}):
        yield "num_workers", replace(here, workers=count)
    for factor in PREFETCH_FACTORS if here.workers else ():
        yield "prefetch_factor", replace(here, prefetch=factor)
    for scale in BATCH_SCALES if is_batched else ():
        if size := round(here.batch_size * scale):  # a step is taken to grow with its batch
            yield "batch_size", replace(here, batch_size=size, step_s=here.step_s * scale)


def _record(
    prediction: Prediction, here: Setting, varied: str, machines: float
) -> schema.Prediction:
    setting = prediction.setting
    values = {
        "num_workers": setting.workers,
        "prefetch_factor": setting.prefetch,
        "batch_size": round(setting.batch_size),
    }
    is_elsewhere = varied == "what_if"
    key = "num_workers" if is_elsewhere else varied
    overrides = [f"loader.{key}={values[key]}"]
    if setting.ranks != here.ranks:
        overrides.append(f"ranks={setting.ranks}")
    if setting.step_s != here.step_s:
        overrides.append(f"workload.step_time={round(setting.step_s, 6)}")
    return {
        "kind": "prediction",
        "overrides": overrides,
        "varied": varied,
        "num_workers": values["num_workers"],
        "prefetch_factor": values["prefetch_factor"],
        "batch_size": values["batch_size"],
        "cores": setting.cores,
        "ranks": setting.ranks,
        "step_s": setting.step_s,
        "samples_per_s": prediction.samples_per_s * machines,
        "wait_share": prediction.wait_share,
        "first_batch_s": prediction.first_batch_s,
        "peak_memory_bytes": prediction.peak_memory_bytes
        and round(prediction.peak_memory_bytes * machines),
        "read_bytes_per_s": prediction.read_bytes_per_s and prediction.read_bytes_per_s * machines,
        "extrapolated": is_elsewhere,
    }


def _scenario(model: LoaderModel, best: Prediction, has_limit: bool) -> schema.WhatIf:
    setting, reads = best.setting, best.read_bytes_per_s
    step = f" at {units.seconds(setting.step_s)} a step" if setting.step_s else ""
    needs = [units.count(setting.workers, "worker") + " a rank"]
    if best.peak_memory_bytes:
        needs.append(f"{units.size(best.peak_memory_bytes)} of memory")
    if reads and reads >= 1 << 20:
        needs.append(f"{units.size(reads)}/s from storage")
    listed = units.listed(needs)
    outcome = f"That gives {units.number(best.samples_per_s)} samples/s"
    if setting.step_s and best.wait_share > WAITING:
        outcome += f", and training still waits {units.percent(best.wait_share)} of the time. "
        fed = model.fewest_cores(setting, WAITING)
        hopeless = f"Even {WORKER_COUNTS[-1]} cores and workers a rank would not end that"
        outcome += _to_end_the_waiting(fed) if fed else hopeless
    machine = f"{units.count(setting.cores, 'core')} and {units.count(setting.ranks, 'rank')}"
    return _what_if(best, f"{machine}{step} need {listed}. {outcome}", has_limit)


def _to_end_the_waiting(fed: Prediction) -> str:
    setting = fed.setting
    workers = units.count(setting.workers, "worker") + (" a rank" if setting.ranks > 1 else "")
    return (
        f"About {units.count(setting.cores, 'core')}, with {workers}, would bring the waiting "
        f"under {units.percent(WAITING)}"
    )


def _what_if(best: Prediction, message: str, has_limit: bool) -> schema.WhatIf:
    if has_limit:
        message += ". But tuning met a limit that the model does not know, so expect less"
    return {
        "kind": "what_if",
        "message": f"{message}.",
        "num_workers": best.setting.workers,
        "assumptions": list(ASSUMPTIONS),
    }
