"""Every kind of record, declared once. A type's docstring is its line in docs/records.md.

A key that may go unmeasured is declared `| None`. Schema 1 only ever gains kinds and keys, so a
new key must be one of those, or `NotRequired`.
"""

from dlprof.records.schema.advice import *  # noqa: F403
from dlprof.records.schema.code import *  # noqa: F403
from dlprof.records.schema.common import *  # noqa: F403
from dlprof.records.schema.fixes import *  # noqa: F403
from dlprof.records.schema.history import *  # noqa: F403
from dlprof.records.schema.probes import *  # noqa: F403
from dlprof.records.schema.proofs import *  # noqa: F403
from dlprof.records.schema.resources import *  # noqa: F403
from dlprof.records.schema.results import *  # noqa: F403
from dlprof.records.schema.runs import *  # noqa: F403
from dlprof.records.schema.timing import *  # noqa: F403
from dlprof.records.schema.workloads import *  # noqa: F403

# The registry.
# ruff: noqa: F405
# fmt: off
Record = (
    Header | Summary | Trial | Loader | Note
    | Result | Rank | Node
    | Window | Batch | Span | Startup | Epoch | Shape | Pause | Totals | BlindSpot | Steps | Stall
    | Cache
    | Memory | Process | Usage | Video
    | Stage | HotLine | Loop | LoopLine | SlowSample | Worker | Handover | Effort | Pickle
    | Crew | Fingerprint | Generator | Interim
    | CallPath | TracedLine | Sampler | Kept | Clue
    | Rung | Loss | Ceiling | Latency | SourceTime | Overview | Load
    | Verdict | WallTime | Finding | Cost | Forecast | Unchecked
    | Prediction | WhatIf | Candidate | Recommendation
    | Turn | Proof | Example | Fix | Remedy
    | LongWait | LongWaits | Trend | Part | Outside
)
