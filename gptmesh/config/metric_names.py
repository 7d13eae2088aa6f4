"""What the metrics of an evaluation are called, and what follows from a name."""

from collections.abc import Collection

TOKEN_METRICS = ("loss", "perplexity", "bits_per_byte", "mean_logits", "accuracy")
LAMBADA_METRICS = ("lambada_log_ppl", "lambada_ppl", "lambada_acc", "lambada_last_token_acc")
ANSWER_METRICS = ("reward", "exact_match", "stopped")
# How much an evaluation scored. Two evaluations are comparable only if these are equal.
SCORED_SIZES = ("tokens", "bytes", "lambada_passages")
SIZE_METRICS = (*SCORED_SIZES, "answers")
_TAKEN = {*TOKEN_METRICS, *LAMBADA_METRICS, *SIZE_METRICS, "reward", "stopped", "step", "split"}
_TAKEN |= {"pairs", "reward_margin", "reward_accuracy", "train_loss"}


def reward_metric(name: str) -> str:
    """A reward is reported under its own name, unless another metric has that."""
    return f"rewards/{name}" if name in _TAKEN else name


def higher_is_better(metric: str, mode: str | None, rewards: Collection[str] = ()) -> bool:
    if mode:
        return mode == "max"
    if metric in (*ANSWER_METRICS, *map(reward_metric, rewards)):
        return True
    return bool({*metric.rpartition("/")[2].split("_")} & {"accuracy", "acc", "reward"})


def label(metric: str, space: str = " ") -> str:
    """For a person, who would take "accuracy" for the share of right answers."""
    owner, slash, name = metric.rpartition("/")
    is_of_tokens = name == "accuracy" and owner != "rewards"
    return f"{owner}{slash}token{space}accuracy" if is_of_tokens else metric
