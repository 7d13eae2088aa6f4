"""gptmesh as a model of lm-evaluation-harness. Needs the `harness` extra.

`python -m gptmesh.harness` is the harness's own command line, with `--model gptmesh` added.
"""

import collections
import json
from collections.abc import Sequence
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model

from gptmesh import api
from gptmesh.errors import InputError
from gptmesh.eval.scoring import Request, rolling_requests

_DEFAULT_NEW_TOKENS = 256


@register_model("gptmesh")
class HarnessModel(TemplateLM):
    """`pretrained` is a run or a Hugging Face model. `keys` override its config: the mesh, say."""

    def __init__(
        self,
        pretrained: str,
        step: int | str = "latest",
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        device: str | None = None,
        **keys: Any,
    ) -> None:
        super().__init__()
        del max_batch_size, device  # The harness passes these to every model.
        if str(batch_size).isdigit():
            keys = dict.fromkeys(("eval_batch_size", "predict_batch_size"), batch_size) | keys
        # The harness splits its --model_args at commas, so lists in them are joined by "+".
        for key in keys.keys() & {"mesh_shape", "layout"}:
            keys[key] = keys[key] and keys[key].replace("+", ",")
        self._model = api.load(pretrained, step, **keys)

    @property
    def eot_token_id(self) -> int:
        return self._model.tokenizer.eos_id

    def tok_encode(self, string: str, *_: Any, **__: Any) -> list[int]:
        return self._model.tokenizer.encode(string)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        n_ctx = self._model.config.n_ctx
        if (longest := max((len(ending) for _, _, ending in requests), default=0)) > n_ctx:
            raise InputError(f"a continuation of {longest} tokens exceeds the context of {n_ctx}.")
        scores = self._model.scorer.score(
            Request(context + ending, len(ending)) for _, context, ending in requests
        )
        return [(-float(scored.nll.sum()), bool(scored.correct.all())) for scored in scores]

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        windows = [
            (number, window)
            for number, request in enumerate(requests)
            for window in rolling_requests(
                self.tok_encode(request.args[0]), self.eot_token_id, self._model.config.n_ctx
            )
        ]
        totals = [0.0] * len(requests)
        scores = self._model.scorer.score(window for _, window in windows)
        for (number, _window), scored in zip(windows, scores, strict=True):
            totals[number] -= float(scored.nll.sum())
        return totals

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        alike = collections.defaultdict(list)
        for number, request in enumerate(requests):
            alike[json.dumps(request.args[1], sort_keys=True)].append(number)
        texts = {}
        for settings, numbers in alike.items():
            options = _sampling_options(json.loads(settings))
            prompts = [self._cut(requests[n].args[0], options["max_tokens"]) for n in numbers]
            samples = self._model.generate(prompts, **options)
            texts.update({n: sample.text for n, sample in zip(numbers, samples, strict=True)})
        return [texts[number] for number in range(len(requests))]

    def _cut(self, prompt: str, new_tokens: int) -> str:
        """Leaves room for the answer in the context, as the harness's own back ends do."""
        tokens, room = self.tok_encode(prompt), self._model.config.n_ctx - new_tokens
        return self._model.tokenizer.decode(tokens[-room:]) if 0 < room < len(tokens) else prompt


def _sampling_options(settings: dict[str, Any]) -> dict[str, Any]:
    until = settings.get("until") or []
    sampled = settings.get("do_sample", bool(settings.get("temperature")))
    return {
        "stop": [stop for stop in ([until] if isinstance(until, str) else until) if stop],
        "max_tokens": settings.get(
            "max_gen_toks", settings.get("max_new_tokens", _DEFAULT_NEW_TOKENS)
        ),
        "temperature": settings.get("temperature", 1.0) if sampled else 0.0,
    } | {key: settings[key] for key in ("top_k", "top_p", "repetition_penalty") if key in settings}


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
