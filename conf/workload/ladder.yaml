# The rate as one part of the pipeline after another is added, and where it is lost.
_target_: dlprof.workloads.ladder.Ladder
rung_seconds: 5.0  # each rung's measure.max_seconds, unless that is set
