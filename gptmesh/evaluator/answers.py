"""Judging a model by its greedy answers."""

import json
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from gptmesh.config.metric_names import reward_metric
from gptmesh.data.readers.prompts import GivenPrompt
from gptmesh.errors import setting
from gptmesh.eval.built_in_rewards import expected_of
from gptmesh.eval.rewards import Rewards, mean_score
from gptmesh.language_model import LanguageModel
from gptmesh.sampling.answers import Answer
from gptmesh.sampling.lines import with_fields
from gptmesh.sampling.options import SamplingOptions

logger = logging.getLogger(__name__)

_MANY_CUT_OFF = 0.1


class Judge:
    """Refuses a bad row at once. Each call answers the rows with the model's present weights."""

    def __init__(self, model: LanguageModel, prompts: Sequence[GivenPrompt]) -> None:
        model.require_causal("answer prompts")
        self._model, self._has_warned = model, False
        self._rewards = Rewards(model.config, model.job, model.tokenizer)
        self._rewards.require_answers(prompts)
        self.questions = [model.question(prompt) for prompt in prompts]
        model.job.require_same_input(np.array(x.prompt.ids, np.int32) for x in self.questions)
        lacking = [x.origin for x in prompts if expected_of(x) is None]
        self.has_expected = len(lacking) < len(prompts)
        if lacking and self.has_expected:
            logger.warning(
                "%s of %s rows have no answer, such as %s, so exact_match leaves them out.",
                *(f"{len(lacking):,}", f"{len(prompts):,}", lacking[0]),
            )
        self._answers: list[Answer] = []
        self._scores: dict[str, np.ndarray] = {}  # Each answer's, by metric.

    @property
    def metric_names(self) -> list[str]:
        rewards = [*map(reward_metric, self._rewards.weights)]
        first = ["reward"] * bool(rewards) + ["exact_match"] * self.has_expected
        return list(dict.fromkeys([*first, *rewards, "stopped", "answers"]))

    def __call__(self) -> dict[str, float]:
        options = SamplingOptions(self._model.config.answer_tokens, temperature=0)
        hidden = None if self._model.job.is_chief else True
        made = self._model.answers(self.questions, options)
        with tqdm(made, "answering", len(self.questions), leave=False, disable=hidden) as shown:
            self._answers = answers = list(shown)
        scores = self._rewards.score(answers)
        self._scores = {reward_metric(name): values for name, values in scores.items()}
        if scores:
            self._scores["reward"] = self._rewards.total(scores)
        if "exact_match" not in scores:
            self._scores["exact_match"] = self._rewards.exact_matches(answers)
        metrics = {name: mean_score(values) for name, values in self._scores.items()}
        metrics |= {"stopped": sum(x.stopped for x in answers) / len(answers)}
        metrics |= {"answers": len(answers)}
        self._note_cut_off(options.max_tokens)
        return {name: metrics[name] for name in self.metric_names}

    def lines(self) -> Iterator[dict[str, Any]]:
        """The last call's answers, each with its scores and its row's fields."""
        ends = {*self._model.tokenizer.eos_ids, self._model.config.eos_id}
        for number, answer in enumerate(self._answers):
            question, tokens = answer.question, answer.tokens
            has_end = answer.stopped and tokens[-1] in {*ends, *question.prompt.end_ids}
            line = {
                "prompt": question.prompt.text,
                "text": answer.text,
                "tokens": [*map(int, tokens[:-1] if has_end else tokens)],
                "finish_reason": "stop" if answer.stopped else "length",
                **self._scores_of(number),
            }
            yield with_fields(line, {"expected": None, **question.given.fields})

    def samples(self, count: int) -> list[dict[str, Any]]:
        """The last call's first answers, for a person to read."""
        return [
            {
                "row": number,
                "prompt": answer.question.given.last_text,
                "text": answer.text,
                "expected": _expected(answer.question.given),
                "finish_reason": "stop" if answer.stopped else "length",
                **self._scores_of(number),
            }
            for number, answer in enumerate(self._answers[:count])
        ]

    def _scores_of(self, number: int) -> dict[str, Any]:
        own = {
            k: None if np.isnan(x[number]) else float(x[number]) for k, x in self._scores.items()
        }
        scores: dict[str, Any] = {"exact_match": None}
        if own["exact_match"] is not None:
            scores["exact_match"] = bool(own["exact_match"])
        if rewards := {name: own[reward_metric(name)] for name in self._rewards.weights}:
            scores |= {"reward": own["reward"], "rewards": rewards}
        return scores

    def _note_cut_off(self, limit: int) -> None:
        lengths = [len(answer.tokens) for answer in self._answers if not answer.stopped]
        if self._has_warned or len(lengths) <= _MANY_CUT_OFF * len(self._answers):
            return
        self._has_warned = True
        where = f"after {limit:,} tokens. {setting('eval_max_tokens', 'N')} allows more"
        if 2 * lengths.count(limit) < len(lengths):
            where = f'where the context of {self._model.config.n_ctx:,} ("n_ctx") was full'
        logger.warning(
            "%s of %s answers did not end by themselves, and were cut off %s.",
            *(f"{len(lengths):,}", f"{len(self._answers):,}", where),
        )


def _expected(prompt: GivenPrompt) -> str | None:
    if isinstance(expected := expected_of(prompt), list):
        return json.dumps([call._asdict() for call in expected], ensure_ascii=False)
    return expected
