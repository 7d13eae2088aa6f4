"""A SavedModel that scores and samples with nothing but TensorFlow."""

import dataclasses
import tempfile
from typing import Any

from gptmesh import storage
from gptmesh.config import Config
from gptmesh.mesh.kernel import inline_kernels
from gptmesh.model.weights import Weights, weight_specs, whole
from gptmesh.runtime import quietly, tf
from gptmesh.sampling.loop import generate
from gptmesh.sampling.options import OPTION_TYPES, SampledIds, SamplingOptions, valid_defaults
from gptmesh.steps.binding import BoundModel
from gptmesh.steps.score import logits
from gptmesh.tokenizer import Tokenizer
from gptmesh.tokenizer.end_tokens import EndTokens

_DEFAULTS = SamplingOptions()


def export_savedmodel(
    config: Config, weights: Weights, tokenizer: Tokenizer | None, output: str
) -> dict[str, Any]:
    """Gives what a program that loads it needs to know."""
    # Whoever loads it may have no XLA, and no fast 16-bit products.
    config = config.replace(precision="float32", recompute_grad=False)
    ids = SampledIds.of(config, tokenizer)
    if tokenizer and config.eos_id in tokenizer.eos_ids:
        ids = dataclasses.replace(ids, eos=EndTokens.of(tokenizer).ids)
    storage.make_dirs(output)
    # TensorFlow saves to a local folder, since `output` may be remote.
    with tempfile.TemporaryDirectory() as draft:
        with quietly(), inline_kernels():
            module = _Sampler(config, weights, ids)
            signatures = {"logits": module.logits}
            if not config.mlm_training:
                signatures["generate"] = module.generate
            tf.saved_model.save(module, draft, signatures)
        if tokenizer:
            tokenizer.save(storage.join(output, "tokenizer.json"))
        for name in storage.list_dir(draft):
            storage.copy(storage.join(draft, name), storage.join(output, name))
    generation = tokenizer.settings.generation_config if tokenizer else None
    return {
        **{key: getattr(config, key) for key in ("n_ctx", "n_vocab", "eos_id")},
        **{"bos_id": ids.bos, "eos_ids": ids.eos, "sampling": valid_defaults(generation or {})[0]},
    }


class _Sampler(tf.Module):
    def __init__(self, config: Config, weights: Weights, ids: SampledIds) -> None:
        super().__init__()
        self.weights = {
            name: tf.Variable(weights.read(name, whole(spec.shape)), trainable=False, name=name)
            for name, spec in weight_specs(config).items()
        }
        self._config, self._ids = config, ids
        tokens = tf.TensorSpec([None, None], tf.int32, "tokens")
        options = [tf.TensorSpec([], dtype, name) for name, dtype in OPTION_TYPES.items()]
        lengths = tf.TensorSpec(None, tf.int32, "lengths")
        self.logits = tf.function(self._logits, [tokens], autograph=False)
        if not config.mlm_training:
            self.generate = tf.function(
                self._generate, [tokens, lengths, *options], autograph=False
            )

    def _bound(self) -> BoundModel:
        return BoundModel.on_one_device(self._config, self.weights)

    def _logits(self, tokens: tf.Tensor) -> dict[str, tf.Tensor]:
        n_ctx = self._config.n_ctx
        fits = tf.debugging.assert_less_equal(
            tf.shape(tokens)[1], n_ctx, f"The model's context is {n_ctx} tokens."
        )
        with tf.control_dependencies([fits]):
            tokens = tf.identity(tokens)
        return {"logits": logits(self._bound(), tokens)}

    def _generate(
        self,
        tokens: tf.Tensor,
        lengths: Any = -1,
        max_tokens: Any = _DEFAULTS.max_tokens,
        temperature: Any = _DEFAULTS.temperature,
        top_k: Any = _DEFAULTS.top_k,
        top_p: Any = _DEFAULTS.top_p,
        repetition_penalty: Any = _DEFAULTS.repetition_penalty,
        seed: Any = _DEFAULTS.seed,
    ) -> dict[str, tf.Tensor]:
        values = (max_tokens, temperature, top_k, top_p, repetition_penalty, seed)
        rows, width = tf.range(tf.shape(tokens)[0]), tf.shape(tokens)[1]
        lengths = tf.reshape(tf.where(lengths < 0, width, lengths), [-1]) + tf.zeros_like(rows)
        if self._ids.bos is not None:
            tokens, lengths = _starting_with(self._ids.bos, tokens, lengths)
        options = dict(zip(OPTION_TYPES, values, strict=True))
        return generate(self._bound(), tokens, lengths, options, self._ids)


def _starting_with(
    bos_id: int, tokens: tf.Tensor, lengths: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Puts the BOS token before each row that does not have it there."""
    unchanged = tf.pad(tokens, [[0, 0], [0, 1]])
    shifted = tf.pad(tokens, [[0, 0], [1, 0]], constant_values=bos_id)
    has_bos = tf.equal(unchanged[:, 0], bos_id) & (lengths > 0)
    return tf.where(has_bos[:, None], unchanged, shifted), tf.where(has_bos, lengths, lengths + 1)
