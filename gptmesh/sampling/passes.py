"""The two passes of cached decoding: reading a prompt, and reading one more token."""

from typing import NamedTuple

from gptmesh.mesh import ops
from gptmesh.mesh.kernel import sizes
from gptmesh.mesh.program import Program, slices_of
from gptmesh.mesh.shim import mtf, tf
from gptmesh.model import gpt
from gptmesh.model.attention import Heads, OwnSequence, score_scale, window
from gptmesh.model.binding import BoundModel
from gptmesh.model.scope import Scope


class Caches(NamedTuple):
    rings: list[list[list[tf.Tensor]]]  # Of each layer with attention, keys and values, by device.
    first: tf.Tensor  # [batch]: the first position that a row's next token may see.


class Prediction(NamedTuple):
    logits: tf.Tensor  # [batch, n_vocab], of each row's next token.
    caches: Caches


class _Rings:
    """The caches that one pass leaves, in the order of the layers."""

    def __init__(self, program: Program, slots: dict[int | None, tf.Tensor]) -> None:
        self.made: list[ops.Ring] = []
        self._slots = {reach: program.take(x, [("slots", 1)]) for reach, x in slots.items()}

    def slots(self, scope: Scope) -> mtf.Tensor:
        return self._slots[window(scope.config, scope.layer)]


class _Filling:
    """Attends to the prompt, and keeps its keys and values."""

    def __init__(self, rings: _Rings, prompt: OwnSequence, lengths: mtf.Tensor) -> None:
        self._rings, self._prompt, self._lengths = rings, prompt, lengths

    def softmax(self, heads: Heads, scope: Scope) -> ops.Attended:
        return self._prompt.softmax(self._keep(heads, scope), scope)

    def linear(self, heads: Heads, scope: Scope) -> mtf.Tensor:
        return self._prompt.linear(self._keep(heads, scope), scope)

    def _keep(self, heads: Heads, scope: Scope) -> Heads:
        slots = self._rings.slots(scope)
        self._rings.made.append(
            ops.Ring(*(ops.fill_cache(x, self._lengths, slots) for x in heads[1:]))
        )
        return heads


class _Extending:
    """Adds one token to each cache, and attends to the cache."""

    def __init__(
        self, rings: _Rings, old: list[ops.Ring], position: mtf.Tensor, first: mtf.Tensor
    ) -> None:
        self._rings, self._old, self._position, self._first = rings, iter(old), position, first

    def softmax(self, heads: Heads, scope: Scope) -> ops.Attended:
        ring, scale = self._write(heads, scope), score_scale(scope.config)
        return ops.cached_attention(heads.q, ring, self._position, self._first, scale)

    def linear(self, heads: Heads, scope: Scope) -> mtf.Tensor:
        return ops.cached_linear_attention(heads.q, self._write(heads, scope), self._position)

    def _write(self, heads: Heads, scope: Scope) -> ops.Ring:
        ring = next(self._old).write(heads.k, heads.v, self._position, self._rings.slots(scope))
        self._rings.made.append(ring)
        return ring


class CachedDecoder:
    def __init__(self, bound: BoundModel) -> None:
        self._bound, config = bound, bound.config
        self._boundary = (
            config.eos_id if config.mask_documents and config.eos_id is not None else -1
        )
        self._ring_dims: list[list[mtf.Dimension]] = []
        self._slots: dict[int | None, tf.Tensor] = {}

    def read_prompt(self, tokens: tf.Tensor, lengths: tf.Tensor, room: tf.Tensor) -> Prediction:
        """Reads the first `lengths` of each row in one pass, into caches for `room` positions."""
        bound, config = self._bound, self._bound.config
        program, model = bound.begin()
        ids, positions, places = bound.take_tokens(program, tokens)
        ends = bound.take_rows(program, lengths)
        for reach in (None, config.local_attention_radius):
            slots = tf.range(tf.minimum(room, reach) if reach else room)
            self._slots[reach] = tf.compat.v1.placeholder_with_default(slots, [None])
        rings = _Rings(program, self._slots)
        keys = _Filling(rings, OwnSequence.of(ids, places, config), ends)
        hidden = ops.last_position(gpt.hidden(ids, positions, keys, model), ends)
        self._ring_dims = [ring.keys.shape.dims for ring in rings.made]
        columns = tf.range(sizes(tokens)[1])
        begins = tf.equal(tokens, self._boundary) & (columns < lengths[:, None])
        first = tf.reduce_max(tf.where(begins, columns, 0), 1)
        return self._lower(program, model, hidden, rings, first)

    def read_token(self, token: tf.Tensor, position: tf.Tensor, caches: Caches) -> Prediction:
        """Reads one token [batch] at each row's own `position`."""
        program, model = self._bound.begin()
        first = tf.where(tf.equal(token, self._boundary), position, caches.first)
        ids, positions, firsts = (
            self._bound.take_column(program, x) for x in (token, position, first)
        )
        old = [
            ops.Ring(*(program.take_slices(slices, dims) for slices in ring))
            for ring, dims in zip(caches.rings, self._ring_dims, strict=True)
        ]
        rings = _Rings(program, self._slots)
        hidden = gpt.hidden(ids, positions, _Extending(rings, old, positions, firsts), model)
        return self._lower(program, model, hidden, rings, first)

    def _lower(
        self, program: Program, model: Scope, hidden: mtf.Tensor, rings: _Rings, first: tf.Tensor
    ) -> Prediction:
        projected = ops.project(hidden, gpt.output_table(model, hidden))
        lowering = program.lower()
        products = lowering.export_to_tf_tensor(projected)
        products = tf.reshape(products, [-1, sizes(products)[-1]])[:, : self._bound.n_vocab]
        slices = [[slices_of(lowering, x) for x in ring] for ring in rings.made]
        return Prediction(gpt.head(model.config).capped(products), Caches(slices, first))
