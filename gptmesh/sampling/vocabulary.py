"""Which of a model's ids may be sampled."""

from gptmesh.config import Config
from gptmesh.data import Tokenizer


def count_sampled_ids(config: Config, tokenizer: Tokenizer | None) -> int:
    """A model may have more ids than its tokenizer, and those stand for no text."""
    assert config.n_vocab is not None
    return min(tokenizer.n_vocab, config.n_vocab) if tokenizer else config.n_vocab
