"""Text to ids and back, on top of the `tokenizers` library."""

import functools
import hashlib
import json
import re
from collections.abc import Iterable, Sequence

import numpy as np
import tokenizers
from numpy.typing import NDArray

from gptmesh import storage
from gptmesh.data.special_tokens import for_plain_text
from gptmesh.errors import InputError

END_OF_TEXT = "<|endoftext|>"
MAX_VOCAB_SIZE = 1 << 24
_USUAL_END_MARKERS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_BYTE_FALLBACK = re.compile(r"<0x[0-9A-F]{2}>")
_REPLACEMENT = "\ufffd"


class Tokenizer:
    """A `tokenizer.json` and its end-of-text id. Text never encodes to a special token."""

    def __init__(
        self, inner: tokenizers.Tokenizer, eos_id: int | None = None, text: str | None = None
    ) -> None:
        """Takes `inner` over. `text` is its JSON, if that is at hand.

        Without `eos_id`, the usual end-of-text spellings are looked for.
        """
        self._vocab: dict[str, int] = inner.get_vocab()
        self.n_vocab = max(self._vocab.values(), default=-1) + 1
        require_ids_in_range(self._vocab)
        self.eos_id = _choose_eos_id(self._vocab, eos_id)
        self.eos_token = str(inner.id_to_token(self.eos_id))
        changed = _mark_as_special(inner, self.eos_id) | _drop_encoding_options(inner)
        # Where ids are missing, `to_str` prints a warning to stdout, so it is avoided.
        self._json: str = inner.to_str() if changed or text is None else text
        self._inner = inner
        self._encoder = for_plain_text(inner, self._json)

    @classmethod
    def from_json(cls, text: str, eos_id: int | None = None) -> "Tokenizer":
        try:
            inner = tokenizers.Tokenizer.from_str(text)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # The library's panics are not `Exception`s.
            raise InputError(
                f"not a valid tokenizer.json ({error}). Restore it from a copy."
            ) from None
        return cls(inner, eos_id, text)

    def save(self, path: str) -> None:
        storage.write_bytes(path, self.to_json().encode())

    def to_json(self) -> str:
        return self._json

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers whose ids mean the same, however their files are laid out."""
        meaning = json.dumps([self.eos_id, sorted(self._vocab.items())])
        return hashlib.sha256(meaning.encode()).hexdigest()

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Encodes on all cores."""
        try:
            encodings = self._encoder.encode_batch_fast(list(texts), add_special_tokens=False)
        except Exception:
            self._refuse_unknown_character(texts)
            raise
        return [encoding.ids for encoding in encodings]

    def encode_to_arrays(self, texts: Sequence[str]) -> list[NDArray[np.int32]]:
        return [np.fromiter(ids, np.int32, len(ids)) for ids in self.encode_batch(texts)]

    def _refuse_unknown_character(self, texts: Sequence[str]) -> None:
        for character in dict.fromkeys("".join(texts)):
            try:
                self._encoder.encode(character, add_special_tokens=False)
            except Exception:
                raise InputError(
                    f"the tokenizer has no token for {character!r} (U+{ord(character):04X}). "
                    "Remove it from the text, or use a tokenizer that covers it."
                ) from None

    def decode(self, ids: Iterable[int]) -> str:
        """Ids past the vocabulary, which a larger model can produce, give no text."""
        known = [int(token) for token in ids if 0 <= token < self.n_vocab]
        return str(self._inner.decode(known, skip_special_tokens=False))

    def stream(self) -> "TextStream":
        return TextStream(self)

    @functools.cached_property
    def byte_lengths(self) -> NDArray[np.int32]:
        """The UTF-8 bytes of text that each id stands for; 0 for special tokens."""
        lengths = np.zeros(self.n_vocab, np.int32)
        ids = list(self._vocab.values())
        layout = json.loads(self._json)
        if '"ByteLevel"' in json.dumps([layout.get("pre_tokenizer"), layout.get("decoder")]):
            lengths[ids] = [len(token) for token in self._vocab]  # One character a byte.
        else:
            lengths[ids] = [self._length_inside_text(*entry) for entry in self._vocab.items()]
        for token_id, added in self._inner.get_added_tokens_decoder().items():
            lengths[token_id] = 0 if added.special else len(added.content.encode())
        lengths[self.eos_id] = 0
        return lengths

    def _length_inside_text(self, token: str, token_id: int) -> int:
        if _BYTE_FALLBACK.fullmatch(token):
            return 1
        # Decoders strip the first token's leading space, so measure a second token.
        once, twice = self.decode([token_id]), self.decode([token_id, token_id])
        return len(twice.encode()) - len(once.encode())


class TextStream:
    """Decodes one id at a time, holding back a character until all its bytes have come."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._given: list[int] = []  # The last ids given out: a token's spacing depends on them.
        self._held: list[int] = []

    def push(self, token: int) -> str:
        if 0 <= token < self._tokenizer.n_vocab:
            self._held.append(token)
        return "" if self._held_text().endswith(_REPLACEMENT) else self.flush()

    def flush(self) -> str:
        """What is held back. An unfinished character comes as U+FFFD, as from `decode`."""
        text = self._held_text()
        if self._held:
            self._given, self._held = self._held, []
        return text

    def _held_text(self) -> str:
        decode = self._tokenizer.decode
        return decode(self._given + self._held)[len(decode(self._given)) :]


def require_ids_in_range(vocab: dict[str, int]) -> None:
    """The library counts up to the largest id whenever it saves a vocabulary."""
    if (largest := max(vocab.values(), default=0)) >= MAX_VOCAB_SIZE:
        raise InputError(
            f"holds the id {largest:,}, past the limit of {MAX_VOCAB_SIZE:,} ids. "
            "Restore it from a copy."
        )


def _mark_as_special(inner: tokenizers.Tokenizer, eos_id: int) -> bool:
    """Whether that changed anything. An ordinary word that serves as end-of-text stays a word."""
    added, spelling = inner.get_added_tokens_decoder().get(eos_id), inner.id_to_token(eos_id)
    unmarked = not added.special if added else spelling in _USUAL_END_MARKERS
    if unmarked:
        inner.add_special_tokens([spelling])
    return unmarked


def _drop_encoding_options(inner: tokenizers.Tokenizer) -> bool:
    """Whether it had any of truncation, padding and dropout."""
    had_any = bool(inner.truncation or inner.padding)
    inner.no_truncation()
    inner.no_padding()
    if getattr(inner.model, "dropout", None):
        inner.model.dropout, had_any = None, True
    return had_any


def _choose_eos_id(vocab: dict[str, int], eos_id: int | None) -> int:
    if eos_id is None:
        for marker in _USUAL_END_MARKERS:
            if marker in vocab:
                return vocab[marker]
        raise InputError(
            f"the tokenizer has no end-of-text token such as {END_OF_TEXT}. "
            'Name one with "eos_id" (--eos-id when preparing data).'
        )
    if eos_id not in vocab.values():
        raise InputError(
            f'"eos_id" is {eos_id}, which is not among the tokenizer\'s {len(vocab):,} ids. '
            "Give the id of its end-of-text token."
        )
    return eos_id
