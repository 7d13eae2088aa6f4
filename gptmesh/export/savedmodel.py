"""A SavedModel that scores and samples with nothing but TensorFlow."""

import tempfile
from typing import Any

from gptmesh import storage
from gptmesh.config import Config
from gptmesh.data import Tokenizer
from gptmesh.mesh.kernel import inline_kernels
from gptmesh.model.binding import BoundModel
from gptmesh.model.weights import Weights, weight_specs, whole
from gptmesh.runtime import quietly, tf
from gptmesh.sampling.loop import generate
from gptmesh.sampling.options import OPTION_TYPES, SamplingOptions
from gptmesh.sampling.vocabulary import count_sampled_ids

FORMAT_VERSION = 1
_GRAPH_FILE = "saved_model.pb"
_DEFAULTS = SamplingOptions()


def export_savedmodel(
    config: Config, weights: Weights, tokenizer: Tokenizer | None, output: str
) -> None:
    # Whoever loads it may have no XLA, and no fast 16-bit products.
    config = config.replace(precision="float32", recompute_grad=False)
    with storage.filling(output), tempfile.TemporaryDirectory() as draft:
        with quietly(), inline_kernels():
            module = _Sampler(config, weights, count_sampled_ids(config, tokenizer))
            signatures = {"logits": module.logits}
            if not config.mlm_training:
                signatures["generate"] = module.generate
            tf.saved_model.save(module, draft, signatures)
        if tokenizer:
            tokenizer.save(storage.join(output, "tokenizer.json"))
        description = {key: getattr(config, key) for key in ("n_ctx", "n_vocab", "eos_id")}
        storage.write_json(
            storage.join(output, "gptmesh.json"), {"format_version": FORMAT_VERSION, **description}
        )
        # The graph goes last: nothing loads without it, so a killed export is plainly unfinished.
        for name in sorted(storage.list_dir(draft), key=lambda name: name == _GRAPH_FILE):
            storage.copy(storage.join(draft, name), storage.join(output, name))


class _Sampler(tf.Module):
    def __init__(self, config: Config, weights: Weights, n_ids: int) -> None:
        super().__init__()
        self.weights = {
            name: tf.Variable(weights.read(name, whole(spec.shape)), trainable=False, name=name)
            for name, spec in weight_specs(config).items()
        }
        self._config, self._n_ids = config, n_ids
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
        return {"logits": self._bound().logits(tokens)}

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
        options = dict(zip(OPTION_TYPES, values, strict=True))
        return generate(
            self._bound(), tokens, lengths, options, row_numbers=rows, n_ids=self._n_ids
        )
