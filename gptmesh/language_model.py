"""A model in memory: scoring text, generating it, and answering conversations."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from gptmesh.cluster.engine import on_xla
from gptmesh.cluster.job import Job
from gptmesh.config import Config
from gptmesh.errors import InputError, require_type, wrong_type
from gptmesh.estimator.decoding import SessionDevice
from gptmesh.estimator.estimator import Estimator
from gptmesh.estimator.model_fn import model_fn
from gptmesh.estimator.restore import model_binder
from gptmesh.estimator.xla_decoding import XlaDevice
from gptmesh.eval.documents import score_documents
from gptmesh.eval.lambada import read_lambada, score_lambada
from gptmesh.eval.scoring import Scorer
from gptmesh.mesh.precision import for_inference
from gptmesh.plan.mesh_choice import check_machine
from gptmesh.runs.checkpoint import Snapshot
from gptmesh.runs.sources import StoredModel
from gptmesh.sampling.answers import Answer, Asker, Question
from gptmesh.sampling.engine import Engine, Sample
from gptmesh.sampling.options import (
    SampledIds,
    SamplingOptions,
    answer_options,
    checked_options,
)
from gptmesh.sampling.prompts import Prompt, chat_prompt, text_prompts
from gptmesh.sampling.text import Continuation
from gptmesh.steps.binding import BoundModel
from gptmesh.steps.rows import Rows
from gptmesh.steps.score import logits, objective_sums, score
from gptmesh.tokenizer import Tokenizer
from gptmesh.tokenizer.chat import ChatTemplate, Messages

OnText = Callable[[int, str], object]
_ANY_IDS = np.zeros((0, 0), np.int32)


@dataclasses.dataclass(frozen=True)
class Generation:
    """`text` and `tokens` are the new ones alone. A stop string is cut from `text`."""

    prompt: str
    text: str
    tokens: list[int]
    finish_reason: Literal["stop", "length"]
    logprobs: list[float] | None = None  # Of each of `tokens`, before temperature and filters.


class LanguageModel:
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
        params = {"config": config, "tokenizer": tokenizer, "start": start, "frozen": frozen}
        self.estimator = Estimator(model_fn, params | {"job": job})
        self.runner = self.estimator.runner
        self.scorer = Scorer(self._score_batch, config.n_ctx, config.eval_batch_size)

    @classmethod
    def of(cls, stored: StoredModel, job: Job) -> "LanguageModel":
        check_machine(stored.config)
        ready = stored.for_inference()
        return cls(for_inference(ready.config), ready.tokenizer, ready.snapshot, job, frozen=True)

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

    @functools.cached_property
    def question(self) -> Asker:
        return Asker(self.config, self.tokenizer)

    def logits(self, tokens: Sequence[Sequence[int]] | np.ndarray) -> np.ndarray:
        """Ids [batch, sequence] give float32 [batch, sequence, n_vocab]."""
        ids = self._checked(tokens)
        if ids.shape[1] > self.config.n_ctx:
            raise InputError(f"{ids.shape[1]} tokens exceed the context of {self.config.n_ctx}.")
        return self._logits(ids)

    def score(self, documents: str | Iterable[str]) -> dict[str, float]:
        """Loss, perplexity, bits per byte and token accuracy over all the documents together."""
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
        logprobs: bool = False,
        **options: Any,
    ) -> list[Generation]:
        """Continues each prompt. `options` are the fields of `SamplingOptions`.

        `on_text(number of the prompt, piece)` is called with text as it is made.
        """
        settings = checked_options(options)
        prompts, stop = list(_strings("prompts", prompts)), list(_strings("stop", stop))
        encoded = enumerate(text_prompts(self.tokenizer_for_text, prompts))
        return list(self.iterate_samples(encoded, settings, stop, on_text, logprobs))

    def chat(
        self,
        messages: str | Messages,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        stop: str | Sequence[str] = (),
        on_text: OnText | None = None,
        logprobs: bool = False,
        **options: Any,
    ) -> Generation:
        """Answers a conversation, or a string as the user's one turn. The rest is as in `generate`.

        The decoding state is kept, so a call that continues the last one reads only what is new.
        """
        settings = answer_options(self.tokenizer, options)
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        prompt, _ = chat_prompt(
            self.chat_template, turns, tools, self.config.n_ctx, settings.max_tokens
        )
        stop = list(_strings("stop", stop))
        [answer] = self.iterate_samples([(0, prompt)], settings, stop, on_text, logprobs, True)
        return answer

    def iterate_samples(
        self,
        prompts: Iterable[tuple[int, Prompt]],
        options: SamplingOptions,
        stop: Sequence[str] = (),
        on_text: OnText | None = None,
        logprobs: bool = False,
        keep_state: bool = False,
    ) -> Iterator[Generation]:
        """Takes each prompt with its number, which decides its draws. Results come in order."""
        require_type("on_text", on_text, (Callable, type(None)), "a function")
        require_type("logprobs", logprobs, bool, "True or False")
        if "" in stop:
            raise InputError("a stop string is empty. Give it at least one character.")
        results = self._continue(prompts, options, stop, on_text, logprobs, keep_state)
        with contextlib.closing(results):
            for prompt, text, sample in results:
                tokens = [token for token in sample.tokens if token not in prompt.end_ids]
                reason = "stop" if text.stopped else sample.finish_reason or "length"
                scores = sample.logprobs[: len(tokens)] if logprobs else None
                yield Generation(prompt.text, text.text, tokens, reason, scores)

    def answers(
        self, questions: Sequence[Question], options: SamplingOptions, entropy: bool = False
    ) -> Iterator[Answer]:
        """In order. Each fits the context together with its whole prompt."""
        prompts = enumerate(question.prompt for question in questions)
        results = self._continue(prompts, options, logprobs=entropy, within_context=True)
        with contextlib.closing(results):
            for _, text, sample in results:
                tokens = sample.tokens + ([] if sample.end is None else [sample.end])
                stopped = text.stopped or sample.finish_reason == "stop"
                yield Answer(questions[sample.number], text.text, tokens, stopped, sample.entropy)

    def _continue(
        self,
        prompts: Iterable[tuple[int, Prompt]],
        options: SamplingOptions,
        stop: Sequence[str] = (),
        on_text: OnText | None = None,
        logprobs: bool = False,
        keep_state: bool = False,
        within_context: bool = False,
    ) -> Generator[tuple[Prompt, Continuation, Sample], None, None]:
        begun: collections.deque[tuple[Prompt, Continuation]] = collections.deque()

        def tell(number: int, piece: str) -> None:
            if piece and on_text:
                on_text(number, piece)

        def begin(number: int, prompt: Prompt) -> Sample:
            text = Continuation(
                self.tokenizer, [*stop, *prompt.stop], prompt.continued, prompt.end_ids
            )
            begun.append((prompt, text))

            def ends_with(token: int) -> bool:
                tell(number, text.push(token))
                return text.stopped

            room = self.config.n_ctx - len(prompt.ids) if within_context else None
            return Sample(prompt.ids, number, ends_with, room)

        samples = self.sample(itertools.starmap(begin, prompts), options, logprobs, keep_state)
        with contextlib.closing(samples):
            for sample in samples:
                prompt, text = begun.popleft()
                tell(sample.number, text.finish())
                yield prompt, text, sample

    def sample(
        self,
        samples: Iterable[Sample],
        options: SamplingOptions,
        logprobs: bool = False,
        keep_state: bool = False,
    ) -> Generator[Sample, None, None]:
        """From ids to ids: `Engine.run`, on prompts that are checked."""
        self.require_causal("generate text")

        def checked(sample: Sample) -> Sample:
            self._checked([[0, *sample.prompt]])
            return sample

        return self._engine.run(map(checked, samples), options, logprobs, keep_state)

    @functools.cached_property
    def _engine(self) -> Engine:
        ids = SampledIds.of(self.config, self._tokenizer)
        if not on_xla():
            return Engine(self.config, ids, SessionDevice(self.runner, ids))
        with self.runner.building("decoding"):
            binder = model_binder(self.runner.params)
        build = functools.partial(self.runner.build, "decoding")
        return Engine(self.config, ids, XlaDevice(binder, build, ids))

    @functools.cached_property
    def _logits(self) -> Callable[[np.ndarray], np.ndarray]:
        return self.runner.build("prediction", logits, _ANY_IDS)

    @functools.cached_property
    def _score(self) -> Callable[[Rows], dict[str, np.ndarray]]:
        def score_unmasked(model: BoundModel, rows: Rows) -> Any:
            # Each row is one document or conversation, whose turns may end in end-of-text.
            config = model.config.replace(mask_documents=False)
            return score(dataclasses.replace(model, config=config), rows)

        return self.runner.build("scoring", score_unmasked, Rows(_ANY_IDS, _ANY_IDS))

    @functools.cached_property
    def objective_sums(self) -> Callable[[Rows], dict[str, np.ndarray]]:
        """For an objective that has its own validation, on packed rows."""
        example = Rows(_ANY_IDS, _ANY_IDS, _ANY_IDS)
        return self.runner.build("scoring", objective_sums, example, reference=True)

    def require_causal(self, purpose: str) -> None:
        if self.config.mlm_training:
            raise InputError(
                f'{self.config.source}: a model with "mlm_training" sees the tokens ahead, so it '
                f"cannot {purpose}. Use a model trained without it."
            )

    def close(self) -> None:
        """Frees the weights, unless a call is still generating."""
        engine = vars(self).pop("_engine", None)  # It may hold a conversation's state.
        if engine and self.estimator.runner.may_tidy:
            engine.free()
        self.estimator.close()

    def _score_batch(self, tokens: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
        self.require_causal("score text other than its validation sets")
        self._checked(np.maximum(labels, 0))
        if not on_xla():
            return self._score(Rows(self._checked(tokens), labels))
        # Each shape is compiled anew, so both sizes are rounded up to a power of two.
        n_rows, width = labels.shape
        room = 2 ** (n_rows - 1).bit_length(), min(2 ** (width - 1).bit_length(), self.config.n_ctx)
        padding = (0, room[0] - n_rows), (0, room[1] - width)
        rows = np.pad(self._checked(tokens), padding), np.pad(labels, padding, constant_values=-1)
        return {name: x[:n_rows, :width] for name, x in self._score(Rows(*rows)).items()}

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
