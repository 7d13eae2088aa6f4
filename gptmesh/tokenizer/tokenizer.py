"""Text to ids and back, on top of the `tokenizers` library."""

import copy
import dataclasses
import functools
import hashlib
import itertools
import json
import logging
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from gptmesh import ownership
from gptmesh.errors import InputError
from gptmesh.tokenizer.pieces import Encoder
from gptmesh.tokenizer.settings import SETTINGS_FILE, Settings, settings_path, write_settings
from gptmesh.tokenizer.special_tokens import for_plain_text

logger = logging.getLogger(__name__)

END_OF_TEXT = "<|endoftext|>"
MAX_VOCAB_SIZE = 1 << 24
_USUAL_END_MARKERS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_BYTE_FALLBACK = re.compile(r"<0x[0-9A-F]{2}>")
_REPLACEMENT = "\ufffd"


class Tokenizer:
    """A `tokenizer.json` and its settings. Text never encodes to a special token.

    `bos_id` goes before each text, if it is not None. `eos_id` closes a document, and any of
    `eos_ids` ends a sample. Scoring and sampling from nothing begin at `start_id`.
    """

    def __init__(
        self,
        inner: tokenizers.Tokenizer,
        eos_id: int | None = None,
        text: str | None = None,
        settings: Settings | None = None,
    ) -> None:
        """Takes `inner` over. `text` is its JSON, if that is at hand.

        Without `settings`, the BOS token is the one that `inner` puts before a text. If neither
        they nor `eos_id` name an end-of-text token, the usual spellings are looked for.
        """
        self._vocab: dict[str, int] = inner.get_vocab()
        self.n_vocab = max(self._vocab.values(), default=-1) + 1
        require_ids_in_range(self._vocab)
        self.settings = settings or Settings(bos_id=choose_bos_id(inner))
        self.bos_id, declared = self.settings.bos_id, self.settings.eos_ids
        if not set(self._vocab.values()).issuperset({self.bos_id, *declared} - {None}):
            raise InputError(
                f"its post-processor or {SETTINGS_FILE} names an id that the tokenizer lacks. "
                "Restore it from a copy."
            )
        self.eos_id = _choose_eos_id(self._vocab, eos_id, *declared)
        self.start_id = self.eos_id if self.bos_id is None else self.bos_id
        self.eos_token = str(inner.id_to_token(self.eos_id))
        changed = _mark_as_special(inner, self.eos_id) | _drop_encoding_options(inner)
        # Where ids are missing, `to_str` prints a warning to stdout, so it is avoided.
        self._json: str = inner.to_str() if changed or text is None else text
        self.n_put_before = len(ids_before_text(inner))  # By the file's post-processor.
        self._inner = inner
        self._encoder = for_plain_text(inner, self._json)

    @classmethod
    def from_json(
        cls, text: str, eos_id: int | None = None, settings: Settings | None = None
    ) -> "Tokenizer":
        return cls(parse_tokenizer(text), eos_id, text, settings)

    def with_settings(self, **changes: Any) -> "Tokenizer":
        changed = copy.copy(self)
        changed.settings = dataclasses.replace(self.settings, **changes)
        return changed

    def with_context(self, context: int) -> "Tokenizer":
        return self.with_settings(context=context)

    def with_tokens(self, tokens: Sequence[tokenizers.AddedToken]) -> "Tokenizer":
        """One in which these have the next ids."""
        if not tokens:
            return self
        inner = parse_tokenizer(self._json)
        inner.add_tokens(list(tokens))
        changed = type(self)(inner, self.eos_id, None, self.settings)
        if changed.n_vocab != self.n_vocab + len(tokens):
            raise InputError(
                f"the tokenizer's ids have gaps, so {tokens[0].content!r} cannot be added. Add it "
                "to its tokenizer.json."
            )
        return changed

    def for_text(self, with_special_tokens: bool | None) -> "Tokenizer":
        """With them, a special token's spelling in a text is that token."""
        if not with_special_tokens:
            return self
        changed = copy.copy(self)
        changed._encoder = Encoder(parse_tokenizer(self._json))  # noqa: SLF001
        return changed

    @property
    def eos_ids(self) -> tuple[int, ...]:
        """An end-of-text token that the user chose replaces all the declared ones."""
        return self.settings.eos_ids if self.eos_id in self.settings.eos_ids else (self.eos_id,)

    def end_ids(self, *others: int) -> tuple[int, ...]:
        """`eos_id`, and then the rest of `eos_ids` and `others`."""
        return tuple(dict.fromkeys((self.eos_id, *self.eos_ids, *others)))

    @property
    def chat_template(self) -> Any:
        """As tokenizer_config.json holds it: Jinja text, several with names, or None."""
        return self.settings.tokenizer_config.get("chat_template")

    @property
    def has_chat_template(self) -> bool:
        return bool(self.chat_template)

    def named_tokens(self) -> dict[str, Any]:
        """The spellings of `bos_token`, `eos_token` and the like, as an export names them."""
        config = self.settings.tokenizer_config
        named = {key: value for key, value in config.items() if key.endswith("_token")}
        if self.bos_id is not None or not config:
            named.setdefault("bos_token", self._inner.id_to_token(self.start_id))
        if named.get("eos_token") not in self._vocab or self.eos_id not in self.settings.eos_ids:
            named["eos_token"] = self.eos_token
        return {key: value for key, value in named.items() if isinstance(value, str)}

    def id_of(self, token: str) -> int | None:
        return self._vocab.get(token)

    def added_tokens(self) -> dict[int, tokenizers.AddedToken]:
        return dict(self._inner.get_added_tokens_decoder())

    def save(self, path: str) -> None:
        """Writes the settings beside it, unless there are none and it needs none."""
        settings = self.settings.without_model()
        if settings != Settings() or self.n_put_before:
            write_settings(path, dataclasses.replace(settings, eos_ids=self.end_ids()))
        else:
            ownership.make_room(settings_path(path), ownership.VERSIONED)
        ownership.replace(path, self.to_json().encode(), ownership.FILE)

    def to_json(self) -> str:
        return self._json

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers whose ids mean the same, however their files are laid out."""
        meaning = json.dumps([self.eos_id, sorted(self._vocab.items())])
        return hashlib.sha256(meaning.encode()).hexdigest()

    def agrees_with(self, other: "Tokenizer") -> bool:
        """Whether they are the same, but for added tokens that only one of them has.

        gptmesh 0.1.0 stored a Hugging Face tokenizer without those outside its tokenizer.json.
        """
        fewer, more = sorted((self, other), key=lambda tokenizer: tokenizer.n_vocab)
        common, vocab, added = fewer._vocab, more._vocab, more.added_tokens()  # noqa: SLF001
        is_within = self.eos_id == other.eos_id and common.items() <= vocab.items()
        return is_within and all(vocab[token] in added for token in vocab.keys() - common.keys())

    def with_bos(self, ids: Sequence[int]) -> list[int]:
        """A text's ids as the model reads them."""
        return [*ids] if self.bos_id is None else [self.bos_id, *ids]

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Encodes on all cores, and adds no BOS or other special token."""
        return [list(ids) for ids in self._encoder.ids(texts)]

    def encode_pairs(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[list[int], int]]:
        """For each (prompt, completion): the ids of the two as one text, and the prompt's count.

        A token that straddles the boundary belongs to the completion.
        """
        return list(self._encoder.pairs(pairs))

    def encode_to_arrays(self, texts: Sequence[str]) -> list[NDArray[np.int32]]:
        return [np.fromiter(ids, np.int32, len(ids)) for ids in self.encode_batch(texts)]

    def decode(self, ids: Iterable[int]) -> str:
        """Ids past the vocabulary, which a larger model can produce, give no text."""
        known = [int(token) for token in ids if 0 <= token < self.n_vocab]
        return str(self._inner.decode(known, skip_special_tokens=False))

    def stream(self, prompt: Sequence[int] = ()) -> "TextStream":
        """Gives the text that follows the ids of `prompt`."""
        return TextStream(self, prompt)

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

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._given = list(prompt)  # The ids before those held: a token's spacing depends on them.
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


def parse_tokenizer(text: str) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_str(text)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # The library's panics are not `Exception`s.
        raise InputError(f"not a valid tokenizer.json ({error}). Restore it from a copy.") from None


def ids_before_text(inner: tokenizers.Tokenizer) -> list[int]:
    """The tokens that `inner`'s post-processor puts before a text."""
    if inner.post_processor is None:
        return []
    probe = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    probe.post_processor = inner.post_processor
    encoding = probe.encode("a")
    added = itertools.takewhile(bool, encoding.special_tokens_mask)
    return list(encoding.ids[: len(list(added))])


def choose_bos_id(inner: tokenizers.Tokenizer) -> int | None:
    before = ids_before_text(inner)
    if len(before) > 1:
        logger.warning(
            "The tokenizer puts %d tokens before each text. gptmesh can add one BOS token but not "
            "several, so it adds none.",
            len(before),
        )
    return before[0] if len(before) == 1 else None


def usual_eos_id(vocab: dict[str, int]) -> int | None:
    return next((vocab[marker] for marker in _USUAL_END_MARKERS if marker in vocab), None)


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


def _choose_eos_id(vocab: dict[str, int], *choices: int | None) -> int:
    eos_id = next((x for x in choices if x is not None), usual_eos_id(vocab))
    if eos_id is None:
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
