"""The keys of what happens around the steps: saving, logging, evaluating and sampling."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Annotated, Literal

from gptmesh.config.keys import group
from gptmesh.config.keys.group import EVERY_COMMAND, KeyGroup, Need, other_key
from gptmesh.config.messages import show, suggest
from gptmesh.config.metric_names import (
    ANSWER_METRICS,
    LAMBADA_METRICS,
    TOKEN_METRICS,
    reward_metric,
)
from gptmesh.config.value_types import Count, Listed, Name, NonNegative, Path, Positive, Size

key = functools.partial(group.key, used_by="")
_eval_key = functools.partial(key, used_by="eval")

_EVALUATION = Need('"eval_steps" other than 0', lambda c: c.eval_steps != 0)
_LAMBADA = Need('"lambada" in "eval_tasks"', lambda c: "lambada" in c.eval_tasks)
ANSWERS = Need('"objective": "grpo", or "answers" in "eval_tasks"', lambda c: c.judges_answers)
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
        (),
        "Tasks scored at each evaluation: `lambada`, and `answers`, which adds the metrics of "
        "`eval --generate`.",
    )
    eval_max_tokens: Size | None = key(
        None,
        "Most tokens of an answer in validation or `eval`. If null, `grpo_max_tokens` where "
        "training samples its answers, and else 256.",
        needs=Need("a validation that answers prompts", lambda c: c.answers_in_validation),
        used_by="eval load",
    )
    lambada_path: Name | None = _eval_key(
        None, "LAMBADA's passages, as JSON Lines.", needs=_LAMBADA
    )
    best_metric: Name = _eval_key("loss", "The metric that picks the `best` checkpoint.")
    best_mode: Literal["min", "max"] | None = _eval_key(
        None,
        "Which way is better; if null, `max` for accuracies and metrics of answers, else `min`.",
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

    def _check_run(self, objective: str, rewards: Collection[str], judges_answers: bool) -> None:
        if "lambada" in self.eval_tasks and self.lambada_path is None:
            self._refuse(
                '"eval_tasks" holds "lambada", but "lambada_path" is not set. '
                "Set it to the file of passages."
            )
        metric, of_answers = self.best_metric, (*ANSWER_METRICS, *map(reward_metric, rewards))
        known = dict.fromkeys((*TOKEN_METRICS, *LAMBADA_METRICS, *of_answers))
        # A slash joins a metric to one data set's name. Another objective's own metrics, and
        # those of answers, are checked when validation is set up.
        is_known = {metric, *metric.split("/")} & set(known) or "reward" in metric
        if not is_known and objective == "lm" and not judges_answers:
            advice = suggest(metric, known, f"Use one of {', '.join(known)}.")
            self._refuse(f'"best_metric" is {show(metric)}, which is not a metric. {advice}')
        never = f'"best_metric" is "{metric}", which is never measured.'
        if metric in LAMBADA_METRICS and "lambada" not in self.eval_tasks:
            self._refuse(f'{never} Add "lambada" to "eval_tasks".')
        if metric in of_answers and not judges_answers:
            self._refuse(f'{never} Add "answers" to "eval_tasks".')
