"""A model in memory: scoring text, generating it, and answering conversations."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gptmesh.cluster.job import Job
from gptmesh.config import Config
from gptmesh.errors import InputError, require_type, wrong_type
from gptmesh.estimator.estimator import Estimator
from gptmesh.estimator.model_fn import model_fn
from gptmesh.estimator.spec import ModeKeys
from gptmesh.eval.documents import score_documents
from gptmesh.eval.lambada import read_lambada, score_lambada
from gptmesh.eval.scoring import Scorer
from gptmesh.model.decoder import decoder_of
from gptmesh.plan.mesh_choice import check_machine
from gptmesh.runs.checkpoint import Snapshot
from gptmesh.runs.sources import StoredModel
from gptmesh.sampling.loop import reusable_length, worth_a_second_copy
from gptmesh.sampling.options import OPTION_TYPES, SamplingOptions, answer_options, checked_options
from gptmesh.sampling.passes import can_keep_cache
from gptmesh.sampling.prompts import Prompt, chat_prompt, text_prompts
from gptmesh.sampling.text import Continuation
from gptmesh.tokenizer import Tokenizer
from gptmesh.tokenizer.chat import ChatTemplate, Messages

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
        job: Job,
        frozen: bool = False,
    ) -> None:
        self.config, self.job = config, job
        self._tokenizer, self.has_tokenizer = tokenizer, tokenizer is not None
        self._listener = _Listener()
        self._cached: list[int] = []  # The tokens in the kept KV cache.
        params = {"config": config, "tokenizer": tokenizer, "start": start, "frozen": frozen}
        self.estimator = Estimator(model_fn, params | {"job": job, "listener": self._listener})
        self.scorer = Scorer(self._score_batch, config.n_ctx, config.eval_batch_size)

    @classmethod
    def of(cls, stored: StoredModel, job: Job) -> "LanguageModel":
        check_machine(stored.config)
        ready = stored.for_inference()
        return cls(ready.config, ready.tokenizer, ready.snapshot, job, frozen=True)

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise InputError(
                f"{self.config.model_path}: has no tokenizer, so it cannot read or write text. "
                'Set "tokenizer_path" in its dataset config.'
            )
        return self._tokenizer

    @functools.cached_property
    def tokenizer_for_text(self) -> Tokenizer:
        return self.tokenizer.for_text(self.config.special_tokens_in_text)

    @functools.cached_property
    def chat_template(self) -> ChatTemplate:
        return ChatTemplate.of(self.tokenizer, self.config.chat_template_kwargs.to_json())

    def logits(self, tokens: Sequence[Sequence[int]] | np.ndarray) -> np.ndarray:
        """Ids [batch, sequence] give float32 [batch, sequence, n_vocab]."""
        ids = self._checked(tokens)
        if ids.shape[1] > self.config.n_ctx:
            raise InputError(f"{ids.shape[1]} tokens exceed the context of {self.config.n_ctx}.")
        return self.estimator.run(ModeKeys.PREDICT, {"tokens": ids})["logits"]

    def score(self, documents: str | Iterable[str]) -> dict[str, float]:
        """Loss, perplexity, bits per byte and accuracy over all the documents together."""
        return score_documents(
            self.scorer, self.tokenizer_for_text, _strings("documents", documents)
        )

    def lambada(self, path: str, limit: int | None = None) -> dict[str, float]:
        return score_lambada(
            self.scorer, read_lambada(os.path.expanduser(path), self.tokenizer, limit)
        )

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
        settings = checked_options(options)
        prompts, stop = list(_strings("prompts", prompts)), list(_strings("stop", stop))
        return list(
            self.iterate_samples(
                text_prompts(self.tokenizer_for_text, prompts), settings, stop, on_text
            )
        )

    def chat(
        self,
        messages: str | Messages,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        stop: str | Sequence[str] = (),
        on_text: OnText | None = None,
        **options: Any,
    ) -> Generation:
        """Answers a conversation, or a string as the user's one turn. The rest is as in `generate`.

        The KV cache is kept, so a call that continues the last one reads only what is new.
        """
        settings = answer_options(self.tokenizer, options)
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        prompt, _ = chat_prompt(
            self.chat_template, turns, tools, self.config.n_ctx, settings.max_tokens
        )
        stop = list(_strings("stop", stop))
        return next(self.iterate_samples([prompt], settings, stop, on_text, keep_cache=True))

    def iterate_samples(
        self,
        prompts: Sequence[Prompt],
        options: SamplingOptions,
        stop: Sequence[str] = (),
        on_text: OnText | None = None,
        keep_cache: bool = False,
    ) -> Iterator[Generation]:
        """Gives each batch's results as soon as they exist. `keep_cache` is for one prompt."""
        require_type("on_text", on_text, (Callable, type(None)), "a function")
        if "" in stop:
            raise InputError("a stop string is empty. Give it at least one character.")
        for first in range(0, len(prompts), self.config.predict_batch_size):
            batch = prompts[first : first + self.config.predict_batch_size]
            texts = [
                Continuation(self.tokenizer, [*stop, *x.stop], x.continued, x.end_ids)
                for x in batch
            ]
            self._listener.follow(texts, first, on_text)
            try:
                tokens = self.generate_tokens([x.ids for x in batch], options, first, keep_cache)
            finally:
                self._listener.finish()
            for prompt, text, new in zip(batch, texts, tokens, strict=True):
                yield Generation(
                    prompt.text, text.text, [t for t in new if t not in prompt.end_ids]
                )

    def generate_tokens(
        self,
        prompts: Sequence[Sequence[int]],
        options: SamplingOptions,
        first_number: int = 0,
        keep_cache: bool = False,
    ) -> list[list[int]]:
        """One batch, from ids (with their BOS) to new ids. A prompt's number decides its draws."""
        self.require_causal("generate text")
        tokens = np.zeros((len(prompts), max(1, *map(len, prompts))), np.int64)
        for row, prompt in zip(tokens, prompts, strict=True):
            row[: len(prompt)] = prompt
        features = {
            "tokens": self._checked(tokens),
            "lengths": np.array([len(prompt) for prompt in prompts], np.int32),
            "row_numbers": first_number + np.arange(len(prompts), dtype=np.int32),
        } | {name: np.array(getattr(options, name), dtype) for name, dtype in OPTION_TYPES.items()}
        worth_it = worth_a_second_copy(self.config, len(prompts), options.max_tokens)
        if not self.job.anyone(not worth_it):
            features["many_rows"] = np.array(True)
        if self.config.mask_documents and any(self.config.eos_id in x[1:] for x in prompts):
            features["unbroken"] = np.array(True)  # A chat's turns may end in end-of-text.
        keep_cache &= options.max_tokens > 0 and can_keep_cache(decoder_of(self.config))
        if keep_cache:
            [prompt] = prompts
            # Of a longer prompt only the end is read, which moves every token's position.
            cached = self._cached if len(prompt) <= self.config.n_ctx else []
            features["n_reused"] = np.array(reusable_length(cached, prompt), np.int32)
            self._cached = []  # In case the run fails.
        result = self.estimator.run(ModeKeys.PREDICT, features)
        new = [row[:n].tolist() for row, n in zip(result["tokens"], result["lengths"], strict=True)]
        if keep_cache and len(prompts[0]) + len(new[0]) <= self.config.n_ctx:
            self._cached = [*prompts[0], *new[0]][:-1]  # The last may not have been read.
        return new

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
        features = {"tokens": self._checked(tokens)}
        if self.config.mask_documents:  # Each row is one document or conversation.
            features["unbroken"] = np.array(True)
        return self.estimator.run(ModeKeys.EVAL, features, labels)

    def _checked(self, tokens: Any) -> np.ndarray:
        ids = np.asarray(tokens)
        if ids.ndim != 2 or not ids.size or ids.dtype.kind not in "iu":
            raise InputError("tokens must be whole numbers, as rows of one length above zero.")
        if (outside := ids[(ids < 0) | (ids >= self.config.n_vocab)]).size:
            raise InputError(f"id {outside[0]} is outside the vocabulary of {self.config.n_vocab}.")
        return ids.astype(np.int32)


def _strings(name: str, value: str | Iterable[str]) -> Iterator[str]:
    # A dict would be read as its keys, and bytes as numbers.
    if isinstance(value, Mapping | bytes) or not isinstance(value, Iterable):
        raise wrong_type(name, value, "a string or a list of strings")
    for number, text in enumerate([value] if isinstance(value, str) else value):
        require_type(f"{name}[{number}]", text, str, "a string")
        yield text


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
