"""A run's own evaluation: its validation sets and its `eval_tasks`."""

import functools
import itertools
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from gptmesh.config import Config
from gptmesh.config.metric_names import LAMBADA_METRICS
from gptmesh.data import Corpus
from gptmesh.errors import InputError, for_caller, option, setting
from gptmesh.eval.lambada import read_lambada, score_lambada
from gptmesh.eval.metrics import Totals, add_up
from gptmesh.eval.scoring import BATCH_TOKENS
from gptmesh.evaluator.answers import Judge
from gptmesh.evaluator.divergence import divergence_from_teacher
from gptmesh.language_model import LanguageModel
from gptmesh.model.objective import Objective
from gptmesh.objectives import objective_of
from gptmesh.runs.best import chosen_metric
from gptmesh.runs.folder import open_run_corpus, with_own_text
from gptmesh.runs.prompts import read_prompt_set
from gptmesh.steps.rows import Rows
from gptmesh.waiting import waiting

logger = logging.getLogger(__name__)

_SAMPLES_KEPT = 8


def score_validation_sets(
    model: LanguageModel, corpus: Corpus, most_batches: int | None
) -> dict[str, float]:
    """Metrics over all sets together and, if there are several, each set's own."""
    totals: dict[str, dict[str, float]] = {}
    objective = objective_of(model.config)
    for name in corpus.eval_sets:
        batches = functools.partial(_batches, corpus, name, model.config, most_batches)
        if objective.has_own_validation:
            rows = (_packed(x["tokens"], labels, x.get("positions")) for x, labels in batches())
            totals[name] = add_up(map(model.objective_sums, rows))
            continue
        found = model.estimator.evaluate(batches)
        totals[name] = {k.removeprefix("total_"): x for k, x in found.items() if "total_" in k}
        if not totals[name]["tokens"]:
            raise InputError(f"{name}: its validation part has no token to score. Add more text.")
    return _metrics_of_sets(objective, totals)


def _packed(tokens: np.ndarray, labels: np.ndarray, positions: np.ndarray | None) -> Rows:
    """A row of text is one example."""
    return Rows(tokens, labels, np.indices(tokens.shape)[1] if positions is None else positions)


def _metrics_of_sets(objective: Objective, totals: dict[str, dict[str, float]]) -> dict[str, float]:
    def metrics_of(sums: dict[str, float]) -> dict[str, float]:
        if not objective.has_own_validation:
            return Totals(**sums).metrics()
        means = {name: sums[name] / sums[objective.unit] for name in objective.metrics}
        return means | {objective.unit: int(sums[objective.unit])}

    metrics = metrics_of(add_up(totals.values())) if totals else {}
    for name, own in totals.items() if len(totals) > 1 else ():
        metrics |= {f"{name}/{metric}": value for metric, value in metrics_of(own).items()}
    return metrics


def _batches(corpus: Corpus, name: str, config: Config, most: int | None) -> Iterator[Any]:
    """In parts, so that a large `eval_batch_size` needs no more memory than a small one."""
    rows = config.shards("batch") * max(1, BATCH_TOKENS // config.n_ctx)
    for batch in itertools.islice(corpus.eval_batches(name, config.eval_batch_size), most):
        for part in (slice(start, start + rows) for start in range(0, len(batch.tokens), rows)):
            yield {key: x[part] for key, x in batch.features.items()}, batch.labels[part]


class Validation:
    """Reads its tasks at once, so that a bad file is found before any training."""

    def __init__(
        self, model: LanguageModel, corpus: Corpus | None, limit: int | None = None
    ) -> None:
        self._model, self.corpus, config = model, corpus, model.config
        self._most_batches = limit or config.eval_steps or None
        self._passages = []
        if "lambada" in config.eval_tasks:
            model.require_causal("be scored on LAMBADA")
            with waiting(f"Reading {config.lambada_path}"):
                self._passages = read_lambada(str(config.lambada_path), model.tokenizer, limit)
        kept = (
            read_prompt_set(config.model_path, "validation") if config.answers_in_validation else []
        )
        prompts = kept[: self._most_batches and self._most_batches * config.predict_batch_size]
        self.n_answers, self._n_prompts = len(prompts), len(kept)
        self._judge = Judge(model, prompts) if prompts and config.judges_answers else None
        self._for_teacher = [*map(model.question, prompts if config.distill_on_policy else ())]
        if "answers" in config.eval_tasks and not kept:
            logger.warning(
                'The run keeps no validation prompts, so "answers" are not judged. Give training '
                "the rows again, with %s or %s.",
                *(option("data", "FILE"), option("eval_data", "FILE")),
            )

    @classmethod
    def of_run(cls, model: LanguageModel, limit: int | None = None) -> "Validation":
        config = with_own_text(model.config)
        corpus = open_run_corpus(config, eval_only=True) if config.datasets else None
        validation = cls(model, corpus, limit)
        if not validation.has_data:
            files = for_caller("Give --data FILE or --lambada FILE", "Use `score` or `lambada`")
            if read_prompt_set(config.model_path, "validation"):
                files = "Add --generate to answer its prompts"
            raise InputError(f"{config.source}: has no validation data. {files}.")
        if corpus:
            corpus.log_notes(tokenizer=None)
        return validation

    @property
    def has_data(self) -> bool:
        return bool((self.corpus and self.corpus.eval_sets) or self._passages or self.n_answers)

    @property
    def has_examples(self) -> bool:
        """Whether a validation set has prompts with answers."""
        return bool(self.corpus and self.corpus.eval_shapes & {"completions", "conversations"})

    def check_best_metric(self) -> None:
        """Refuses, before any training, a `best_metric` that this will never measure."""
        objective = objective_of(self._model.config)
        sums = {"tokens": 1.0, "bytes": float(self._model.has_tokenizer)}
        if objective.has_own_validation:
            sums = dict.fromkeys([*objective.metrics, objective.unit], 1.0)
        sets = self.corpus.eval_sets if self.corpus else []
        example = _metrics_of_sets(objective, dict.fromkeys(sets, sums))
        if self._passages:
            example |= dict.fromkeys(LAMBADA_METRICS, 0.0)
        if self._judge:
            example |= dict.fromkeys(self._judge.metric_names, 0.0)
        if self._for_teacher:
            example["loss"] = 0.0
        chosen_metric(self._model.config, example)

    def note_if_partial(self) -> None:
        """Says so if the limit on the batches leaves some of the validation data out."""
        corpus, size = self.corpus, self._model.config.eval_batch_size
        if self.n_answers < self._n_prompts:
            logger.info(
                '"eval_steps" limits validation to the answers to %d of %d prompts; %s takes all.',
                *(self.n_answers, self._n_prompts, setting("eval_steps", None)),
            )
        if corpus is None or self._most_batches is None:
            return
        batches = (corpus.eval_batches(name, size) for name in corpus.eval_sets)
        if any(next(itertools.islice(b, self._most_batches, None), None) for b in batches):
            logger.info(
                '"eval_steps" limits validation to %d batches; %s scores all.',
                *(self._most_batches, setting("eval_steps", None)),
            )

    def __call__(self) -> dict[str, float]:
        metrics = {}
        if self.corpus:
            metrics = score_validation_sets(self._model, self.corpus, self._most_batches)
        if self._passages:
            metrics |= score_lambada(self._model.scorer, self._passages)
        if self._for_teacher:
            metrics |= divergence_from_teacher(self._model, self._for_teacher)
        return (self._judge() if self._judge else {}) | metrics

    def samples(self) -> list[dict[str, Any]]:
        """The last call's answers to the first few rows."""
        return self._judge.samples(_SAMPLES_KEPT) if self._judge else []
