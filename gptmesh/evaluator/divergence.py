"""Validating on-policy distillation, which has no tokens to score until the student samples."""

from collections.abc import Sequence

import numpy as np

from gptmesh.data.answer_rows import Rollout, pack_answers
from gptmesh.eval.metrics import add_up
from gptmesh.language_model import LanguageModel
from gptmesh.sampling.answers import Question
from gptmesh.sampling.options import SamplingOptions
from gptmesh.steps.rows import Rows


def divergence_from_teacher(
    model: LanguageModel, questions: Sequence[Question]
) -> dict[str, float]:
    """`loss`: the mean log-ratio of the two models on answers sampled with a fixed seed."""
    config = model.config
    answers = model.answers(questions, SamplingOptions(config.answer_tokens))
    rollouts = [Rollout(answer.question.prompt.ids, answer.tokens) for answer in answers]
    features, labels = pack_answers(rollouts, len(rollouts), config.n_ctx, 1, shares_prompts=False)
    columns = features["tokens"], labels, features["positions"]
    filled, size = np.flatnonzero((labels >= 0).any(1)), config.shards("batch")
    batches = (filled[start : start + size] for start in range(0, len(filled), size))
    sums = add_up(model.objective_sums(Rows(*(x[rows] for x in columns))) for rows in batches)
    return {"loss": sums["loss"] / sums["tokens"], "answers": len(rollouts)}
