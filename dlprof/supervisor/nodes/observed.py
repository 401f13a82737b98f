"""Follows the ranks of one trial on this machine, whoever started them."""

from dlprof.records import labelled, schema
from dlprof.supervisor.nodes.rank import Rank
from dlprof.supervisor.processes.awake import AwakeClock, Clock
from dlprof.supervisor.resources.tree import ProcessTree
from dlprof.supervisor.resources.usage import UsageMonitor
from dlprof.supervisor.resources.vitals import Role
from dlprof.wire import events, shared


class ObservedNode:
    """Follows ranks that run dlprof's timing loop in processes that are already started."""

    def __init__(self, ranks: dict[int, Rank], clock: Clock, name: str) -> None:
        """`ranks` are keyed by the id of their main process."""
        self._ranks = {rank.number: rank for rank in ranks.values()}
        self._clock, self._awake, self._name = clock, AwakeClock(clock), name
        self._finished = 0  # ranks that are done with the loader
        self._tree = ProcessTree({pid: rank.number for pid, rank in ranks.items()})
        self._usage = UsageMonitor(self._tree, self._role)
        self._loader: str | None = None  # whose memory is being followed
        self._has_started = False

    def poll(self) -> list[events.Event]:
        heard = self._poll_ranks()
        readings = []
        if not self._has_started and any(event["event"] == "rows" for event in heard):
            self._has_started = True
            readings += self._read_usage("started")
        readings += self._answer([event for event in heard if event["event"] == "read_memory"])
        if self._loader is not None:
            readings += self._read_usage(None)
        for rank in self._ranks.values():
            rank.forget_dead(set(self._tree.processes))
        return [*heard, *readings, self._pulse()]

    def tell(self, orders: list[events.Orders]) -> None:
        for each in orders:
            if each["rank"] in self._ranks:
                self._ranks[each["rank"]].tell(each)

    def close(self) -> list[events.Event]:
        return [*self._poll_ranks(), *(self._read_usage("end") if self._loader else [])]

    def _poll_ranks(self) -> list[events.Event]:
        now_s = self._awake.now_s()
        heard = [event for rank in self._ranks.values() for event in rank.poll(now_s)]
        for event in heard:
            if event["event"] == "loader":
                event["facts"]["node"] = self._name
        return heard

    def _answer(self, requests: list[events.ReadMemory]) -> list[events.Reading]:
        """Take the memory readings that ranks ask for. Requests for one moment share a reading."""
        readings = []
        for name, moment in dict.fromkeys((each["name"], each["moment"]) for each in requests):
            if moment == "before_loader":
                self._loader, self._has_started, self._finished = name, False, 0
                self._usage.forget_peaks()
            readings += self._read_usage(moment, name)
        for request in requests:
            if request["moment"] == "end":
                self._finished += 1
            self._ranks[request["rank"]].board[shared.MEMORY_READ] += 1
        if self._finished == len(self._ranks):
            self._loader = None
        return readings

    def _read_usage(
        self, moment: schema.Moment | None, loader: str | None = None
    ) -> list[events.Reading]:
        name = loader or self._loader
        return [
            {"event": "reading", "name": name, "record": labelled(record, node=self._name)}
            for record in self._usage.poll(self._clock.now_s(), moment)
        ]

    def _role(self, pid: int) -> Role | None:
        rank = self._tree.ranks.get(pid)
        return None if rank is None else self._ranks[rank].role(pid)

    def _pulse(self) -> events.Pulse:
        watchdogs = [rank.watchdog for rank in self._ranks.values()]
        phases = [
            w.phase or "starting the workers" for w in watchdogs if w.phase or w.is_starting_workers
        ]
        return {
            "event": "pulse",
            "phase": next(iter(phases), None),
            "silence_s": max(watchdog.silence(self._awake.now_s()) for watchdog in watchdogs),
            "all_waiting": all(rank.is_waiting for rank in self._ranks.values()),
            "memory_bytes": self._usage.latest_bytes,
        }
