"""A run's own evaluation: its validation sets and its `eval_tasks`."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from gptmesh.config import Config
from gptmesh.data import Corpus, read_documents
from gptmesh.errors import InputError
from gptmesh.estimator.language_model import LanguageModel
from gptmesh.estimator.run_files.best import chosen_metric
from gptmesh.estimator.run_files.folder import has_datasets, open_run_corpus
from gptmesh.estimator.sources import StoredModel
from gptmesh.eval.lambada import LAMBADA_METRICS, read_lambada, score_lambada
from gptmesh.eval.metrics import Totals
from gptmesh.eval.scoring import BATCH_TOKENS
from gptmesh.waiting import waiting

logger = logging.getLogger(__name__)


def score_validation_sets(
    model: LanguageModel, corpus: Corpus, most_batches: int | None
) -> dict[str, float]:
    """Figures over all sets together and, if there are several, each set's own."""
    totals = {}
    for name in corpus.eval_sets:
        batches = functools.partial(_batches, corpus, name, model.config, most_batches)
        totals[name] = Totals.of_evaluation(model.estimator.evaluate(batches))
        if not totals[name].tokens:
            raise InputError(f"{name}: its validation part has no token to score. Add more text.")
    metrics = Totals.sum(totals.values()).metrics() if totals else {}
    for name, own in totals.items() if len(totals) > 1 else ():
        metrics |= {f"{name}/{metric}": value for metric, value in own.metrics().items()}
    return metrics


def _batches(corpus: Corpus, name: str, config: Config, most: int | None) -> Iterator[Any]:
    """In parts, so that a large `eval_batch_size` needs no more memory than a small one."""
    rows = config.shards("batch") * max(1, BATCH_TOKENS // config.n_ctx)
    for tokens, labels in itertools.islice(corpus.eval_batches(name, config.eval_batch_size), most):
        for start in range(0, len(tokens), rows):
            yield {"tokens": tokens[start : start + rows]}, labels[start : start + rows]


class Validation:
    """Reads its tasks at once, so that a bad file is found before any training."""

    def __init__(
        self, model: LanguageModel, corpus: Corpus | None, limit: int | None = None
    ) -> None:
        self._model, self._corpus, config = model, corpus, model.config
        self._most_batches = limit or config.eval_steps or None
        self._passages = []
        if "lambada" in config.eval_tasks:
            model.require_causal("be scored on LAMBADA")
            with waiting(f"Reading {config.lambada_path}"):
                self._passages = read_lambada(str(config.lambada_path), model.tokenizer, limit)

    @classmethod
    def of_run(cls, model: LanguageModel, limit: int | None = None) -> "Validation":
        config = model.config
        corpus = open_run_corpus(config, eval_only=True) if has_datasets(config) else None
        validation = cls(model, corpus, limit)
        if not validation.has_data:
            raise InputError(
                f"{config.source}: has no validation data. Give --data FILE or --lambada FILE."
            )
        return validation

    @property
    def has_data(self) -> bool:
        return bool((self._corpus and self._corpus.eval_sets) or self._passages)

    def check_best_metric(self) -> None:
        """Refuses, before any training, a `best_metric` that this will never measure."""
        sets = self._corpus.eval_sets if self._corpus else []
        example = Totals(tokens=1, bytes=self._model.has_tokenizer).metrics() if sets else {}
        if len(sets) > 1:
            example |= {f"{name}/{metric}": 0.0 for name in sets for metric in example}
        if self._passages:
            example |= dict.fromkeys(LAMBADA_METRICS, 0.0)
        chosen_metric(self._model.config, example)

    def is_partial(self) -> bool:
        """Whether a limit on the batches leaves some of the validation data out."""
        corpus, size = self._corpus, self._model.config.eval_batch_size
        if corpus is None or self._most_batches is None:
            return False
        batches = (corpus.eval_batches(name, size) for name in corpus.eval_sets)
        return any(next(itertools.islice(b, self._most_batches, None), None) for b in batches)

    def __call__(self) -> dict[str, float]:
        metrics = {}
        if self._corpus:
            metrics = score_validation_sets(self._model, self._corpus, self._most_batches)
        if self._passages:
            metrics |= score_lambada(self._model.scorer, self._passages)
        return metrics


@waiting("Evaluating")
def evaluate(
    stored: StoredModel, data: Sequence[str], text_key: str, lambada: str | None, limit: int | None
) -> dict[str, float]:
    """Scores `data` and `lambada` or, with neither, the run's validation sets and tasks."""
    metrics: dict[str, float] = {"step": stored.snapshot.step}
    with contextlib.closing(LanguageModel.of(stored)) as model:
        if data:
            metrics |= model.score(itertools.islice(read_documents(data, text_key), limit))
        if lambada:
            metrics |= model.lambada(lambada, limit)
        if not data and not lambada:
            validation = Validation.of_run(model, limit)
            if not limit and validation.is_partial():
                logger.info(
                    '"eval_steps" limits this to %d batches; --set eval_steps=null scores all.',
                    model.config.eval_steps,
                )
            metrics |= validation()
    return metrics
