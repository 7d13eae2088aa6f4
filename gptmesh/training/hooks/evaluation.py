"""Evaluating and sampling during training, keeping the best weights and stopping early."""

import itertools
import logging
import math
from collections.abc import Mapping
from typing import Any

from gptmesh.config import Config
from gptmesh.data import Corpus
from gptmesh.estimator.hooks.base import Every, PeriodicHook, paused
from gptmesh.estimator.hooks.replicas import require_equal_replicas
from gptmesh.estimator.hooks.state import TrainState
from gptmesh.eval.metrics import headline
from gptmesh.evaluator.validation import Validation
from gptmesh.language_model import LanguageModel
from gptmesh.runs.best import BestKeeper, basis, chosen_metric, improves
from gptmesh.runs.checkpoints import Checkpoints
from gptmesh.runs.journal import Journal
from gptmesh.training.run_setup import Run, out_of_patience

logger = logging.getLogger(__name__)

_EVALUATIONS_OF_A_SHORT_RUN = 4
_LEAST_STEPS_BETWEEN = 2
_ANSWERS_SHOWN, _CHARACTERS_SHOWN = 3, 80


def extra_evaluation_steps(config: Config, corpus: Corpus | None, n_answers: int = 0) -> set[int]:
    """Steps between the checkpoints, for a run that has too few of those to show a trend.

    Their cost is bounded: a fine-tune's by `eval_steps`, and any other run's in that training reads
    as many rows between two evaluations as one of them does. A run with LAMBADA gets none.
    """
    total = config.train_steps
    span = min(config.steps_per_checkpoint, total)
    parts = round(_EVALUATIONS_OF_A_SHORT_RUN * span / total)
    if parts < 2 or config.eval_every or config.eval_every_secs or "lambada" in config.eval_tasks:
        return set()
    parts = min(parts, span // _LEAST_STEPS_BETWEEN)
    is_bounded = config.init_from and config.eval_steps
    rows, rows_trained = 0 if is_bounded else n_answers, span * config.train_batch_size
    if corpus and not is_bounded:
        for name in corpus.eval_sets:
            batches = corpus.eval_batches(name, config.eval_batch_size)
            for batch in itertools.islice(batches, config.eval_steps):
                if 2 * (rows := rows + len(batch.tokens)) > rows_trained:
                    return set()
    parts = min(parts, rows_trained // max(rows, 1))
    offsets = [math.ceil(span * part / parts) for part in range(1, parts)]
    return {start + x for start in range(0, total, span) for x in offsets if start + x < total}


def _period(config: Config, steps: int | None, seconds: float | None) -> Every:
    """A hook's own or, if it has none, that of the checkpoints."""
    if steps or seconds:
        return Every(steps, seconds)
    return Every(config.steps_per_checkpoint, config.checkpoint_every_secs)


class EvaluationHook(PeriodicHook):
    def __init__(self, run: Run, validation: Validation, journal: Journal) -> None:
        config = run.config
        super().__init__(_period(config, config.eval_every, config.eval_every_secs))
        self._extra_steps = extra_evaluation_steps(config, validation.corpus, validation.n_answers)
        self._validation, self._journal = validation, journal
        self._best = BestKeeper(config, run.tokenizer, run.job)

    def before_training(self, state: TrainState) -> None:
        """A fine-tune's start is the best until a step beats it. It uses up no patience."""
        config = state.config
        if not state.step and (config.init_from or Checkpoints(config.model_path).is_finished(0)):
            with paused(state):
                self._best.offer(0, self._evaluate_and_log(0), state.weight_pieces)
            self._every.restart_clock()

    def after_step(self, state: TrainState) -> None:
        super().after_step(state)
        if state.evaluation and state.config.early_stopping_patience:
            _count_patience(state, state.evaluation)
        # An extra evaluation uses up no patience, and the period's clock runs on.
        if state.step in self._extra_steps and self._acted_at != state.step:
            self._acted_at = state.step
            with paused(state):
                self.act(state)

    def act(self, state: TrainState) -> None:
        require_equal_replicas(state)
        state.evaluation = self._evaluate_and_log(state.step)
        self._best.offer(state.step, state.evaluation, state.weight_pieces)

    def _evaluate_and_log(self, step: int) -> dict[str, float]:
        metrics, samples = self._validation(), self._validation.samples()
        self._journal.answers(step, samples)
        self._journal.metrics(step, "eval", metrics)
        logger.info("step %d, validation: %s", step, headline(metrics))
        for sample in samples[:_ANSWERS_SHOWN]:
            logger.info("  %s", _described(sample))
        return metrics


def _described(sample: Mapping[str, Any]) -> str:
    """On one line, with control characters escaped."""

    def short(text: str) -> str:
        half = _CHARACTERS_SHOWN // 2  # An answer's result is often at its end.
        return repr(text if len(text) <= _CHARACTERS_SHOWN else f"{text[:half]}...{text[-half:]}")

    notes = ["cut off"] if sample["finish_reason"] == "length" else []
    if sample["expected"] is not None:
        notes.append(f"expected {short(sample['expected'])}")
    if sample.get("reward") is not None:
        notes.append(f"reward {sample['reward']:.4g}")
    answer = f"{short(sample['prompt'])} -> {short(sample['text'])}"
    return f"{answer} ({', '.join(notes)})" if notes else answer


def _count_patience(state: TrainState, metrics: Mapping[str, float]) -> None:
    config, value = state.config, chosen_metric(state.config, metrics)
    record = state.memory.setdefault("early_stopping", {})
    if record.get("basis") != basis(config, metrics):
        record.update(basis=basis(config, metrics), best=None, misses=0)
    if improves(config, value, record["best"], by=config.early_stopping_min_delta):
        record.update(best=value, misses=0)
    else:
        record["misses"] += 1
    if reason := out_of_patience(config, state.memory):
        state.request_stop(reason)


class SampleHook(PeriodicHook):
    def __init__(self, config: Config, model: LanguageModel, journal: Journal) -> None:
        super().__init__(_period(config, config.sample_every, config.sample_every_secs))
        self._model, self._journal = model, journal
        model.tokenizer.encode_batch(config.sample_prompts)  # Refuses a bad one at once.

    def act(self, state: TrainState) -> None:
        config = state.config
        samples = self._model.generate(
            config.sample_prompts, max_tokens=config.sample_tokens, seed=config.seed % 2**63
        )
        for number, sample in enumerate(samples):
            self._journal.sample(state.step, number, sample.prompt, sample.text)
            logger.info("step %d, sample: %r", state.step, sample.prompt + sample.text)
