"""Sampled answers as the rows of a training step.

A row is a tree, in depth-first order: an example leaves out the beginning that it shares with the
one before it, and attends to that one's tokens there. So a prompt is computed once for its answers.
"""

import dataclasses
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Rollout(NamedTuple):
    prompt: Sequence[int]
    answer: Sequence[int]  # With any token that ended it.
    advantage: float = 0.0


@dataclasses.dataclass
class _Row:
    room: int
    examples: list[tuple[Rollout, int]]  # Each with the number of tokens that it shares.


def pack_answers(
    rollouts: Sequence[Rollout], n_rows: int, n_ctx: int, n_replicas: int, shares_prompts: bool
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Features and labels [n_rows, n_ctx]. Filled rows are dealt to the replicas in turn."""
    tokens, labels = np.zeros((n_rows, n_ctx), np.int32), np.full((n_rows, n_ctx), -1, np.int32)
    positions = np.tile(np.arange(n_ctx, dtype=np.int32), (n_rows, 1))
    last_readers, advantages = np.zeros_like(tokens), np.zeros(tokens.shape, np.float32)
    for turn, row in enumerate(_fill_rows(rollouts, n_ctx, shares_prompts)):
        at = turn % n_replicas * (n_rows // n_replicas) + turn // n_replicas
        path, end = list[int](), 0  # Where each token of the last example lies.
        for number, ((prompt, answer, advantage), n_shared) in enumerate(row.examples):
            inputs = [*prompt, *answer][n_shared:-1]
            start, end = end, end + len(inputs)
            path[n_shared:] = range(start, end)
            tokens[at, start:end], last_readers[at, path] = inputs, number
            positions[at, start:end] = range(n_shared, len(path))
            positions[at, start] = ~n_shared if n_shared else 0
            labels[at, end - len(answer) : end] = answer
            advantages[at, end - len(answer) : end] = advantage
        positions[at, end:], last_readers[at, end:] = range(n_ctx - end), len(row.examples)
    features = {"tokens": tokens, "positions": positions, "advantages": advantages}
    return features | ({"last_readers": last_readers} if shares_prompts else {}), labels


def _fill_rows(rollouts: Sequence[Rollout], n_ctx: int, shares_prompts: bool) -> list[_Row]:
    """Each goes into the first row that has room. Sorting brings alike prompts together."""
    rows: list[_Row] = []
    for rollout in sorted(rollouts, key=lambda x: (list(x.prompt), -len(x.answer))):
        size = len(rollout.prompt) + len(rollout.answer) - 1
        for row in (row for row in rows if row.room >= len(rollout.answer)):
            # A prompt's last token has the answer's first as its label, so it is never shared.
            both = [list(x.prompt[:-1]) for x in (rollout, row.examples[-1][0])]
            n_shared = len(os.path.commonprefix(both)) if shares_prompts else 0  # noqa: RUF071
            if size - n_shared <= row.room:
                row.examples.append((rollout, n_shared))
                row.room -= size - n_shared
                break
        else:
            rows.append(_Row(n_ctx - size, [(rollout, 0)]))
    return rows
