"""Rules on what it costs to get a batch from a worker to the device."""

import re
from dataclasses import replace

from dlprof import units
from dlprof.analysis.diagnosis.capacity import GENERIC_CODES
from dlprof.analysis.diagnosis.case import FAST_PIPELINE, WORTH_A_WARNING, Case, Finding
from dlprof.analysis.diagnosis.spots import ends_in_match
from dlprof.analysis.diagnosis.work import LARGE, matching_share
from dlprof.records import measured, schema

UNUSED_BYTES, MANY_STORAGES = 1 << 20, 24
# The share of the waiting that receiving must be, for the count of tensors to matter.
RECEIVING = 0.3
# A tensor takes far less than this to send, so any more is the time of other objects.
PICKLING_S = 0.002
WIDE_BYTES, MOSTLY_IMAGES = 2 << 20, 0.7
# The share of a batch's time that pinning takes, when its one thread is what limits the rate.
PINNING = 0.6
WIDENING = re.compile(
    r"to_?tensor|normali[sz]e|to_?dtype|ConvertImageDtype|float(32|64)?\b|double|astype|/ ?255|"
    r"\bmean\b",
    re.IGNORECASE,
)


def many_tensors(case: Case) -> Finding | None:
    if not (case.workers and case.batch_s):
        return None
    storages, receive_s = measured(case.handover["batch_storages"]), case.receive_s
    is_pickling = min(receive_s, case.handover["send_s"] or 0.0) > PICKLING_S * max(1.0, storages)
    is_many = storages >= MANY_STORAGES or (is_pickling and not case.are_workers_the_limit)
    if not is_many or receive_s < RECEIVING * measured(case.result["wait_mean_s"]):
        return None
    what, fix = (
        "A batch holds Python objects that are slow to pickle",
        "send only what the loop uses, as arrays",
    )
    if storages >= MANY_STORAGES:
        what = f"A batch has {units.brief(storages)} tensors, each in shared memory of its own"
        fix = "concatenate each field into one tensor in collate_fn, with the lengths beside it"
    return case.slowdown(
        case.with_cheaper_handover(receive_s / case.batch_s),
        f"{what}, and receiving them takes the training loop {units.seconds(receive_s)} a batch.",
        fix,
        {"batch_storages": storages, "receive_s": receive_s, "send_s": case.handover["send_s"]},
        explains=(
            *GENERIC_CODES,
            "tiny_samples",
            "slow_collate",
            "head_of_line",
            "wide_dtype",
            "thread_oversubscription",
        ),
        spot=case.returning_line,
        shrinks_batches=True,
    )


def view_handover(case: Case) -> Finding | None:
    size, unused = (
        measured(case.handover["batch_bytes"]),
        case.handover.get("batch_unused_bytes", 0),
    )
    if not (case.has_worker_processes and case.batch_s) or unused < max(UNUSED_BYTES, size / 2):
        return None
    views = [each for each in case.select(schema.TracedLine) if each["storage_bytes"]]
    # The line that makes a view is at least as deep as any that passes it on, and comes first.
    line = min(
        views,
        key=lambda e: (-e["storage_bytes"], -len(e["frames"]), e["frames"][-1]["line"]),
        default=None,
    )
    send_s = measured(case.handover["send_s"])
    share = unused / size * send_s / (send_s + case.make_s)
    return case.slowdown(
        case.with_cheaper_handover(share),
        f"A batch has {units.size(size - unused)} of data, but {units.size(size)} is sent, since a "
        f"view travels with its whole storage. Sending takes a worker {units.seconds(send_s)}.",
        "return view.clone()",
        {"batch_bytes": size, "unused_bytes": unused, "send_s": send_s},
        explains=(*GENERIC_CODES, "head_of_line", "thread_oversubscription", "many_tensors"),
        spot=case.paths.of(line) if line else case.returning_line,
        shrinks_batches=True,
    )


def slow_pinning(case: Case) -> Finding | None:
    """Report slow pinning, all of which falls to one thread, or to the loop without workers."""
    handover = case.one(schema.Handover)
    if not (handover and (pin_s := handover["pin_s"]) and case.batch_s):
        return None
    share = min(1.0, pin_s / case.batch_s)
    if (
        share < (PINNING if case.workers else LARGE * case.waiting)
        or case.headroom < WORTH_A_WARNING
    ):
        return None
    speedup = case.with_cheaper_handover(share if case.workers else share / case.waiting)
    if model := case.model:
        speedup = min(speedup, model.gain(replace(model.costs, pin_s=0.0)))
    return case.slowdown(
        speedup,
        f"Pinning takes {units.seconds(pin_s)} for each batch of "
        f"{units.size(handover['batch_bytes'])}, {units.percent(share)} of the time. One thread "
        "does it for all the workers.",
        "send fewer and smaller tensors, such as uint8 images; or try "
        f"{case.typed(pin_memory=False)}",
        {"pin_s": pin_s, "share": share},
        explains=(*GENERIC_CODES, "head_of_line"),
    )


def wide_dtype(case: Case) -> Finding | None:
    wide = measured(case.handover["batch_float_image_bytes"])
    size = measured(case.handover["batch_bytes"])
    if wide < max(WIDE_BYTES, MOSTLY_IMAGES * size) or not case.batch_s:
        return None
    make_s = case.make_s
    send_s = case.handover["send_s"] or 0.0  # nothing is sent without worker processes
    in_making = min(1.0, case.stage_share("collate") + matching_share(case, WIDENING))
    share = (in_making * make_s + send_s) / (make_s + send_s)
    moving = case.receive_s + (case.result["transfer_mean_s"] or 0.0)
    share = max(share, moving / case.batch_s)
    if share < LARGE:
        return None
    built = (e.spot for e in case.account if not e.is_needed and WIDENING.search(e.name or ""))
    return case.slowdown(
        case.with_cheaper_handover(0.75 * share),
        f"Images travel as floats, {units.size(wide)} a batch. Converting, collating and moving "
        f"them is {units.percent(share)} of the work.",
        FAST_PIPELINE
        if case.fast_pipeline
        else "return uint8, and convert and normalise on the device",
        {"float_image_bytes": wide, "share": share},
        overrides=case.fast_pipeline,
        explains=GENERIC_CODES if share >= 0.5 else (),
        spot=next(built, None) or case.paths.costliest(ends_in_match(WIDENING)),
        shrinks_batches=True,
    )
