"""Evaluating and sampling during training, and keeping the best weights."""

import logging
from collections.abc import Callable

from gptmesh.estimator.hooks.base import Every, PeriodicHook, paused
from gptmesh.estimator.hooks.replicas import require_equal_replicas
from gptmesh.estimator.hooks.state import TrainState
from gptmesh.eval.metrics import headline
from gptmesh.language_model import LanguageModel
from gptmesh.runs.best import BestKeeper
from gptmesh.runs.checkpoints import Checkpoints
from gptmesh.runs.journal import Journal

logger = logging.getLogger(__name__)


class EvaluationHook(PeriodicHook):
    def __init__(
        self,
        every: Every,
        evaluate: Callable[[], dict[str, float]],
        journal: Journal,
        best: BestKeeper,
    ) -> None:
        super().__init__(every)
        self._evaluate, self._journal, self._best = evaluate, journal, best

    def before_training(self, state: TrainState) -> None:
        """A fine-tune's start is the best until a step beats it. It uses up no patience."""
        config = state.config
        if not state.step and (config.init_from or Checkpoints(config.model_path).is_finished(0)):
            with paused(state):
                self._best.offer(0, self._evaluate_and_log(0), state.weight_pieces)
            self._every.restart_clock()

    def act(self, state: TrainState) -> None:
        require_equal_replicas(state)
        state.evaluation = self._evaluate_and_log(state.step)
        self._best.offer(state.step, state.evaluation, state.weight_pieces)

    def _evaluate_and_log(self, step: int) -> dict[str, float]:
        metrics = self._evaluate()
        self._journal.metrics(step, "eval", metrics)
        logger.info("step %d, validation: %s", step, headline(metrics))
        return metrics


class SampleHook(PeriodicHook):
    def __init__(self, every: Every, model: LanguageModel, journal: Journal) -> None:
        super().__init__(every)
        self._model, self._journal = model, journal
        model.tokenizer.encode_batch(model.config.sample_prompts)  # Refuses a bad one at once.

    def act(self, state: TrainState) -> None:
        config = state.config
        samples = self._model.generate(
            config.sample_prompts, max_tokens=config.sample_tokens, seed=config.seed % 2**63
        )
        for number, sample in enumerate(samples):
            self._journal.sample(state.step, number, sample.prompt, sample.text)
            logger.info("step %d, sample: %r", state.step, sample.prompt + sample.text)
