"""The two passes of cached decoding: reading a prompt, and reading one more token."""

from typing import NamedTuple

from gptmesh.mesh import ops
from gptmesh.mesh.kernel import sizes
from gptmesh.mesh.program import Program, slices_of
from gptmesh.mesh.shim import mtf, tf
from gptmesh.model.binding import BoundModel
from gptmesh.model.gpt import GPT, Layer, attend_to_sequence


class Prediction(NamedTuple):
    logits: tf.Tensor  # [batch, n_vocab], of each row's next token.
    caches: list[list[tf.Tensor]]  # Each layer's keys, then its values; one slice per device.


class CachedDecoder:
    def __init__(self, bound: BoundModel) -> None:
        self._bound = bound
        self._cache_dims: list[mtf.Dimension] = []

    def read_prompt(self, tokens: tf.Tensor, lengths: tf.Tensor, room: tf.Tensor) -> Prediction:
        """Reads the first `lengths` of each row in one pass, into caches for `room` positions."""
        program, model = self._bound.begin()
        ids, positions, places = self._bound.take_tokens(program, tokens)
        ends = self._bound.take_rows(program, lengths)
        caches: list[mtf.Tensor] = []

        def attend(layer: Layer, q: mtf.Tensor, k: mtf.Tensor, v: mtf.Tensor) -> mtf.Tensor:
            slots = program.take(tf.minimum(room, layer.window) if layer.window else room)
            caches.extend(ops.fill_cache(x, ends, slots) for x in (k, v))
            return attend_to_sequence(places)(layer, q, k, v)

        hidden = ops.last_position(model.hidden(ids, positions, attend), ends)
        self._cache_dims = caches[0].shape.dims
        return self._lower(program, model, hidden, caches)

    def read_token(
        self, token: tf.Tensor, position: tf.Tensor, caches: list[list[tf.Tensor]]
    ) -> Prediction:
        """Reads one token [batch] at each row's own `position`."""
        program, model = self._bound.begin()
        ids, positions = (self._bound.take_column(program, x) for x in (token, position))
        old = [program.take_slices(slices, self._cache_dims) for slices in caches]
        new: list[mtf.Tensor] = []

        def attend(layer: Layer, q: mtf.Tensor, k: mtf.Tensor, v: mtf.Tensor) -> mtf.Tensor:
            cache = old[2 * layer.index], old[2 * layer.index + 1]
            mixed, cache = ops.cached_attention(q, k, v, cache, positions, layer.score_scale)
            new.extend(cache)
            return mixed

        return self._lower(program, model, model.hidden(ids, positions, attend), new)

    def _lower(
        self, program: Program, model: GPT, hidden: mtf.Tensor, caches: list[mtf.Tensor]
    ) -> Prediction:
        projected = ops.project(hidden, model.head)
        lowering, n_vocab = program.lower(), self._bound.n_vocab
        logits = lowering.export_to_tf_tensor(projected)
        logits = tf.reshape(logits, [-1, sizes(logits)[-1]])[:, :n_vocab]
        return Prediction(logits, [slices_of(lowering, cache) for cache in caches])
