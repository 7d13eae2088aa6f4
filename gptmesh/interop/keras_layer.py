"""The model as a Keras layer, on one device. Keras must use its TensorFlow back end."""

from collections.abc import Mapping
from typing import Any

from gptmesh.config import ADAPTER_KEYS, SHAPE_KEYS, Config
from gptmesh.errors import InputError
from gptmesh.mesh.precision import without_int16
from gptmesh.mesh.random import make_key
from gptmesh.mesh.xla import without_xla
from gptmesh.model.initial import InitialWeights
from gptmesh.model.weights import Weights, weight_specs, whole
from gptmesh.runtime import tf
from gptmesh.steps import score
from gptmesh.steps.binding import BoundModel

keras = tf.keras

_DROPOUT_KEYS = ("embed_dropout", "attn_dropout", "res_dropout", "seed", "lora_dropout")
_MASK_KEYS = ("mask_documents", "eos_id", "mlm_training")
_STORED_KEYS = (*SHAPE_KEYS, *ADAPTER_KEYS, *_DROPOUT_KEYS, *_MASK_KEYS, "precision")


@keras.utils.register_keras_serializable(package="gptmesh")
class GPTLayer(keras.layers.Layer):  # type: ignore[name-defined]
    """Ids [batch, sequence] to logits [batch, sequence, n_vocab].

    It starts from `weights`, or else from the config's random initial weights.
    """

    def __init__(
        self, config: Config | Mapping[str, Any], weights: Weights | None = None, **options: Any
    ) -> None:
        super().__init__(**options)
        config = config if isinstance(config, Config) else Config.from_dict(config)
        self.config = without_int16(config)
        if self.config.n_vocab is None:
            raise InputError(f'{self.config.source}: a Keras layer needs "n_vocab". Set it.')
        source, specs = InitialWeights(self.config, weights), weight_specs(self.config)
        self._names = tuple(specs)
        self.values = []
        for name, spec in specs.items():
            variable = self.add_weight(
                name=name.replace("/", "."),
                shape=spec.shape,
                initializer="zeros",
                trainable=spec.trainable,
            )
            variable.assign(source.read(name, whole(spec.shape)))
            self.values.append(variable)
        # Dropout is a function of the seed and of this count, as in gptmesh's own training.
        self.steps = self.add_weight(
            name="steps", shape=(), dtype="int64", initializer="zeros", trainable=False
        )
        self._forward = tf.function(self._logits, autograph=False, reduce_retracing=True)

    def call(self, tokens: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        step = None
        if training:
            step = tf.convert_to_tensor(self.steps)
            self.steps.assign_add(1)
        values = [tf.convert_to_tensor(value) for value in self.values]
        return self._forward(tf.cast(tokens, tf.int32), values, step)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return (*input_shape, self.config.n_vocab)

    def get_config(self) -> dict[str, Any]:
        values = self.config.to_dict()
        return {**super().get_config(), "config": {key: values[key] for key in _STORED_KEYS}}

    def _logits(
        self, tokens: tf.Tensor, values: list[tf.Tensor], step: tf.Tensor | None
    ) -> tf.Tensor:
        # As plain operations, the model is differentiated by TensorFlow, whatever the loss.
        with without_xla():
            key = None if step is None else make_key(tf.constant(self.config.seed, tf.int64), step)
            weights = dict(zip(self._names, values, strict=True))
            logits = score.logits(BoundModel.on_one_device(self.config, weights), tokens, key)
        return tf.ensure_shape(logits, self.compute_output_shape(tokens.shape))
