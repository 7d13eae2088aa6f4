"""gptmesh as a model of lm-evaluation-harness. Needs the `harness` extra.

`python -m gptmesh.harness` is the harness's own command line, with `--model gptmesh` added.
"""

import collections
import copy
import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model

from gptmesh import api
from gptmesh.errors import InputError, require_type
from gptmesh.eval.scoring import Request, completion_requests, rolling_requests
from gptmesh.language_model import Generation
from gptmesh.sampling.options import SamplingOptions
from gptmesh.sampling.prompts import Prompt, text_prompts, turn_prompt
from gptmesh.tokenizer.chat import ChatTemplate, Messages

logger = logging.getLogger(__name__)

_DEFAULT_NEW_TOKENS = 256
# In the harness's order of priority.
_LENGTH_KEYS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")
_PASSED_KEYS = ("top_k", "top_p", "repetition_penalty", "seed")
_KNOWN_KEYS = ("until", "do_sample", "temperature", "max_length", *_LENGTH_KEYS, *_PASSED_KEYS)
# Arguments of the harness's Hugging Face back end that can change no result here.
_HARMLESS = ("trust_remote_code", "use_fast_tokenizer", "logits_cache")
# Others of them, each with the value that asks for nothing, and what to do instead.
_UNSERVED = {
    "revision": ("main", "Download that revision, and give its folder as pretrained."),
    "parallelize": (False, "Give mesh_shape and layout instead."),
    "peft": (None, "Give the adapter's folder as pretrained."),
    "truncation": (False, "Leave it out: a long prompt loses its beginning."),
}


@register_model("gptmesh")
class HarnessModel(LM):
    """`pretrained` is a run or a Hugging Face model. `keys` override its config: the mesh, say.

    The other arguments mean what they do for the harness's Hugging Face back end.
    """

    def __init__(
        self,
        pretrained: str,
        step: int | str = "latest",
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        device: str | None = None,
        *,
        dtype: Any = "auto",
        max_length: int | None = None,
        max_gen_toks: int = _DEFAULT_NEW_TOKENS,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | int | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        **keys: Any,
    ) -> None:
        super().__init__()
        if device not in (None, "cuda:0"):  # The harness's command line passes that by default.
            logger.warning(
                "The device %s has no effect. CUDA_VISIBLE_DEVICES chooses GPUs.", device
            )
        require_type("max_gen_toks", max_gen_toks, int, "a whole number")
        require_type("add_bos_token", add_bos_token, int | None, "True or False")
        require_type("prefix_token_id", prefix_token_id, int | None, "a token's id")
        require_type("chat_template_args", chat_template_args, Mapping | None, "a dict")
        if batch_size is None or str(batch_size).startswith("auto"):
            batch_size = max_batch_size  # Without either, the config's sizes hold.
        implied = {
            **dict.fromkeys(("eval_batch_size", "predict_batch_size"), batch_size),
            "n_ctx": max_length,
            "precision": None if dtype in (None, "auto") else str(dtype).removeprefix("torch."),
        }
        implied = {key: value for key, value in implied.items() if value is not None}
        self._model = api.load(pretrained, step, **implied | _config_keys(keys))
        self.max_length, self.max_gen_toks = self._model.config.n_ctx, max_gen_toks
        self._tokenizer = tokenizer = copy.copy(self._model.tokenizer)
        # The harness starts from the token that is named BOS, even if no text gets it.
        named_bos = tokenizer.id_of(tokenizer.named_tokens().get("bos_token", ""))
        tokenizer.start_id = tokenizer.start_id if named_bos is None else named_bos
        if add_bos_token is not None:
            tokenizer.bos_id = tokenizer.start_id if add_bos_token else None
        if prefix_token_id is not None:
            tokenizer.start_id = prefix_token_id
        is_id = isinstance(think_end_token, int)
        self._think_end = (
            tokenizer.decode([int(think_end_token or 0)]) if is_id else think_end_token
        )
        thinking = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._template_variables = self._model.config.chat_template_kwargs.to_json()
        self._template_variables |= {**(chat_template_args or {}), **thinking}
        self._template: ChatTemplate | None = None  # Until the harness asks for it.

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.eos_id

    @property
    def tokenizer_name(self) -> str:
        """Names the harness's cache of rendered requests, so it covers all that shapes them."""
        named = self._model.tokenizer.named_tokens()
        meaning = [self.chat_template(True), named, self._template_variables]
        text = self._tokenizer.fingerprint + json.dumps(meaning, sort_keys=True)
        return "gptmesh-" + hashlib.sha256(text.encode()).hexdigest()[:16]

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str) and chat_template not in ("", "default"):
            raise InputError(
                f'gptmesh cannot choose the chat template "{chat_template}" by name. '
                "Give the model argument chat_template=FILE."
            )
        return self._chosen_template().source() if chat_template else None

    def apply_chat_template(
        self, chat_history: Messages, add_generation_prompt: bool = True
    ) -> str:
        """Without the generation prompt, the last message is left open to be continued."""
        return self._chosen_template().render_for_encoding(chat_history, not add_generation_prompt)

    def tok_encode(self, string: str, *_: Any, **__: Any) -> list[int]:
        return self._tokenizer.encode(string)

    def loglikelihood(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        encoded = [self._completion_request(*request.args) for request in requests]
        if (longest := max((request.n_scored for request in encoded), default=0)) > self.max_length:
            raise InputError(
                f"a continuation of {longest} tokens exceeds the context of {self.max_length}."
            )
        results = []
        for request, scored in zip(requests, self._model.scorer.score(encoded), strict=True):
            results.append((-float(scored.nll.sum()), bool(scored.correct.all())))
            self.cache_hook.add_partial("loglikelihood", request.args, results[-1])
        return results

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        start = self._tokenizer.start_id
        documents = [
            list(rolling_requests(self.tok_encode(request.args[0]), start, self.max_length))
            for request in requests
        ]
        scores = self._model.scorer.score(window for windows in documents for window in windows)
        totals = []
        for request, windows in zip(requests, documents, strict=True):
            totals.append(sum((-float(next(scores).nll.sum()) for _window in windows), 0.0))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, totals[-1])
        return totals

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        alike: dict[tuple[str, int], dict[int, Prompt]] = collections.defaultdict(dict)
        for number, request in enumerate(requests):
            settings = _checked(request.args[1])
            prompt, max_tokens = self._within_limits(self._prompt(request.args[0]), settings)
            alike[json.dumps(settings, sort_keys=True), max_tokens][number] = prompt
        texts = {}
        for (as_json, max_tokens), prompts in alike.items():
            options, until = _sampling_options(json.loads(as_json), max_tokens)
            # A stop string inside the reasoning does not end the answer.
            stop = [] if self._think_end else until
            samples = self._model.iterate_samples(enumerate(prompts.values()), options, stop)
            for number, sample in zip(prompts, samples, strict=True):
                texts[number] = self._answer(sample, until)
                if not options.temperature:
                    args = requests[number].args
                    self.cache_hook.add_partial("generate_until", args, texts[number])
        return [texts[number] for number in range(len(requests))]

    def _chosen_template(self) -> ChatTemplate:
        self._template = self._template or ChatTemplate.of(
            self._model.tokenizer, self._template_variables
        )
        return self._template

    def _template_of(self, context: str) -> ChatTemplate | None:
        """The harness does not say which of its contexts went through the template."""
        return self._template if self._template and self._template.wrote(context) else None

    def _completion_request(self, context: str, continuation: str) -> Request:
        # As in the harness's own back ends, a context's trailing spaces are scored too.
        pair = context.rstrip(), context[len(context.rstrip()) :] + continuation
        if template := self._template_of(context):
            ids, n_prompt = template.encode_pair(*pair)
            return Request(ids, len(ids) - n_prompt)
        return completion_requests(self._tokenizer, [pair])[0]

    def _prompt(self, context: str) -> Prompt:
        if template := self._template_of(context):
            ids = template.encode_rendered(context)
            return turn_prompt(template, context, ids)._replace(continued=ids)
        [prompt] = text_prompts(self._tokenizer, [context])
        return prompt._replace(ids=prompt.ids or [self._tokenizer.start_id])

    def _within_limits(self, prompt: Prompt, settings: dict[str, Any]) -> tuple[Prompt, int]:
        """The prompt's end, which leaves the answer room in the context, and the answer's limit."""
        own = next((settings[key] for key in _LENGTH_KEYS if key in settings), None)
        max_tokens = self.max_gen_toks if own is None else own
        if max_tokens < self.max_length:
            prompt = prompt._replace(ids=prompt.ids[max_tokens - self.max_length :])
        if "max_length" in settings:  # It counts the prompt too.
            room = settings["max_length"] - min(len(prompt.ids), self.max_length)
            if room <= 0:
                raise InputError(
                    f'the task\'s "max_length" is {settings["max_length"]}, and a prompt has '
                    f'{len(prompt.ids)} tokens. Raise it, or use "max_gen_toks".'
                )
            max_tokens = room if own is None else min(own, room)
        return prompt, max_tokens

    def _answer(self, sample: Generation, until: list[str]) -> str:
        """Without the reasoning and special tokens, as from the harness's own back ends."""
        text, added = sample.text, self._tokenizer.added_tokens()
        if self._think_end:
            text = text.rpartition(str(self._think_end))[2].lstrip()
            text = text[: min((text.index(x) for x in until if x in text), default=None)]
        for token in added.keys() & sample.tokens:
            text = text.replace(added[token].content, "") if added[token].special else text
        return text


def _config_keys(arguments: Mapping[str, Any]) -> dict[str, Any]:
    keys = {key: value for key, value in arguments.items() if key not in _HARMLESS}
    for key, (nothing, advice) in _UNSERVED.items():
        if (value := keys.pop(key, None)) not in (None, nothing):
            raise InputError(f"gptmesh does not take the model argument {key}={value}. {advice}")
    # The harness splits its --model_args at commas, so lists in them are joined by "+".
    for key in keys.keys() & {"mesh_shape", "layout"}:
        keys[key] = keys[key] and keys[key].replace("+", ",")
    return keys


def _checked(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A task's `generation_kwargs`, without those that are null."""
    given = {key: value for key, value in settings.items() if value is not None}
    for key, value in given.items():
        if key not in _KNOWN_KEYS and (key, value) != ("num_beams", 1):
            raise InputError(
                f'the task\'s generation settings hold "{key}", which gptmesh does not have. '
                f"Use only {', '.join(_KNOWN_KEYS)}."
            )
        if key in (*_LENGTH_KEYS, "max_length"):
            if not str(value).removesuffix(".0").isdecimal():
                raise InputError(f'the task\'s "{key}" is {value!r}. Give a whole number.')
            given[key] = int(float(value))
    return given


def _sampling_options(
    settings: dict[str, Any], max_tokens: int
) -> tuple[SamplingOptions, list[str]]:
    """Our options and stop strings."""
    until = settings.get("until", [])
    sampled = settings.get("do_sample", bool(settings.get("temperature")))
    # The harness's --seed reaches a model only through the global generators.
    seed = {"seed": np.random.randint(2**31 - 1)} if sampled else {}
    options = SamplingOptions(
        max_tokens=max_tokens,
        temperature=settings.get("temperature", 1.0) if sampled else 0.0,
        **seed | {key: settings[key] for key in _PASSED_KEYS if key in settings},
    )
    return options, [stop for stop in ([until] if isinstance(until, str) else until) if stop]


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
