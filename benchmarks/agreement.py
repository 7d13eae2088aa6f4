"""The check that contenders did the same work: without it their speeds mean nothing."""

from collections.abc import Sequence

from benchmarks.jobs import Result

# Two contenders are held to the wider of theirs.
LOSS_TOLERANCES = {"float32": 1e-3, "int16": 2e-3, "bfloat16": 3e-2}


def disagreements(results: Sequence[Result]) -> list[str]:
    """A line for each pair of contenders whose losses or tokens differ."""
    found: dict[tuple[str, ...], str] = {}
    for index, one in enumerate(results):
        for other in results[index + 1 :]:
            task, case = one.job.task, one.job.case
            if (task, case) == (other.job.task, other.job.case) and (how := _differ(one, other)):
                names = _name(one), _name(other)
                line = f"{task}, {case}: {names[0]} and {names[1]} {how}"
                found.setdefault((task, case, *sorted(names)), line)
    return list(found.values())


def _name(result: Result) -> str:
    return result.job.contender + f" in {result.precision}" * (result.precision != "float32")


def _differ(one: Result, other: Result) -> str | None:
    tokens = [result.figures.get("tokens") for result in (one, other)]
    if all(tokens) and tokens[0] != tokens[1]:  # Lossy decoders give none.
        return "decode different tokens"
    # A slower contender may have taken fewer steps.
    pairs = zip(one.figures.get("losses", ()), other.figures.get("losses", ()), strict=False)
    for step, (first, second) in enumerate(pairs, start=1):
        tolerance = max(LOSS_TOLERANCES[x.precision] for x in (one, other))
        if not abs(first - second) <= tolerance:  # Written so that NaN fails.
            return f"have losses {first:.5f} and {second:.5f} at step {step}"
    return None
