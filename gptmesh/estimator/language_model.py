"""A model in memory: scoring text and generating it."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gptmesh.config import Config
from gptmesh.data import Tokenizer
from gptmesh.errors import InputError
from gptmesh.estimator.estimator import Estimator
from gptmesh.estimator.mesh_choice import check_machine
from gptmesh.estimator.model_fn import model_fn
from gptmesh.estimator.run_files.checkpoint import Snapshot
from gptmesh.estimator.sources import StoredModel
from gptmesh.estimator.spec import ModeKeys
from gptmesh.eval.documents import score_documents
from gptmesh.eval.lambada import read_lambada, score_lambada
from gptmesh.eval.scoring import Scorer
from gptmesh.mesh.processes import peers
from gptmesh.sampling.loop import worth_a_second_copy
from gptmesh.sampling.options import OPTION_TYPES, SamplingOptions
from gptmesh.sampling.text import Continuation

OnText = Callable[[int, str], object]


@dataclasses.dataclass(frozen=True)
class Generation:
    """`text` and `tokens` are the new ones alone. A stop string is cut from `text`."""

    prompt: str
    text: str
    tokens: list[int]


class LanguageModel:
    """Made by `gptmesh.load`."""

    def __init__(
        self,
        config: Config,
        tokenizer: Tokenizer | None,
        start: Snapshot | None,
        frozen: bool = False,
    ) -> None:
        self.config = config
        self._tokenizer, self.has_tokenizer = tokenizer, tokenizer is not None
        self._listener = _Listener()
        params = {"config": config, "tokenizer": tokenizer, "start": start, "frozen": frozen}
        self.estimator = Estimator(model_fn, params | {"listener": self._listener})
        self.scorer = Scorer(self._score_batch, config.n_ctx, config.eval_batch_size)

    @classmethod
    def of(cls, stored: StoredModel) -> "LanguageModel":
        check_machine(stored.config)
        ready = stored.for_inference()
        return cls(ready.config, ready.tokenizer, ready.snapshot, frozen=True)

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise InputError(
                f"{self.config.model_path}: has no tokenizer, so it cannot read or write text. "
                'Set "tokenizer_path" in its dataset config.'
            )
        return self._tokenizer

    def logits(self, tokens: Sequence[Sequence[int]] | np.ndarray) -> np.ndarray:
        """Ids [batch, sequence] give float32 [batch, sequence, n_vocab]."""
        ids = self._checked(tokens)
        if ids.shape[1] > self.config.n_ctx:
            raise InputError(f"{ids.shape[1]} tokens exceed the context of {self.config.n_ctx}.")
        return self.estimator.run(ModeKeys.PREDICT, {"tokens": ids})["logits"]

    def score(self, documents: str | Iterable[str]) -> dict[str, float]:
        """Loss, perplexity, bits per byte and accuracy over all the documents together."""
        texts = [documents] if isinstance(documents, str) else documents
        return score_documents(self.scorer, self.tokenizer, texts)

    def lambada(self, path: str, limit: int | None = None) -> dict[str, float]:
        return score_lambada(self.scorer, read_lambada(str(path), self.tokenizer, limit))

    def generate(
        self,
        prompts: str | Sequence[str],
        *,
        stop: str | Sequence[str] = (),
        on_text: OnText | None = None,
        **options: Any,
    ) -> list[Generation]:
        """Continues each prompt. `options` are the fields of `SamplingOptions`.

        `on_text(number of the prompt, piece)` is called with text as it is made.
        """
        prompts, stop = ([x] if isinstance(x, str) else x for x in (prompts, stop))
        return list(self.iterate_generations(prompts, SamplingOptions(**options), stop, on_text))

    def iterate_generations(
        self,
        prompts: Sequence[str],
        options: SamplingOptions,
        stop: Sequence[str] = (),
        on_text: OnText | None = None,
    ) -> Iterator[Generation]:
        """Like `generate`, but gives each batch's results as soon as they exist."""
        if "" in stop:
            raise InputError("a stop string is empty. Give it at least one character.")
        encoded = self.tokenizer.encode_batch(prompts)
        for first in range(0, len(prompts), self.config.predict_batch_size):
            batch = encoded[first : first + self.config.predict_batch_size]
            texts = [Continuation(self.tokenizer, stop) for _ in batch]
            self._listener.follow(texts, first, on_text)
            try:
                tokens = self.generate_tokens(batch, options, first)
            finally:
                self._listener.finish()
            for number, (text, new) in enumerate(zip(texts, tokens, strict=True), first):
                yield Generation(prompts[number], text.text, new)

    def generate_tokens(
        self, prompts: Sequence[Sequence[int]], options: SamplingOptions, first_number: int = 0
    ) -> list[list[int]]:
        """One batch, from ids to new ids. A prompt's number decides its random draws."""
        self.require_causal("generate text")
        tokens = np.zeros((len(prompts), max(1, *map(len, prompts))), np.int64)
        for row, prompt in zip(tokens, prompts, strict=True):
            row[: len(prompt)] = prompt
        features = {
            "tokens": self._checked(tokens),
            "lengths": np.array([len(prompt) for prompt in prompts], np.int32),
            "row_numbers": first_number + np.arange(len(prompts), dtype=np.int32),
        } | {name: np.array(getattr(options, name), dtype) for name, dtype in OPTION_TYPES.items()}
        if not peers.anyone(not worth_a_second_copy(self.config, len(prompts), options.max_tokens)):
            features["many_rows"] = np.array(True)
        result = self.estimator.run(ModeKeys.PREDICT, features)
        return [
            row[:n].tolist() for row, n in zip(result["tokens"], result["lengths"], strict=True)
        ]

    def require_causal(self, purpose: str) -> None:
        if self.config.mlm_training:
            raise InputError(
                f'{self.config.source}: a model with "mlm_training" sees the tokens ahead, so it '
                f"cannot {purpose}. Use a model trained without it."
            )

    def close(self) -> None:
        """Frees the weights."""
        self.estimator.close()

    def _score_batch(self, tokens: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
        self.require_causal("score text other than its validation sets")
        self._checked(np.maximum(labels, 0))
        return self.estimator.run(ModeKeys.EVAL, {"tokens": self._checked(tokens)}, labels)

    def _checked(self, tokens: Any) -> np.ndarray:
        ids = np.asarray(tokens)
        if ids.ndim != 2 or not ids.size or ids.dtype.kind not in "iu":
            raise InputError("tokens must be whole numbers, as rows of one length above zero.")
        if (outside := ids[(ids < 0) | (ids >= self.config.n_vocab)]).size:
            raise InputError(f"id {outside[0]} is outside the vocabulary of {self.config.n_vocab}.")
        return ids.astype(np.int32)


class _Listener:
    """Is called from inside the sampling loop with each step's tokens."""

    def __init__(self) -> None:
        self.follow([], 0, None)

    def follow(self, texts: list[Continuation], first_number: int, on_text: OnText | None) -> None:
        self._texts, self._first_number, self._on_text = texts, first_number, on_text
        self._failure: BaseException | None = None

    def __call__(self, tokens: np.ndarray) -> np.ndarray:
        stop = np.zeros(len(tokens), bool)
        try:
            for row, text in enumerate(self._texts):
                if tokens[row] >= 0:
                    self._tell(row, text.push(int(tokens[row])))
                stop[row] = text.stopped
        except BaseException as failure:  # TensorFlow would wrap it beyond recognition.
            self._failure, stop[:] = failure, True
        return stop

    def finish(self) -> None:
        try:
            if self._failure:
                raise self._failure
            for row, text in enumerate(self._texts):
                self._tell(row, text.finish())
        finally:
            self.follow([], 0, None)

    def _tell(self, row: int, piece: str) -> None:
        if piece and self._on_text:
            self._on_text(self._first_number + row, piece)
