"""Whether training has helped, in the words of both the summary and the page."""

from gptmesh.errors import option
from gptmesh.report.history import History, finite


def verdict(history: History) -> list[str]:
    """Compares the last validation with the first and the best, and warns if it is worse."""
    name = history.best_metric
    values = dict(history.comparable(name))
    if not (last := max(values, default=0)):
        return []
    scores = dict(finite(list(values.items())))
    extreme = max if history.higher_is_better else min
    # Of equal scores, the kept step is the best.
    kept_first = sorted(scores, key=lambda step: step != history.best_step)
    best = extreme(kept_first, key=scores.__getitem__, default=last)

    def shown(step: int) -> str:
        roles = ["the last"] * (step == last) + ["the best"] * (step == best and step in scores)
        value = f"{scores[step]:.4f}" if step in scores else "not finite"
        return f"{value} at step {step}" + (f" ({' and '.join(roles)})" if roles else "")

    def beats_last(step: int) -> bool:
        if step not in scores or last not in scores:
            return step in scores
        return extreme(scores[step], scores[last]) != scores[last]

    steps = sorted({0, best, last} & set(values))
    comparison = f"Validation {name}: {', '.join(map(shown, steps))}."
    if not beats_last(best):
        return [comparison]
    warning = "The last step is worse than the best."
    if beats_last(0):
        warning = f"Training has made the model worse: its {name} was {scores[0]:.4f} at step 0."
    if history.best_step is not None:
        warning += f" {option('step', 'best')} gives step {history.best_step}."
    return [comparison, warning]
