"""Scoring text: each document alone, and each of its tokens once."""

import dataclasses
from collections.abc import Iterable, Iterator

from tqdm import tqdm

from gptmesh.data import Tokenizer
from gptmesh.data.pieces import encode_in_pieces
from gptmesh.errors import InputError
from gptmesh.eval.metrics import Totals
from gptmesh.eval.scoring import Request, Scorer, rolling_requests


def score_documents(
    scorer: Scorer, tokenizer: Tokenizer, documents: Iterable[str]
) -> dict[str, float]:
    n_bytes = 0

    def requests() -> Iterator[Request]:
        nonlocal n_bytes
        for text in documents:
            n_bytes += len(text.encode())
            tokens = encode_in_pieces(text, tokenizer)
            yield from rolling_requests(tokens, tokenizer.eos_id, scorer.n_ctx)

    totals = Totals()
    with tqdm(desc="scoring", unit=" windows", disable=None, leave=False) as progress:
        for scored in scorer.score(requests(), progress.update):
            totals = Totals.sum([totals, scored.totals()])
    if not totals.tokens:
        raise InputError("There is no text to score. Give at least one document that has some.")
    return dataclasses.replace(totals, bytes=n_bytes, text_nll=totals.nll).metrics()
