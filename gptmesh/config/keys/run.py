"""The keys of what happens around the steps: saving, logging, evaluating and sampling."""

import dataclasses
import functools
from typing import Annotated, Literal

from gptmesh.config.keys import group
from gptmesh.config.keys.group import EVERY_COMMAND, KeyGroup, Need, other_key
from gptmesh.config.messages import show, suggest
from gptmesh.config.value_types import Count, Listed, Name, NonNegative, Path, Positive, Size

# The language model's. An objective's own metrics are checked when its validation is set up.
_METRICS = (
    *("loss", "perplexity", "bits_per_byte", "mean_logits", "accuracy"),
    *("lambada_log_ppl", "lambada_ppl", "lambada_acc", "lambada_last_token_acc"),
)
# How much an evaluation scored. Two evaluations are comparable only if these are equal.
SIZE_METRICS = ("tokens", "bytes", "lambada_passages")


def higher_is_better(metric: str, mode: str | None) -> bool:
    words = set(metric.rpartition("/")[2].split("_"))
    return mode == "max" if mode else bool(words & {"accuracy", "acc", "reward"})


key = functools.partial(group.key, used_by="")
_eval_key = functools.partial(key, used_by="eval")

_EVALUATION = Need('"eval_steps" other than 0', lambda c: c.eval_steps != 0)
_SAMPLES = Need('"sample_every" or "predict_steps"', lambda c: c.asks_for_samples)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunKeys(KeyGroup):
    model_path: Path = key(
        "", "The run folder; `runs/<config's name>` if empty.", "Run", used_by=EVERY_COMMAND
    )
    seed: Count = key(
        0, "Decides initial weights, dropout and the order of batches.", used_by="eval keras_layer"
    )
    steps_per_checkpoint: Size = key(1000, "Steps between checkpoints.")
    checkpoint_every_secs: Positive | None = key(None, "Also save after this many seconds.")
    keep_checkpoints: Size = key(10, "How many of the newest checkpoints to keep.")
    keep_checkpoint_every_hours: NonNegative = key(
        2.0, "Also keep one checkpoint per this many hours; 0 turns that off."
    )
    log_every: Size = key(10, "Steps between lines of `metrics.jsonl`.")
    log_every_secs: Positive | None = key(None, "Also log after this many seconds.")
    log_grads: bool = key(False, "Log metrics for each variable.")
    report_to: Annotated[tuple[Literal["wandb", "mlflow"], ...], Listed] = key(
        (), "Trackers that get the config and the metrics, beside TensorBoard: `wandb`, `mlflow`."
    )

    eval_steps: Count | None = _eval_key(
        None,
        "Most batches per evaluation; all if null; 0 turns evaluation during training off.",
        "Evaluation",
    )
    eval_every: Size | None = key(
        None,
        "Steps between evaluations; if null, at each checkpoint, and more often in a short run.",
        needs=_EVALUATION,
    )
    eval_every_secs: Positive | None = key(
        None, "Also evaluate after this many seconds.", needs=_EVALUATION
    )
    eval_tasks: Annotated[tuple[Literal["lambada", "answers"], ...], Listed] = _eval_key(
        (), 'Tasks scored at each evaluation: `["lambada"]`.'
    )
    lambada_path: Name | None = _eval_key(
        None, "LAMBADA's passages, as JSON Lines.", needs=other_key("eval_tasks")
    )
    best_metric: Name = _eval_key("loss", "The metric that picks the `best` checkpoint.")
    best_mode: Literal["min", "max"] | None = _eval_key(
        None, "Which way is better; if null, `max` for accuracies and rewards, else `min`."
    )
    early_stopping_patience: Size | None = key(
        None, "Stop after this many evaluations with no improvement; never if null."
    )
    early_stopping_min_delta: NonNegative = key(
        0.0, "The least change that is an improvement.", needs=other_key("early_stopping_patience")
    )
    export_on_best: Literal["savedmodel", "hf"] | None = _eval_key(
        None, "Export each new best checkpoint in this format."
    )

    predict_steps: Count = key(0, "Above 0: sample at each checkpoint.", "Samples during training")
    sample_every: Size | None = key(None, "Steps between samples.")
    sample_every_secs: Positive | None = key(None, "Seconds between samples.")
    sample_prompts: Annotated[tuple[str, ...], Listed] = key(
        ("",), "The prompts to continue.", needs=_SAMPLES
    )
    sample_tokens: Size = key(100, "Most new tokens per sample.", needs=_SAMPLES)

    model: Literal["GPT"] = key("GPT", "The architecture.", "Accepted for GPT-Neo's configs")
    causal: Literal[True] = key(True, "Attention looks only backwards.")

    @property
    def asks_for_samples(self) -> bool:
        return bool(self.predict_steps or self.sample_every or self.sample_every_secs)

    @property
    def higher_is_better(self) -> bool:
        """The direction of `best_metric`."""
        return higher_is_better(self.best_metric, self.best_mode)

    def _check_run(self, objective: str) -> None:
        if "lambada" in self.eval_tasks and self.lambada_path is None:
            self._refuse(
                '"eval_tasks" holds "lambada", but "lambada_path" is not set. '
                "Set it to the file of passages."
            )
        # A slash joins a metric to one data set's name.
        is_known = set(self.best_metric.split("/")) & set(_METRICS) or "reward" in self.best_metric
        if not is_known and objective == "lm":
            advice = suggest(self.best_metric, _METRICS, f"Use one of {', '.join(_METRICS)}.")
            self._refuse(
                f'"best_metric" is {show(self.best_metric)}, which is not a metric. {advice}'
            )
        if self.best_metric in _METRICS and "lambada" in self.best_metric and not self.eval_tasks:
            self._refuse(
                f'"best_metric" is "{self.best_metric}", which is never measured. '
                'Add "lambada" to "eval_tasks".'
            )
