"""The rules, on recorded runs of scripts/pipelines/faulty.py and on edits of those."""

import re
from dataclasses import replace

import pytest

from dlprof.analysis.derived import rederive
from dlprof.analysis.diagnosis import RULES
from dlprof.analysis.notes import pss_is_rss
from dlprof.analysis.views import views
from dlprof.records.run import read_run

from support import STORED, TESTS

CODES = [rule.__name__ for rule in RULES]
LOOK_ALIKES = sorted(path.name.partition(".")[0] for path in (STORED / "innocent").iterdir())


def edited(run, kind, **values):
    return replace(run, records=[r | values if r["kind"] == kind else r for r in run.records])


def codes(run, severities=("critical", "warning", "info")):
    return [f["code"] for f in rederive(run).select("finding") if f["severity"] in severities]


def lasting(run):
    """The same growth over ten times as long."""
    slower = [
        r | {"time_s": 10 * r["time_s"]} if r["kind"] == "process" else r for r in run.records
    ]
    return replace(run, records=slower)


@pytest.fixture
def faulty(stored):
    return lambda code: read_run(stored / "faulty" / code)


@pytest.mark.parametrize("code", CODES)
def test_a_fault_is_ranked_first_with_evidence_and_a_fix(code, faulty):
    first = rederive(faulty(code)).select("finding")[0]
    assert first["code"] == code
    assert first["evidence"] and (first["fix"] or code == "slow_collate")  # no remedy was seen
    assert not re.search(r"None|nan|\{", first["message"])


@pytest.mark.parametrize(
    "name", [f"repaired/{c}" for c in CODES] + [f"innocent/{n}" for n in LOOK_ALIKES]
)
def test_a_sound_pipeline_gets_no_warning(name, stored):
    assert codes(read_run(stored / name), ("critical", "warning")) == []


@pytest.mark.parametrize("code", ["io_bound", "many_tensors", "gc_pauses", "narrow_affinity"])
def test_one_cause_is_one_finding(code, faulty):
    assert codes(faulty(code), ("critical", "warning")) == [code]


@pytest.mark.parametrize(
    ("latency_s", "words"), [(1.0, "The limit is latency"), (1e-6, "The limit is bandwidth")]
)
def test_reads_over_a_network_tell_latency_from_bandwidth(latency_s, words, faulty):
    run = edited(faulty("io_bound"), "effort", requests=2, fetched_bytes=2048, latency_s=latency_s)
    (finding,) = (each for each in rederive(run).select("finding") if each["code"] == "io_bound")
    assert f"2 requests for 2.00 KiB. {words}" in finding["message"]


def test_a_healthy_pipeline_is_told_so_with_its_headroom(stored):
    (verdict,) = rederive(read_run(stored / "repaired/hot_spot")).select("verdict")
    assert verdict["message"].startswith("No problem found. Training waits for data")
    assert 1 <= verdict["headroom"] < 1.35


def test_without_a_step_nothing_is_known_to_wait(faulty):
    run = edited(faulty("hot_spot"), "result", step_mean_s=None)
    assert (codes(run)[0], codes(run, ("warning",))) == ("hot_spot", [])


def test_a_fix_is_an_override_and_under_watch_an_argument(faulty):
    run = faulty("worker_restart")
    config = run.header["config"] | {"loader": {"persistent_workers": False}}
    run = edited(run, "run", config=config)
    fixes = [rederive(r).select("finding")[0]["fix"] for r in (run, edited(run, "run", watched={}))]
    assert fixes == ["loader.persistent_workers=true", "persistent_workers=True"]


def test_one_epoch_says_what_would_check_the_others(faulty):
    (gap,) = [g for g in rederive(faulty("hot_spot")).select("unchecked") if "epoch" in g["reason"]]
    assert "worker_restart" in gap["codes"]
    assert "measure.epochs=2" in gap["fix"]


def test_a_fixed_order_is_no_fault_outside_training_or_without_shuffling(faulty):
    for change in ({"is_training": False}, {"shuffles": False}):
        assert "same_order" not in codes(edited(faulty("same_order"), "loader", **change))


def test_a_heap_that_settles_is_no_leak(stored):
    run = read_run(stored / "schema1/run")
    heaps = [each["heap_bytes"] for each in run.select("process", role="worker")]
    assert max(heaps) - min(heaps) > 50 << 20
    assert "memory_growth" not in codes(run)


def test_what_tuning_has_won_is_not_promised_again(stored):
    assert codes(read_run(stored / "schema1/tune")) == []


def test_one_worker_that_is_never_idle_holds_up_the_rest(faulty):
    run = faulty("gc_pauses")
    assert min(worker["busy_share"] for worker in run.select("worker")) < 0.2
    assert rederive(run).select("finding")[0]["speedup"] > 2


@pytest.mark.parametrize(("waits", "expected"), [(0.17, []), (0.4, ["tiny_samples"])])
def test_the_usual_hand_over_is_no_fault_of_tiny_samples(waits, expected, faulty):
    run = edited(
        edited(faulty("tiny_samples"), "worker", busy_share=0.1), "result", wait_share=waits
    )
    assert codes(run) == expected


@pytest.mark.parametrize(("receiving", "expected"), [(0.0, ["hot_spot"]), (0.15, [])])
def test_cheaper_samples_cannot_save_the_hand_over(receiving, expected, faulty):
    run = edited(edited(faulty("hot_spot"), "worker", busy_share=0.7), "result", wait_share=0.2)
    batch_s = run.select("loader")[0]["batch_size"] / run.select("result")[0]["samples_per_s"]
    assert codes(edited(run, "handover", receive_s=receiving * batch_s), ("warning",)) == expected


def test_a_cpu_quota_is_named(faulty):
    run = faulty("cpu_saturated")
    records = [
        r | {"cpu_periods": 10 * n, "throttled_periods": 8 * n} if r["kind"] == "usage" else r
        for n, r in enumerate(run.records)
    ]
    first = rederive(replace(run, records=records)).select("finding")[0]
    assert "CPU quota of 2 cores ran out in 80%" in first["message"]


def test_a_busy_host_leaves_a_containers_quota_free(faulty):
    run = faulty("too_few_workers")
    pod = run.header["environment"] | {"allowed_cores": 128, "usable_cores": 16}
    run = edited(edited(run, "run", environment=pod), "result", busy_cores=1.0)
    for others, idle in ((90.0, 15), (120.0, 7)):
        first = rederive(edited(run, "result", other_busy_cores=others)).select("finding")[0]
        assert (first["code"], first["evidence"]["idle_cores"]) == ("too_few_workers", idle)


def test_the_workers_are_not_blamed_for_the_cores_of_the_step(faulty):
    run = faulty("cpu_saturated")
    stepping = [
        r | {"cpu_s": 1.5 * r["time_s"]} if r.get("role") == "main" else r for r in run.records
    ]
    said = [
        rederive(r).select("finding")[0]["message"] for r in (run, replace(run, records=stepping))
    ]
    assert said[0].startswith("The workers keep")
    assert said[1].startswith("The training step itself takes")


def test_more_workers_are_not_expected_to_beat_pinning(faulty):
    run = rederive(faulty("slow_pinning"))
    assert max(each["samples_per_s"] for each in run.select("prediction")) < 1.1 * run.rate


def test_a_pss_that_is_only_the_rss_is_told_of(faulty):
    run = faulty("hot_spot")
    sandboxed = edited(run, "memory", pss_bytes=1, rss_bytes=1)
    assert [bool(pss_is_rss(next(views(each)))) for each in (run, sandboxed)] == [False, True]


def test_a_leak_is_graver_the_sooner_memory_runs_out(faulty):
    run, found = lasting(faulty("memory_growth")), []
    for limit in (2 << 30, 1 << 50):
        environment = run.header["environment"] | {"memory_limit_bytes": limit}
        found += rederive(edited(run, "run", environment=environment)).select(
            "finding", code="memory_growth"
        )
    assert [each["severity"] for each in found] == ["critical", "info"]


def test_brief_growth_gets_no_forecast_and_no_warning_without_a_cause(faulty):
    run = faulty("memory_growth")
    (finding,) = rederive(run).select("finding", code="memory_growth")
    assert "runs out" not in finding["message"] and "Cached.cache" in finding["message"]
    unexplained = replace(run, records=[r for r in run.records if r["kind"] != "clue"])
    assert codes(unexplained, ("critical", "warning")) == []


@pytest.mark.parametrize(
    ("code", "source"),
    {
        "repeated_work": "filter_bank(400)",
        "wasted_reads": "rows = np.fromfile(",
        "view_handover": "window = recording[:4000]",
        "slow_sampler": "self.weights.cumsum()",
        "kept_batches": "itertools.cycle(",
        "shared_offset": "self.file = open(",
        "stale_epoch": "dataset.noise =",
        "mutated_samples": "self.signals[index]",
        "memory_growth": "self.cache[index] =",
    }.items(),
)
def test_a_finding_names_the_line_to_change(code, source, faulty):
    run = rederive(faulty(code))
    first = run.select("finding")[0]
    frames = [f for r in run.records for f in r.get("frames") or [r.get("frame")] if f]
    named = {f["source"] for f in frames if first["location"].endswith(f"faulty.py:{f['line']}")}
    assert len(named) == 1 and source in named.pop()
    assert first["location"] in first["message"]


def test_a_skewed_cost_is_not_told_only_by_its_mean(faulty):
    run = edited(faulty("hot_spot"), "effort", queued_share=0.0)
    said = [
        rederive(edited(run, "effort", slowest_fifth_share=share)).select("finding")[0]["message"]
        for share in (0.25, 0.7)
    ]
    assert ["a fifth of the samples take 70%" in each for each in said] == [False, True]
    assert "fifth" not in said[0]


def test_freeing_a_batch_counts_towards_the_gain_of_a_smaller_one(faulty):
    run = edited(faulty("view_handover"), "run", watched={})
    labels = {key: run.summary[key] for key in ("trial", "loader")}
    batch_s = run.select("loader")[0]["batch_size"] / run.rate
    loop = {"kind": "loop", "sampled_s": 1.0, "batch_s": batch_s, "data_work_s": batch_s / 10}
    loop |= dict.fromkeys(("copy_s", "waiting_s", "blocked_s"), 0.0)
    line = {"kind": "loop_line", "activity": "freeing", "mean_s": batch_s / 10, "share": 0.1}
    line |= {"file": "a.py", "line": 1, "function": "f", "source": "", "calls": None}
    freeing = replace(run, records=[*run.records, loop | labels, line | labels])
    (before,), (after,) = (rederive(each).select("finding") for each in (run, freeing))
    assert 1 / before["speedup"] - 1 / after["speedup"] == pytest.approx(0.1, abs=0.01)


def test_samples_that_are_made_before_training_are_traced_to_their_caller(stored):
    run = read_run(stored / "repaired/hot_spot")
    frames = [
        {"file": "train.py", "line": line, "function": function, "source": "", "calls": None}
        for line, function in ((9, "main"), (30, "__getitem__"))
    ]
    path = {"kind": "call_path", "work": "set_up", "frames": frames, "inside": None, "share": 1.0}
    path |= {key: run.summary[key] for key in ("trial", "loader")}
    for seconds, expected in ((0.5, []), (20.0, [("slow_start", "warning", "train.py:9")])):
        slow = replace(run, records=[*run.records, path | {"sampled_s": seconds}])
        found = rederive(slow).select("finding")
        assert [(f["code"], f["severity"], f["location"]) for f in found] == expected


@pytest.mark.parametrize("code", CODES)
def test_without_linuxs_counters_the_rules_still_run(code, faulty):
    run = faulty(code)
    for kind, keys in {
        "effort": "queued_share read_bytes storage_bytes",
        "process": "heap_bytes descriptors descriptor_limit running_threads pinned_to",
        "memory": "pss_bytes peak_pss_bytes copied_bytes",
        "usage": "memory_bytes peak_memory_bytes cpu_periods throttled_periods",
        "result": "peak_memory_bytes memory_before_bytes",
    }.items():
        run = edited(run, kind, **dict.fromkeys(keys.split()))
    run = edited(run, "run", environment=run.header["environment"] | {"shm_free_bytes": None})
    gaps = [gap for gap in rederive(run).select("unchecked") if "/proc" in gap["reason"]]
    assert len(gaps) == (run.summary["status"] == "ok")
    assert not {"memory_growth", "copy_on_access", "narrow_affinity"} & set(codes(run))


def test_the_manual_has_a_row_for_each_code():
    manual = (TESTS.parent / "docs/findings.md").read_text()
    assert sorted(
        re.findall(r"^\| `(?!critical|warning|info)(\w+)` \|", manual, re.MULTILINE)
    ) == sorted(CODES)


def test_a_hot_spots_gain_is_that_of_removing_it(faulty, stored):
    (finding,) = rederive(faulty("hot_spot")).select("finding", code="hot_spot")
    repaired = read_run(stored / "repaired/hot_spot").rate / faulty("hot_spot").rate
    assert finding["speedup"] == pytest.approx(repaired, rel=0.2)


def test_a_fix_that_changes_the_pixels_does_not_hide_more_workers(faulty):
    run = faulty("oversized_source")
    cores = run.header["environment"] | {"allowed_cores": 16, "usable_cores": 16}
    found = rederive(edited(run, "run", environment=cores)).select("finding")
    fixes = {each["code"]: each["fix"] for each in found}
    assert "num_workers" in fixes["too_few_workers"]
    assert "changes the pixels" in fixes["oversized_source"]


def test_no_problem_is_not_said_over_an_alarm_or_an_unsteady_rate(stored, faulty):
    run = read_run(stored / "repaired/hot_spot")
    labels = {key: run.summary[key] for key in ("trial", "loader")}
    alarm = rederive(faulty("memory_growth")).select("finding")[0] | {"kind": "forecast"} | labels
    doubted = {
        "An alarm was raised": replace(run, records=[*run.records, alarm]),
        "not steady": edited(run, "result", steady=False),
    }
    for words, each in doubted.items():
        (verdict,) = rederive(each).select("verdict")
        assert not verdict["healthy"] and "No problem" not in verdict["message"]
        assert words in verdict["message"]


def test_a_heap_that_grew_over_a_few_batches_gets_no_forecast(faulty):
    def finding(run):
        return next(f for f in rederive(run).select("finding") if f["code"] == "memory_growth")

    run = faulty("memory_growth")
    slowly = [
        r | {"time_s": 10 * r["time_s"]} if r["kind"] == "process" else r for r in run.records
    ]
    run = replace(run, records=slowly)
    assert "too short" not in finding(run)["message"]
    assert "too short" in finding(edited(run, "result", batches=14))["message"]
