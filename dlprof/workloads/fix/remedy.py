"""Builds the `remedy` record: the result of `dlprof fix`, and what to do next."""

import shlex
from typing import NamedTuple

from dlprof import units
from dlprof.analysis.proof import gain_with_bounds
from dlprof.records import schema


class UsageCommands(NamedTuple):
    """The commands that run without and with the fixes, as the user would type them."""

    before: str
    after: str  # with the fixes
    file: str | None = None  # for `dlprof.apply`, where there is no script to apply it to


def _remedy(message: str, steps: dict[str, str]) -> schema.Remedy:
    return {
        "kind": "remedy",
        "message": message,
        "speedup": None,
        "speedup_ci95": None,
        "confirmed": False,
        "next_steps": steps,
    }


def nothing_to_gain(verdict: schema.Verdict) -> schema.Remedy:
    lost = units.percent(verdict["wait_share"])
    return _remedy(f"Nothing to gain: training loses only {lost} of its time to data.", {})


def by_hand(why: str, findings: list[schema.Finding], usage: UsageCommands) -> schema.Remedy:
    """Return the remedy for when no fix is kept: a costly finding to fix by hand, if any."""
    steps = {}
    costly = [each for each in findings if each["speedup"]]
    if finding := next((each for each in costly if each["location"]), next(iter(costly), None)):
        steps["Cause"] = finding["message"]
        place = f"{units.short_path(finding['location'])}: " if finding["location"] else ""
        steps["Change"] = f"{place}{finding['fix']}"
    if usage.file:
        steps["Then"] = usage.before
    else:
        steps["Then"] = f"dlprof prove {shlex.quote(usage.before)} 'YOUR CHANGED COMMAND'"
    return _remedy(why, steps)


def confirmed(proof: schema.Proof, usage: UsageCommands) -> schema.Remedy:
    assert proof["speedup"] and proof["speedup_ci95"]
    gain = gain_with_bounds(proof["speedup"], proof["speedup_ci95"])
    compared = units.count(proof["samples_compared"], "sample")
    subject = "this run's loader" if usage.file else "your real script"
    message = (
        f"Together {gain} on {subject}. Its batches are {proof['sameness']} ({compared} compared)."
    )
    return _remedy(message, _usage_steps(usage)) | {
        "speedup": proof["speedup"],
        "speedup_ci95": proof["speedup_ci95"],
        "confirmed": True,
    }


def with_a_cache(
    proof: schema.Proof, gain: float, epochs: int, usage: UsageCommands
) -> schema.Remedy:
    """Return the remedy for a cache: `gain` is over all `epochs`, `proof` only of the first.

    A proof's runs are too short to reach a second epoch.
    """
    remedy = confirmed(proof, usage)
    overall = f"About {units.times(gain)} faster over {units.count(epochs, 'epoch')}."
    first = remedy["message"].replace("Together", "The first epoch, which fills the cache:", 1)
    return remedy | {"message": f"{overall} {first} Later epochs were timed on the loader alone."}


def other_loaders_only(loaders: str, usage: UsageCommands) -> schema.Remedy:
    message = (
        f"The training loader stays as it is. The fixes of {loaders} were timed and compared on "
        "the loader alone."
    )
    return _remedy(message, _usage_steps(usage))


def unconfirmed(why: str, usage: UsageCommands) -> schema.Remedy:
    check = shlex.join(["dlprof", "prove", usage.before, usage.after])
    steps = _usage_steps(usage) if usage.file else {"Confirm": check} | _usage_steps(usage)
    return _remedy(f"These fixes are proven on your loader alone: {why}.", steps)


def _usage_steps(usage: UsageCommands) -> dict[str, str]:
    if usage.file:
        return {
            "Measure": usage.after,
            "Train with": f"loader = dlprof.apply(loader, {usage.file!r})",
        }
    return {"Train with": usage.after}
