"""`--check_dataset`: the first rows that training would read, as text."""

import logging

from gptmesh.config import Config
from gptmesh.data import Corpus, open_corpus
from gptmesh.errors import InputError
from gptmesh.tokenizer import Tokenizer
from gptmesh.tokenizer.tokenizer import END_OF_TEXT

logger = logging.getLogger(__name__)

_ROWS = 4


def first_rows(config: Config) -> str:
    corpus = open_corpus(config, caches=None)
    tokenizer = _tokenizer(corpus)
    corpus.log_notes(tokenizer)
    shown = (
        f"{corpus.n_train_tokens:,} training tokens, a vocabulary of {corpus.n_vocab:,}, "
        f"end-of-text id {corpus.eos_id}\n"
    )
    batch = corpus.train_batch(0, range(min(_ROWS, config.train_batch_size)))
    for number, (tokens, labels) in enumerate(zip(batch.tokens, batch.labels, strict=True), 1):
        ids = tokens.tolist()
        text = _decode(tokenizer, ids) if tokenizer else " ".join(map(str, ids))
        scored = (labels >= 0).sum()
        shown += f"\n--- row {number}: {len(ids):,} tokens, {scored:,} scored ---\n{text}\n"
    return shown


def _tokenizer(corpus: Corpus) -> Tokenizer | None:
    try:
        tokenizer = corpus.tokenizer
    except InputError as error:
        logger.warning("%s Showing ids.", error)
        return None
    if tokenizer and "pad" in tokenizer.eos_token.lower():
        logger.warning(
            '"eos_id" is %d, which is the tokenizer\'s %s. Give the id of %s.',
            *(tokenizer.eos_id, tokenizer.eos_token, END_OF_TEXT),
        )
    return tokenizer


def _decode(tokenizer: Tokenizer, ids: list[int]) -> str:
    """An id that the tokenizer lacks, such as the mask, is shown as its number."""
    stream = tokenizer.stream()
    pieces = [
        stream.push(id_) if id_ < tokenizer.n_vocab else f"{stream.flush()}<{id_}>" for id_ in ids
    ]
    return "".join(pieces) + stream.flush()
