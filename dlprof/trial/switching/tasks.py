"""Answers the questions about a loader that do not need the script's loop."""

from dlprof.fixes import parse_fixes
from dlprof.fixes.fixed_loader import refusals
from dlprof.instrument.core.guard import is_from_signal_handler
from dlprof.instrument.objects.generators import RandomStates
from dlprof.trial.switching import recording, survey
from dlprof.trial.switching.blocks import Block, describe_failure, environment
from dlprof.trial.switching.loaders import ScriptLoader
from dlprof.wire.questions import Answer, Question


def answer(own: ScriptLoader, question: Question, rank: int = 0) -> Answer:
    """Survey, record or time the loader, and leave the random generators as they were."""
    fixes, options = parse_fixes(question["fixes"]), question["options"]
    if refused := refusals(own.loader, fixes):
        return {"problem": next(iter(refused.values())), "cause": "fix"}
    generators = RandomStates([own.loader.dataset, own.loader.collate_fn, own.loader.generator])
    patience_s = question["patience_s"]
    try:
        with generators.rewound_to(generators.mark()), environment(question["variables"]):
            if question["task"] == "time":
                return Block(own, question).run_with_pauses()
            own.rewind_sampler()
            if question["task"] == "record":
                recording.record(own, fixes, rank, patience_s, **options)
                return {"value": None}
            profile, first_batch = options["profile"], own.first_batch
            return {"value": survey.survey(own.loader, profile, first_batch, own.beat, patience_s)}
    except Exception as error:
        if is_from_signal_handler(error) and "DataLoader worker" not in str(error):
            raise
        is_plain_reading = not fixes and question["task"] != "survey"
        return {
            "problem": describe_failure(error),
            "cause": "script" if is_plain_reading else "fix",
        }
