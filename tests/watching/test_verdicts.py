"""A watched loop's verdict, from the real observer and statistics on a fake clock."""

import threading
from dataclasses import replace

import pytest

from dlprof.analysis.derived import rederive
from dlprof.analysis.loss import true_steps
from dlprof.analysis.views import views
from dlprof.config.sections import Measure
from dlprof.instrument.script import loop_sampler, observer, outbox, process
from dlprof.records.run import Run, fill_missing, read_run, summary_of
from dlprof.reports import contents
from dlprof.supervisor.aggregate.measurement import Measurement
from dlprof.supervisor.nodes.rank import Rank
from dlprof.supervisor.trial import Policy
from dlprof.wire import journal

from gpus import Imitation, Unseen
from support import check_types

BATCH = [{"a": 1}] * 8


class Script:
    def __init__(self, folder, monkeypatch, header):
        self.seconds, self._header, self._folder, self._patch = 1.0, header, folder, monkeypatch
        for module in (observer, outbox, process, journal):
            monkeypatch.setattr(module, "perf_counter_ns", lambda: round(self.seconds * 1e9))
        monkeypatch.setattr(loop_sampler, "BUDGET_S", 0)
        monkeypatch.setattr(process.atexit, "register", lambda *_: None)
        monkeypatch.setattr(process.guard, "report_to", lambda _: None)
        monkeypatch.setenv("DLPROF_WATCH", str(folder))
        self.process = process.WatchedProcess()

    def sleep(self, seconds):
        self.seconds += seconds + 1e-6

    def gpu(self, kind=Imitation):
        gpu = kind(lambda: self.seconds, self.sleep)
        return gpu.install(self._patch.setattr) if kind is Imitation else gpu

    def batches(self, wait_s, count=200, name="train", iter_s=0.0, meanwhile=lambda: None):
        epoch = self.process.begin_epoch(None, name)
        self.sleep(iter_s)
        epoch.begun()
        meanwhile()
        try:
            for nth in range(count):
                asked = epoch.asking()
                self.sleep(wait_s)
                epoch.got(BATCH, asked)
                yield nth + 1
            epoch.asking()
            epoch.ran_out()
        finally:
            epoch.dropped()

    def run(self, **loop):
        """`loop` is what the sampler would have seen."""
        self.process._leave()
        records, named, policy = [], {}, Policy(drives_loaders=False)
        rank = Rank(0, self._folder / str(self.process.pid), Measure(), 0)
        for event in rank.read(0.0):
            if event["event"] == "loader":
                event["facts"]["node"] = "here"
                named[event["loader"]] = Measurement(
                    event["name"], policy, lambda r: records.append(r | {"trial": 0})
                )
            if "loader" in event:
                named[event["loader"]].handle(event)
        results = [each.conclude("command_ended", self._header) for each in named.values()]
        for record in records:
            check_types(record)
        if loop:
            nothing = dict.fromkeys(["data_work_s", "copy_s", "waiting_s", "blocked_s"], 0.0)
            records.append({"kind": "loop", "trial": 0, "loader": "train"} | nothing | loop)
        summary = summary_of(results[0] | {"trial": 0, "loader": "train"}, "ok")
        usage = {"kind": "usage", "trial": 0, "node": "here", "time_s": self.seconds}
        return rederive(Run(self._folder, [self._header, *records, fill_missing(usage), summary]))


@pytest.fixture
def script(tmp_path, monkeypatch, stored):
    return Script(tmp_path, monkeypatch, read_run(stored / "schema1/watch").header)


def train(script, gpu, wait_s, syncs_first=False, syncs_every=0, work_s=0.0, count=200):
    for nth in script.batches(wait_s, count):
        script.sleep(work_s)
        if syncs_first:
            gpu.sync()
        gpu.launch(0.05)
        script.sleep(0.005)
        if syncs_every and nth % syncs_every == 0:
            gpu.sync()
    gpu.sync()


def verdict(run):
    return run.select("verdict")[0]


@pytest.mark.parametrize("wait_s", [0.001, 0.04, 0.1])
@pytest.mark.parametrize(
    "syncs", [{}, {"syncs_first": True}, {"syncs_every": 1}, {"syncs_every": 10}]
)
def test_the_verdict_is_the_devices_however_the_loop_syncs(script, wait_s, syncs):
    gpu, began = script.gpu(), script.seconds
    train(script, gpu, wait_s, **syncs)
    cycle_s, run = (script.seconds - began) / 200, script.run()
    assert verdict(run)["basis"] == "device"
    assert verdict(run)["wait_share"] == pytest.approx(1 - 0.05 / cycle_s, abs=0.01)
    assert run.rate == pytest.approx(8 / cycle_s, rel=0.01)
    assert run.summary["wait_share"] == pytest.approx(wait_s / cycle_s, abs=0.07)
    assert true_steps(next(views(run))) == pytest.approx([0.05] * 128, abs=1e-4)
    assert (run.summary["samples"], run.select("pause")) == (1600, [])
    assert gpu.events < 40


def test_a_checkpoint_is_still_a_pause_on_a_gpu(script):
    gpu = script.gpu()
    for nth in script.batches(0.001):
        gpu.launch(0.05)
        if nth in (20, 70, 90, 150):
            gpu.sync()
            script.sleep(2)
    run = script.run()
    assert [pause["count"] for pause in run.select("pause")] == [4]
    assert run.rate == pytest.approx(160, rel=0.01)


def test_the_step_after_accumulated_batches_is_no_pause(script):
    gpu = script.gpu()
    for nth in script.batches(0.003):
        script.sleep(0.001)
        if nth % 4 == 0:
            gpu.launch(0.384)
            gpu.sync()
    run = script.run()
    assert (run.rate, run.select("pause")) == (pytest.approx(80, rel=0.01), [])
    assert verdict(run)["wait_share"] == pytest.approx(0.03, abs=0.005)


@pytest.mark.parametrize("peeks", [1, 2])
def test_a_peek_before_the_training_is_start_up(script, peeks):
    for _ in range(peeks):
        next(script.batches(0.001, iter_s=2))
    script.sleep(2)
    for _ in script.batches(0.001, iter_s=2):
        script.sleep(0.019)
    run = script.run()
    assert verdict(run)["wait_share"] == pytest.approx(0.05, abs=0.005)
    assert run.select("wall_time")[0]["start_up_s"] == pytest.approx(5.02 + 2 * peeks, abs=0.02)


def test_work_on_the_gpu_between_iter_and_the_first_fetch_is_no_idle_time(script):
    gpu = script.gpu()
    for _ in range(3):
        for _ in script.batches(0.001, count=20, meanwhile=lambda: (gpu.launch(1), gpu.sync())):
            gpu.launch(0.05)
            gpu.sync()
    assert verdict(script.run())["wait_share"] == pytest.approx(0.02, abs=0.005)


def test_a_gpu_that_was_too_far_behind_to_time_gives_bounds(script):
    gpu = script.gpu()
    for _ in script.batches(0.001, count=10):
        gpu.launch(0.05)
        script.sleep(0.001)
    assert verdict(script.run())["basis"] == "bounds"


def test_batches_that_the_device_never_reached_are_counted_and_left_out_of_the_rate(script):
    gpu = script.gpu()
    for _ in script.batches(0.001):
        gpu.launch(0.05)
    run = script.run()
    assert (run.summary["samples"], run.rate) == (1600, pytest.approx(160, rel=0.01))


def unseen_device(gpu, monkeypatch):
    gpu.reserved = [0]
    monkeypatch.setattr(outbox.torch.backends.mps, "is_available", lambda: True)


@pytest.mark.parametrize(
    ("hide", "reason"),
    [
        (lambda gpu, _: gpu.use_a_side_stream(), "side stream or a graph capture"),
        (lambda gpu, _: gpu.reserved.append(1 << 30), "not the one that holds the model"),
        (unseen_device, "this Mac's GPU"),
    ],
)
def test_what_cannot_be_timed_gets_bounds_and_no_event(script, monkeypatch, hide, reason):
    hide(gpu := script.gpu(), monkeypatch)
    train(script, gpu, 0.04, syncs_first=True)
    said = verdict(script.run())
    assert (said["basis"], said["least_wait_share"], gpu.events) == ("bounds", 0, 0)
    assert "between 0% and 80%" in said["message"]
    assert reason in said["message"]


def test_a_context_that_holds_no_memory_is_left_alone(script):
    (gpu := script.gpu()).reserved = [0]
    train(script, gpu, 0.05, syncs_every=1)
    assert (verdict(script.run())["basis"], gpu.events) == ("host", 0)


def test_a_periodic_sync_is_training_even_on_a_device_that_is_not_seen(script):
    train(script, script.gpu(Unseen), 0.001, syncs_every=10, count=125)
    run = script.run()
    assert (run.rate, run.select("pause")) == (pytest.approx(160, rel=0.01), [])


def test_periodic_checkpoints_are_pauses(script):
    for nth in script.batches(0.001):
        script.process._observers["train"]._outbox.pauses.saves_checkpoints = True
        script.sleep(2 if nth % 50 == 0 else 0.01)
    assert [pause["count"] for pause in script.run().select("pause")] == [4]


@pytest.mark.parametrize(("work_s", "lost"), [(0.03, 0.0), (0.094, 0.5)])
def test_work_in_the_loop_costs_only_what_outlasts_the_device(script, work_s, lost):
    train(script, script.gpu(), 0.001, work_s=work_s)
    run = script.run(batch_s=0.1, data_work_s=work_s)
    assert verdict(run)["wait_share"] == pytest.approx(lost, abs=0.02)


def test_the_whole_run_adds_up(script):
    for _ in range(3):
        for nth in script.batches(0.01, count=100, iter_s=1.0):
            script.sleep(3.03 if nth == 50 else 0.03)
        for _ in script.batches(0.09, count=20, name="val"):
            script.sleep(0.01)
    run = script.run(batch_s=0.04, data_work_s=0.01)
    (whole,) = run.select("wall_time")
    parts = {"start_up": 2.04, "waiting": 2.97, "data_work": 2.99, "step": 5.89, "restarts": 2.02}
    parts |= {"evaluation": 6, "pauses": 9.09}
    assert {name: whole[f"{name}_s"] for name in parts} == pytest.approx(parts, abs=0.02)
    assert whole["total_s"] == pytest.approx(script.seconds)
    assert verdict(run)["wait_share"] == pytest.approx((3 + 3 + 2) / 14, abs=0.01)
    assert "Evaluation waits for its data too" in verdict(run)["message"]
    assert verdict(run)["headroom"] == pytest.approx(20 / 6.6, rel=0.02)
    (part,) = [
        p for c in contents.run_chapters(run) for p in c.parts if p.title == "Where the time went"
    ]
    said = part.blocks[0].rows[0][1]
    assert (
        said == "31.0 s: training 13.9 s, start-up 2.04 s, evaluation 6.00 s, other pauses 9.09 s"
    )


def test_a_new_iterator_at_every_step_is_timed_with_its_start_and_its_step(script):
    for _ in range(100):
        next(script.batches(0.02, iter_s=0.02))
        script.sleep(0.01)
    run = script.run()
    assert (run.summary["samples"], run.rate) == (800, pytest.approx(160, rel=0.01))
    assert verdict(run)["wait_share"] == pytest.approx(0.8, abs=0.01)


def test_a_second_loader_within_the_step_is_waited_for_too(script):
    for _ in zip(script.batches(0.01), script.batches(0.02, name="more"), strict=True):
        script.sleep(0.03)
    run = script.run()
    assert verdict(run)["wait_share"] == pytest.approx(0.5, abs=0.01)
    assert run.select("wall_time")[0]["evaluation_s"] == 0


@pytest.mark.parametrize(
    ("gap_s", "seen", "basis", "lost"),
    [
        (0.02, {"blocked_s": 0.02}, "host", 0.0),  # its queue is full
        (0.0, {"waiting_s": 0.01}, "host", 0.25),
        (0.0, {}, "bounds", 1.0),  # the main thread waits in a way that is not known
        (0.02, {"waiting_s": 0.06}, "host", 2 / 3),  # the thread is the one that trains
    ],
)
def test_a_side_threads_wait_is_not_the_trainings(script, gap_s, seen, basis, lost):
    def fill():
        for nth in script.batches(0.04, count=80):
            script.sleep(gap_s if nth > 12 else 0)

    (thread := threading.Thread(target=fill)).start()
    thread.join()
    run = script.run(batch_s=0.04 + gap_s, **seen)
    assert verdict(run)["basis"] == basis
    assert verdict(run)["wait_share"] == pytest.approx(lost, abs=0.01)
    assert run.rate == pytest.approx(8 / (0.04 + gap_s), rel=0.01)


def test_the_verdict_follows_the_slowest_rank(stored):
    run = rederive(read_run(stored / "faulty/rank_straggler"))
    shares = [rank["wait_share"] for rank in run.select("rank")]
    assert verdict(run)["wait_share"] == max(shares) > run.summary["wait_share"]
    assert "sets rank 1 apart" in run.select("finding")[0]["fix"]


def test_ranks_that_take_turns_to_be_late_lose_each_steps_longest_wait(stored):
    run = read_run(stored / "repaired/rank_straggler")
    cycle_s = 16 / run.rate

    def taking_turns(record):
        if record["kind"] == "batch":
            wait_s = cycle_s / 2 if record["index"] % 2 == record["rank"] else 0.0
            return record | {
                "time_s": record["index"] * cycle_s,
                "wait_s": wait_s,
                "step_s": cycle_s - wait_s,
            }
        if record["kind"] in ("rank", "result"):
            return record | {"wait_share": 0.25, "make_std_s": record["make_mean_s"]}
        return record

    run = rederive(replace(run, records=list(map(taking_turns, run.records))))
    assert verdict(run)["wait_share"] == pytest.approx(0.5, abs=0.01)
    assert run.select("finding")[0]["fix"].startswith("no rank is at fault")
    assert next(views(run)).result["wait_share"] == 0.25


def test_no_finding_promises_more_than_the_verdict(stored):
    for file in stored.rglob("stats.jsonl"):
        run = rederive(read_run(file.parent), predicts=False)
        for said in run.select("verdict"):
            gains = [each["speedup"] or 1 for each in run.select("finding")]
            assert max(gains, default=1) <= (said["headroom"] or float("inf")), file
