"""The batches of a run that trains on its own answers: sampled, scored and packed at each step."""

import collections
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gptmesh.data.answer_rows import Rollout, pack_answers
from gptmesh.data.prompt_sets import PromptOrder
from gptmesh.data.shuffle import mix
from gptmesh.estimator.hooks.base import Hook
from gptmesh.estimator.hooks.state import TrainState
from gptmesh.eval.rewards import Rewards, mean_score
from gptmesh.language_model import LanguageModel
from gptmesh.objectives import can_share_prompts
from gptmesh.objectives.grpo import advantages_of
from gptmesh.sampling.answers import Answer
from gptmesh.sampling.options import SamplingOptions
from gptmesh.waiting import waiting

logger = logging.getLogger(__name__)

_STEPS_JUDGED = 5  # One step has too few prompts to warn by.
_WARNINGS = {
    "zero_std_share": "the answers to %s of the prompts all had equal rewards, which teaches "
    "nothing. If the reward is low, give partial credit or easier prompts, or raise "
    '"grpo_generations". If it is at its top, these prompts are learned.',
    "truncated_share": "%s of the answers were cut off before their end. Unless that is meant, "
    'raise "grpo_max_tokens", and "n_ctx" if the prompts leave too little room.',
}


class OnPolicy(Hook):
    """Makes the batches. As a hook, it adds their metrics to those of their step."""

    def __init__(self, model: LanguageModel, prompts: PromptOrder, first_step: int) -> None:
        """Refuses, before any training, a prompt or a reward that would end the run."""
        self._model, self._prompts, config = model, prompts, model.config
        self._first_step, self._unwarned = first_step, dict(_WARNINGS)
        self._recent: collections.deque[dict[str, float]] = collections.deque(maxlen=_STEPS_JUDGED)
        self._rewards = None
        if config.objective == "grpo":
            self._rewards = Rewards(config, model.job, model.tokenizer)
            self._rewards.require_answers(prompts.prompts)
        with waiting("Checking the prompts"):  # The context or the template may have changed.
            for prompt in prompts.of_steps(range(first_step, config.train_steps)):
                model.question(prompt)

    def batches(self, rows: range) -> Iterator[tuple[dict[str, Any], Any]]:
        """None is made ahead, since it must come from the weights that it updates."""
        config, own = self._model.config, slice(rows.start, rows.stop)
        sizes = config.train_batch_size, config.n_ctx, config.shards("batch")
        shares_prompts = can_share_prompts(config)
        for step in itertools.count(self._first_step):
            features, labels = pack_answers(self._rollouts(step), *sizes, shares_prompts)
            yield {name: x[own] for name, x in features.items()}, labels[own]

    def after_step(self, state: TrainState) -> None:
        state.figures |= self._recent[-1]
        if len(self._recent) < _STEPS_JUDGED and not state.is_final_step:
            return
        for name in sorted(self._unwarned.keys() & self._recent[-1].keys()):
            if (share := np.mean([x[name] for x in self._recent])) > 0.5:
                steps = f"In steps {state.step - len(self._recent) + 1} to {state.step}, "
                logger.warning("%s", steps + self._unwarned.pop(name) % f"{share:.0%}")

    def _rollouts(self, step: int) -> list[Rollout]:
        model, config = self._model, self._model.config
        questions = map(model.question, self._prompts.of_step(step))
        repeated = [x for x in questions for _ in range(config.answers_per_prompt)]
        seed = mix(config.seed, step) % 2**63
        options = SamplingOptions(config.grpo_max_tokens, config.grpo_temperature, seed=seed)
        answers = list(model.answers(repeated, options, entropy=True))
        n_tokens = sum(len(answer.tokens) for answer in answers)
        advantages, metrics = self._judge(answers)
        metrics["truncated_share"] = sum(not x.stopped for x in answers) / len(answers)
        metrics["answer_tokens"] = n_tokens / len(answers)
        metrics["entropy"] = sum(answer.entropy for answer in answers) / n_tokens
        self._recent.append(metrics)
        rollouts = [
            Rollout(x.question.prompt.ids, x.tokens, advantage)
            for x, advantage in zip(answers, advantages.tolist(), strict=True)
        ]
        return _with_a_gradient(rollouts) if self._rewards and not config.grpo_beta else rollouts

    def _judge(self, answers: Sequence[Answer]) -> tuple[np.ndarray, dict[str, float]]:
        """Each answer's advantage, and the rewards' metrics."""
        if not self._rewards:
            return np.zeros(len(answers)), {}
        scores = self._rewards.score(answers)
        totals = self._rewards.total(scores)
        advantages = advantages_of(totals.reshape(-1, self._model.config.grpo_generations))
        scored = totals[~np.isnan(totals)]
        return advantages.ravel(), {
            "reward": mean_score(totals),
            "reward_std": float(scored.std(ddof=1)) if len(scored) > 1 else math.nan,
            "zero_std_share": 1 - float(advantages.any(axis=1).mean()),
            **{f"rewards/{name}": mean_score(values) for name, values in scores.items()},
        }


def _with_a_gradient(rollouts: Sequence[Rollout]) -> list[Rollout]:
    """Leaves out those with no advantage. The rest are scaled, so the mean is still over all."""
    kept = [rollout for rollout in rollouts if rollout.advantage]
    share = sum(len(x.answer) for x in kept) / sum(len(x.answer) for x in rollouts)
    return [x._replace(advantage=x.advantage * share) for x in kept]
