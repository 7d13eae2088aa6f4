"""The metrics of an evaluation, from totals over all of its tokens."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from gptmesh.config.metric_names import label


def add_up(parts: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    """Each name's sum over all the parts."""
    parts = list(parts)
    return {name: math.fsum(part[name] for part in parts) for name in parts[0]}


@dataclasses.dataclass(frozen=True)
class Totals:
    tokens: float = 0
    nll: float = 0
    correct: float = 0
    mean_logit: float = 0
    bytes: float = 0
    text_nll: float = 0  # Of the tokens that stand for bytes: special ones do not.

    def metrics(self) -> dict[str, float]:
        loss = self.nll / self.tokens
        metrics = {"loss": loss, "perplexity": exp(loss)}
        if self.bytes:
            metrics["bits_per_byte"] = self.text_nll / math.log(2) / self.bytes
        return metrics | {
            "accuracy": self.correct / self.tokens,
            "mean_logits": self.mean_logit / self.tokens,
            "tokens": int(self.tokens),
            "bytes": int(self.bytes),
        }

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(**add_up(map(vars, (self, other))))


def exp(value: float) -> float:
    """Infinity rather than an error, for a model that has diverged."""
    with np.errstate(over="ignore"):
        return float(np.exp(value))


def headline(metrics: Mapping[str, float]) -> str:
    """The main metrics: not the counts, the details or each set's own."""
    details = ("mean_logits", "lambada_log_ppl", "lambada_last_token_acc")
    return ", ".join(
        f"{label(name)} {value:.4f}"
        for name, value in metrics.items()
        if not (isinstance(value, int) or name in details or "/" in name.removeprefix("rewards/"))
    )
