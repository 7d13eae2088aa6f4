"""What the metrics of an evaluation are called, and what follows from a name."""

from collections.abc import Collection

TOKEN_METRICS = ("loss", "perplexity", "bits_per_byte", "mean_logits", "accuracy")
LAMBADA_METRICS = ("lambada_log_ppl", "lambada_ppl", "lambada_acc", "lambada_last_token_acc")
ANSWER_METRICS = ("reward", "exact_match", "stopped")
_SIZES = ("tokens", "bytes", "lambada_passages")
_TAKEN = {*TOKEN_METRICS, *LAMBADA_METRICS, *_SIZES, "answers", "reward", "stopped", "step"}
_TAKEN |= {"split", "pairs", "reward_margin", "reward_accuracy", "train_loss"}


def reward_metric(name: str) -> str:
    """A reward is reported under its own name, unless another metric has that."""
    return f"rewards/{name}" if name in _TAKEN else name


def is_of_answers(metric: str, rewards: Collection[str]) -> bool:
    return metric in (*ANSWER_METRICS, *map(reward_metric, rewards))


def sizes_behind(metric: str, rewards: Collection[str], on_policy: bool) -> tuple[str, ...]:
    """How much an evaluation scored. Two of its values are comparable only if these are equal."""
    return ("answers",) if on_policy or is_of_answers(metric, rewards) else _SIZES


def higher_is_better(metric: str, mode: str | None, rewards: Collection[str] = ()) -> bool:
    if mode:
        return mode == "max"
    if is_of_answers(metric, rewards):
        return True
    return bool({*metric.rpartition("/")[2].split("_")} & {"accuracy", "acc", "reward"})


def label(metric: str, space: str = " ") -> str:
    """For a person, who would take "accuracy" for the share of right answers."""
    owner, slash, name = metric.rpartition("/")
    is_of_tokens = name == "accuracy" and owner != "rewards"
    return f"{owner}{slash}token{space}accuracy" if is_of_tokens else metric
