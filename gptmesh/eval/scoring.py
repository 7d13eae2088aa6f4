"""Scoring the ends of token sequences, in batches of similar length."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gptmesh.eval.metrics import Totals
from gptmesh.tokenizer import Tokenizer

# Sorting happens within this many batches, so that any amount of text streams through.
_BATCHES_SORTED_TOGETHER = 512
# Past this many tokens a larger batch is no faster, and only needs more memory.
BATCH_TOKENS = 4096


class Request(NamedTuple):
    """Score the last `n_scored` of `tokens`, given those before them."""

    tokens: Sequence[int]
    n_scored: int


@dataclasses.dataclass(frozen=True)
class Scored:
    """Metrics for each scored token of one request."""

    nll: np.ndarray
    correct: np.ndarray
    mean_logit: np.ndarray

    def totals(self) -> Totals:
        return Totals(len(self.nll), self.nll.sum(), self.correct.sum(), self.mean_logit.sum())


def rolling_requests(tokens: Iterable[int], start_id: int, n_ctx: int) -> Iterator[Request]:
    """Each token once, after the start token, in lm-evaluation-harness's windows."""
    window, rest = [start_id], iter(tokens)
    while new := list(itertools.islice(rest, n_ctx)):
        window = [*window, *new][-n_ctx - 1 :]
        yield Request(window, len(new))


def completion_requests(tokenizer: Tokenizer, pairs: Sequence[tuple[str, str]]) -> list[Request]:
    """For each (prompt, completion), scores every token that holds some of the completion."""
    requests = []
    for (_, completion), (ids, n_prompt) in zip(pairs, tokenizer.encode_pairs(pairs), strict=True):
        if completion:  # A normalizer may fold all of it into the prompt's last token.
            n_prompt = max(0, min(n_prompt, len(ids) - 1))
        # The first token can be scored only if another stands before it.
        tokens = tokenizer.with_bos(ids) if n_prompt else [tokenizer.start_id, *ids]
        requests.append(Request(tokens, len(ids) - n_prompt))
    return requests


@dataclasses.dataclass(frozen=True)
class Scorer:
    score_batch: Callable[[np.ndarray, np.ndarray], Mapping[str, np.ndarray]]
    n_ctx: int
    batch_size: int

    def score(
        self, requests: Iterable[Request], on_progress: Callable[[int], object] = lambda _: None
    ) -> Iterator[Scored]:
        """Results come in the requests' order. Tokens that overflow the context are left out."""
        waiting = (Request(tokens[-self.n_ctx - 1 :], n) for tokens, n in requests)
        while group := list(itertools.islice(waiting, self.batch_size * _BATCHES_SORTED_TOGETHER)):
            order = sorted(enumerate(group), key=lambda item: -len(item[1].tokens))
            results: dict[int, Scored] = {}
            while len(results) < len(group):
                first = len(results)
                width = self._width(max(1, len(order[first][1].tokens) - 1))
                rows = max(1, min(self.batch_size, BATCH_TOKENS // width))
                numbers, batch = zip(*order[first : first + rows], strict=True)
                results.update(zip(numbers, self._score_batch(batch, width), strict=True))
                on_progress(len(batch))
            yield from (results[number] for number in range(len(group)))

    def _width(self, length: int) -> int:
        """One of eight widths per doubling, since XLA compiles again for each."""
        unit = max(8, 2 ** length.bit_length() // 16)
        return min(length + -length % unit, self.n_ctx)

    def _score_batch(self, batch: Sequence[Request], width: int) -> list[Scored]:
        inputs = np.zeros((len(batch), width), np.int32)
        labels = np.full_like(inputs, -1)
        for row, (tokens, n_scored) in enumerate(batch):
            length = len(tokens) - 1
            first = max(0, length - n_scored)
            inputs[row, :length], labels[row, first:length] = tokens[:-1], tokens[first + 1 :]
        scores = self.score_batch(inputs, labels)
        return [
            Scored(**{name: x[row, scored].astype(np.float64) for name, x in scores.items()})
            for row, scored in enumerate(labels >= 0)
        ]
