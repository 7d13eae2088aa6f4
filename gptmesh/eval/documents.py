"""Scoring text and conversations: each document alone, and each of its tokens once."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator

import numpy as np
from tqdm import tqdm

from gptmesh.data.records import Tokens, unmark
from gptmesh.errors import InputError
from gptmesh.eval.metrics import Totals
from gptmesh.eval.scoring import Request, Scored, Scorer, rolling_requests
from gptmesh.tokenizer import Tokenizer
from gptmesh.tokenizer.pieces import encode_in_pieces


def score_documents(
    scorer: Scorer, tokenizer: Tokenizer, documents: Iterable[str]
) -> dict[str, float]:
    n_bytes = 0

    def requests() -> Iterator[Request]:
        nonlocal n_bytes
        for text in documents:
            n_bytes += len(text.encode())
            pieces = enumerate(encode_in_pieces(text, tokenizer.encode))
            tokens = (token for i, token in pieces if i or token != tokenizer.bos_id)
            yield from rolling_requests(tokens, tokenizer.start_id, scorer.n_ctx)

    totals = Totals()
    with tqdm(desc="scoring", unit=" windows", disable=None, leave=False) as progress:
        for scored in scorer.score(requests(), progress.update):
            totals += scored.totals()
    if not totals.tokens:
        raise InputError("There is no text to score. Give at least one document that has some.")
    return dataclasses.replace(totals, bytes=n_bytes, text_nll=totals.nll).metrics()


def score_examples(
    scorer: Scorer, tokenizer: Tokenizer, examples: Iterable[Tokens]
) -> dict[str, float]:
    """Scores the tokens that are not marked. A long example is scored whole, in windows."""

    def windows() -> Iterator[tuple[Request, Tokens]]:
        for marked in examples:
            ids, end = unmark(marked).tolist(), 1
            for tokens, n_new in rolling_requests(ids[1:], ids[0], scorer.n_ctx):
                end += n_new
                if len(scored := np.flatnonzero(marked[end - n_new : end] >= 0)):
                    n_targets = n_new - int(scored[0])
                    yield Request(tokens, n_targets), marked[end - n_targets : end]

    totals, (asked, answered) = Totals(), itertools.tee(windows())
    with tqdm(desc="scoring", unit=" windows", disable=None, leave=False) as progress:
        results = scorer.score((request for request, _ in asked), progress.update)
        for scored, (_, targets) in zip(results, answered, strict=True):
            kept = Scored(*(x[targets >= 0] for x in dataclasses.astuple(scored)))
            n_bytes = tokenizer.byte_lengths[targets[targets >= 0]]
            of_text = Totals(bytes=n_bytes.sum(), text_nll=kept.nll[n_bytes > 0].sum())
            totals += kept.totals() + of_text
    if not totals.tokens:
        raise InputError('There is nothing to score. Give a turn whose "role" is "assistant".')
    return totals.metrics()
