"""Reports what shows wrong data: a maker's first samples, and the generators that it draws on."""

from typing import Any

from dlprof.probes.fingerprints import Fingerprinter
from dlprof.probes.generators import Generators
from dlprof.probes.guard import quietly
from dlprof.probes.passes import Pass
from dlprof.wire.journal import Journal

# The first samples of this many passes are fingerprinted.
FINGERPRINTED_PASSES = 3


class Identity:
    def __init__(self, journal: Journal, loader: int, worker: int) -> None:
        self._journal, self._loader, self._worker = journal, loader, worker
        self._passes = 0
        self.generators: Generators | None = None  # only for the batch that shows their use

    def begin_pass(self, current_pass: Pass) -> None:
        current_pass.nth = self._passes = self._passes + 1
        if self._passes <= FINGERPRINTED_PASSES:
            current_pass.fingerprinter = Fingerprinter(current_pass.locate)

    def find_generators(self, current_pass: Pass) -> None:
        self.generators = quietly(Generators, current_pass.roots)

    def report(self, current_pass: Pass, index: Any) -> None:
        """A generator or a sample of an unknown make only goes unchecked."""
        fingerprinter, generators = current_pass.fingerprinter, self.generators
        current_pass.fingerprinter = self.generators = None
        loader, worker = self._loader, self._worker
        if generators and (used := quietly(generators.used)) is not None:
            self._journal.send(
                {"event": "generators", "loader": loader, "worker": worker, "used": used}
            )
        if fingerprinter and (checksums := quietly(fingerprinter.checksums, index)):
            self._journal.send(
                {
                    "event": "fingerprints",
                    "loader": loader,
                    "worker": worker,
                    "nth": current_pass.nth,
                    **checksums,
                }
            )
            current_pass.fingerprinter = fingerprinter if fingerprinter.room else None
