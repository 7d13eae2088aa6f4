"""Evaluating during training, and keeping the best weights."""

import logging
from collections.abc import Callable

from gptmesh.estimator.hooks.base import Every, PeriodicHook
from gptmesh.estimator.hooks.replicas import require_equal_replicas
from gptmesh.estimator.hooks.state import TrainState
from gptmesh.estimator.run_files.best import BestKeeper
from gptmesh.estimator.run_files.journal import Journal
from gptmesh.eval.metrics import headline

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

    def act(self, state: TrainState) -> None:
        require_equal_replicas(state)
        state.evaluation = self._evaluate()
        self._journal.metrics(state.step, "eval", state.evaluation)
        logger.info("step %d, validation: %s", state.step, headline(state.evaluation))
        self._best.offer(state.step, state.evaluation, state.weight_pieces)
