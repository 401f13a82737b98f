"""The account of a sample and its advice, on constructed call paths in a recorded run."""

from dataclasses import replace

import pytest

from dlprof.analysis.derived import rederive
from dlprof.records.run import read_run

LIBRARY = "/env/lib/python3.11/site-packages"
REPLACED = ("call_path", "traced_line", "hot_line", "clue")


def at(line, source="", function="__getitem__", calls=None, file="/job/data.py"):
    return {"file": file, "line": line, "function": function, "source": source, "calls": calls}


def path(share, *frames):
    return {"kind": "call_path", "work": "making", "frames": list(frames), "inside": None} | {
        "share": share,
        "sampled_s": 1.0,
    }


def traced(*frames, **seen):
    counts = {"runs": 1.0, "read_bytes": 0, "made_bytes": 0, "storage_bytes": 0, "compared": 6}
    fixed = {"kind": "traced_line", "call": None, "repeats": None, "returns": False}
    return fixed | counts | {"frames": list(frames)} | seen


def clue(remark, name, detail, frame):
    return {"kind": "clue", "remark": remark, "name": name, "detail": detail, "frame": frame}


def stage(name, share):
    figures = {"mean_s": share / 500, "cpu_s": None, "share": share, "inclusive_share": share}
    return {"kind": "stage", "name": name, "parents": [], "calls_per_sample": 1.0} | figures


@pytest.fixture
def judged(stored):
    """Derives a run that waits for its two workers, with other records in place of its own."""
    run = read_run(stored / "faulty/hot_spot")
    labels = {key: run.summary[key] for key in ("trial", "loader")}

    def judge(*records):
        kinds = {*REPLACED, *(each["kind"] for each in records)}
        kept = [each for each in run.records if each["kind"] not in kinds]
        return rederive(replace(run, records=kept + [e | labels for e in records]), predicts=False)

    return judge


def account(run):
    costs = run.select("cost")
    return [([e["line"] for e in c["lines"]], round(c["share"], 2), c["is_needed"]) for c in costs]


def test_lines_that_build_one_value_outweigh_a_larger_line(judged):
    run = judged(
        path(0.40, at(3, "noise = draw(size)")),
        path(0.20, at(10, "grid = outer(a, b)")),
        path(0.17, at(11, "grid = grid * scale")),
        path(0.15, at(12, "mask = grid > 0")),
        path(0.08, at(13, "label = int(name)")),
    )
    assert account(run) == [([10, 11, 12], 0.52, False), ([3], 0.4, False), ([13], 0.08, False)]
    first, second = run.select("finding")
    assert (first["location"], second["location"]) == ("/job/data.py:10", "/job/data.py:3")
    assert "(with lines 11, 12)" in first["message"] and first["speedup"] > second["speedup"]


def test_a_loop_is_not_hidden_behind_decoding(judged):
    call, loop = at(6, "mask = self.remap(read(name))"), at(2, "out[mask == old] = new", "remap")
    run = judged(
        path(0.40, at(5, calls="cv2.imread")),
        path(0.25, call | {"calls": "cv2.imread"}),
        path(0.31, call, loop),
        traced(call, loop, runs=35.0),
    )
    assert account(run) == [([5, 6], 0.65, True), ([2], 0.31, False)]
    first = run.select("finding")[0]
    assert first["location"] == "/job/data.py:2" and "runs 35 times a sample" in first["message"]
    assert "in one call" in first["fix"]


@pytest.mark.parametrize(("shares", "line"), [((0.45, 0.45), 20), ((0.85, 0.05), 5)])
def test_a_helper_is_blamed_unless_it_is_slow_for_only_one_caller(judged, shares, line):
    calls = (path(share, at(5 + n), at(20, function="warp")) for n, share in enumerate(shares))
    (finding,) = judged(*calls).select("finding")
    assert finding["location"] == f"/job/data.py:{line}" and "90%" in finding["message"]


def test_a_helper_whose_cost_is_spread_thinly_is_one_part(judged):
    inner = [path(0.1, at(5), at(20 + 10 * nth, function="targets")) for nth in range(5)]
    assert account(judged(path(0.45, at(4)), *inner))[0][1:] == (0.5, False)


@pytest.mark.parametrize(
    ("source", "seen", "said", "advised"),
    [
        ("x = f(y)", {}, "", ""),
        ("x = f(y)", {"made_bytes": 1 << 26, "dtype": "int64"}, "mostly int64", "narrower type"),
        ("x = f(y)", {"made_bytes": 1 << 26, "dtype": "uint8"}, "makes 64.0 MiB", ""),
        ("x = t[t == i]", {"input_name": "t", "input_bytes": 1 << 24}, "through t", "index that"),
        ("x = f(t[i])", {"input_name": "t", "input_bytes": 1 << 24}, "", ""),
        ("self.seen[i] = f(i)", {}, "loses it after an epoch", "fill self.seen in __init__"),
    ],
)
def test_advice_follows_from_what_was_seen_or_there_is_none(judged, source, seen, said, advised):
    (finding,) = judged(path(0.9, line := at(7, source)), traced(line, **seen)).select("finding")
    assert said in finding["message"] and advised in finding["fix"]
    assert bool(advised) == bool(finding["fix"])


def test_a_cause_on_one_line_does_not_hide_a_cost_on_another(judged):
    bank = at(3, "bank = filters()")
    run = judged(path(0.5, bank), traced(bank, repeats="result"), path(0.4, at(9, "y = warp(x)")))
    found = [(each["code"], each["location"]) for each in run.select("finding")]
    assert found == [("repeated_work", "/job/data.py:3"), ("hot_spot", "/job/data.py:9")]


def test_a_librarys_dataset_is_divided_and_the_line_that_configures_it_is_named(judged):
    entry = at(100, function="iterator", file=f"{LIBRARY}/shards/pipeline.py")
    built, shuffled = at(4, function=""), at(5, function="")
    run = judged(
        path(0.6, entry, at(7, function="_shuffle", file=f"{LIBRARY}/shards/filters.py")),
        path(0.3, entry, at(9, function="group", file=f"{LIBRARY}/shards/tars.py")),
        clue("dataset_call", "Shards", "builder", built),
        clue("dataset_call", "shuffle", "method", shuffled),
    )
    named = [(each["name"], each["lines"][0]["line"]) for each in run.select("cost")]
    assert named == [("filters._shuffle", 5), ("tars.group", 4)]


def test_the_transforms_before_the_first_random_one_count_together(judged):
    shares = {"LoadImaged": 0.3, "Orientationd": 0.2, "Spacingd": 0.4, "RandFlipd": 0.1}
    run = judged(
        path(1.0, at(9, calls="monai.transforms.compose.Compose.__call__")),
        *(stage(*each) for each in shares.items()),
        *(clue("transform", name, "monai", at(20 + nth)) for nth, name in enumerate(shares)),
    )
    assert account(run) == [([22, 20, 21], 0.9, False), ([23], 0.1, False)]
    (finding,) = run.select("finding")
    assert finding["location"] == "/job/data.py:22" and "CacheDataset" in finding["fix"]


def test_only_monais_names_tell_what_is_random(judged):
    shares = {"LoadImageFromFile": 0.4, "PhotoMetricDistortion": 0.5, "RandomFlip": 0.1}
    run = judged(
        path(1.0, at(9, calls="mmcv.transforms.wrappers.Compose.__call__")),
        *(stage(*each) for each in shares.items()),
        *(clue("transform", name, "mmcv", at(20 + nth)) for nth, name in enumerate(shares)),
    )
    assert account(run) == [([21], 0.5, False), ([20], 0.4, True), ([22], 0.1, False)]


def test_a_transform_that_was_not_timed_is_not_charged_to_one_that_was(judged):
    v2 = "torchvision.transforms.v2"
    run = judged(
        path(0.8, at(9, calls=f"{v2}._transform.Transform.forward")),
        path(0.1, at(5, calls=f"{v2}._container.Compose.forward")),
        stage("Resize", 0.1),
        stage("other", 0.9),
        clue("transform", "Resize", "torchvision", at(2)),
    )
    assert account(run) == [([9], 0.8, False), ([2], 0.1, False)]


def test_the_wait_for_a_core_is_no_transform(judged):
    crowded = judged().select("effort")[0] | {"queued_share": 0.55}
    run = judged(
        path(0.8, at(5, calls="torchvision.transforms.v2._container.Compose.forward")),
        stage("Resize", 0.4),
        stage("other", 0.5),
        clue("transform", "Resize", "torchvision", at(2)),
        crowded,
    )
    assert account(run) == [([2], 0.8, False)]


def test_floats_are_laid_to_the_line_that_builds_their_transform(judged):
    inside = at(69, function="forward", file=f"{LIBRARY}/torchvision/_transform.py")
    wide = {"batch_float_image_bytes": 9e6, "batch_bytes": 9e6}
    run = judged(
        path(0.9, at(5, calls="torchvision.transforms.v2._container.Compose.forward"), inside),
        stage("Normalize", 0.9),
        clue("transform", "Normalize", "torchvision", at(2)),
        judged().select("handover")[0] | wide,
    )
    (finding,) = (each for each in run.select("finding") if each["code"] == "wide_dtype")
    assert finding["location"] == "/job/data.py:2"


def test_a_step_that_loses_cores_to_the_workers_may_gain_more(judged):
    run = judged()
    fed = run.select("result")[0] | {"wait_share": 0.08, "wait_mean_s": 0.01, "step_mean_s": 0.15}
    for queued in (0.4, 0.0):
        effort = run.select("effort")[0] | {"queued_share": queued}
        (verdict,) = judged(fed, effort).select("verdict")
        assert ("may gain more" in verdict["message"]) == bool(queued)


def test_a_copy_is_not_to_be_kept(judged):
    line = at(3, calls="copy.deepcopy")
    (finding,) = judged(path(0.9, line), traced(line, repeats="result")).select("finding")
    assert finding["fix"].startswith("copy only")


def test_python_objects_that_are_slow_to_hand_over(judged):
    run = judged()
    slow = run.select("handover")[0] | {"send_s": 0.08, "receive_s": 0.1}
    idle = [each | {"busy_share": 0.05} for each in run.select("worker")]
    assert "slow to pickle" in judged(slow, *idle).select("finding")[0]["message"]


def fingerprints(run, *later):
    labels = {"rank": 0, "time_s": run.select("epoch")[0]["time_s"] + 0.01, "indices": []}
    return [
        {"kind": "fingerprint", "worker": nth, "samples": own[:64], "later": own[64:]} | labels
        for nth, own in enumerate(later)
    ]


@pytest.mark.parametrize(
    ("first", "second", "is_found"),
    [
        (range(1000), range(750, 1750), True),
        (range(1000), range(1000, 2000), False),
        ([n % 750 for n in range(1000)], [500 + n % 750 for n in range(1000)], False),
    ],
    ids=["in part", "disjoint", "with replacement"],
)
def test_samples_that_two_workers_share(judged, first, second, is_found):
    run = judged()
    stream = run.select("loader")[0] | {"is_stream": True, "dataset_length": None}
    found = judged(stream, *fingerprints(run, [*first], [*second])).select("finding")
    assert ("duplicate_samples" in [each["code"] for each in found]) == is_found


@pytest.mark.parametrize(("samples", "said"), [(750, "never come"), (1250, "twice"), (990, None)])
def test_an_epoch_of_a_stream_is_compared_with_its_length(judged, samples, said):
    run = judged()
    stream = run.select("loader")[0] | {"is_stream": True, "dataset_length": 1000}
    epoch = run.select("epoch")[0] | {"samples": samples, "complete": True}
    found = judged(stream, epoch).select("finding", code="duplicate_samples")
    assert [said in each["message"] for each in found] == [True] * bool(said)
