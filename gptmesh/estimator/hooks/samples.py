"""Sampling from fixed prompts during training."""

import logging

from gptmesh.estimator.hooks.base import Every, PeriodicHook
from gptmesh.estimator.hooks.state import TrainState
from gptmesh.estimator.language_model import LanguageModel
from gptmesh.estimator.run_files.journal import Journal

logger = logging.getLogger(__name__)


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
