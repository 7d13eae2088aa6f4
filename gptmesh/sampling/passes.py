"""The two passes of cached decoding: reading a prompt, and reading one more token."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from gptmesh.mesh import ops
from gptmesh.mesh.kernel import sizes
from gptmesh.mesh.ops.cache import FILLED_CURSOR
from gptmesh.mesh.program import Program, slices_of
from gptmesh.mesh.shim import mtf, tf
from gptmesh.model import gpt
from gptmesh.model.attention import Heads, OwnSequence, score_scale, window
from gptmesh.model.binding import BoundModel
from gptmesh.model.scope import Scope


class Caches(NamedTuple):
    rings: list[list[list[tf.Tensor]]]  # Of each layer with attention, keys and values, by device.
    cursor: tf.Tensor
    reach: tf.Tensor  # [batch]: how many positions the newest token saw, windows aside.


class Prediction(NamedTuple):
    logits: tf.Tensor  # [batch, n_vocab], of each row's next token.
    caches: Caches


ByWindow = Mapping[int | None, mtf.Tensor]


@dataclasses.dataclass(frozen=True)
class _Filling:
    """Attends to the prompt, and keeps its keys and values."""

    prompt: OwnSequence
    lengths: mtf.Tensor
    n_slots: ByWindow
    made: list[ops.Ring] = dataclasses.field(default_factory=list)

    def softmax(self, heads: Heads, scope: Scope) -> ops.Attended:
        return self.prompt.softmax(self._keep(heads, scope), scope)

    def linear(self, heads: Heads, scope: Scope) -> mtf.Tensor:
        return self.prompt.linear(self._keep(heads, scope), scope)

    def _keep(self, heads: Heads, scope: Scope) -> Heads:
        n_slots = self.n_slots[window(scope.config, scope.layer)]
        self.made.append(ops.Ring(*(ops.fill_cache(x, self.lengths, n_slots) for x in heads[1:])))
        return heads


@dataclasses.dataclass(frozen=True)
class _Extending:
    """Adds one token to each cache, and attends to the cache."""

    old: list[ops.Ring]
    cursor: mtf.Tensor
    reach: mtf.Tensor
    made: list[ops.Ring] = dataclasses.field(default_factory=list)

    def softmax(self, heads: Heads, scope: Scope) -> ops.Attended:
        old, scale = self.old[len(self.made)], score_scale(scope.config)
        attended, ring = ops.cached_attention(heads, old, self.cursor, self.reach, scale)
        self.made.append(ring)
        return attended

    def linear(self, heads: Heads, scope: Scope) -> mtf.Tensor:
        old = self.old[len(self.made)]
        mixed, ring = ops.cached_linear_attention(heads, old, self.cursor, self.reach)
        self.made.append(ring)
        return mixed


class CachedDecoder:
    def __init__(self, bound: BoundModel, many_rows: bool = False) -> None:
        """With `many_rows`, tokens are read with a second copy of the kernels (see `turned`)."""
        config, many_rows = bound.config, many_rows and not bound.mesh.kernels
        self._bound, self._for_tokens = bound, bound.turned() if many_rows else bound
        self._many_rows = many_rows
        by_document = config.mask_documents and config.eos_id is not None
        self._boundary = config.eos_id if by_document else -1
        self._ring_dims: list[list[mtf.Dimension]] = []

    def read_prompt(self, tokens: tf.Tensor, lengths: tf.Tensor, room: tf.Tensor) -> Prediction:
        """Reads the first `lengths` of each row in one pass, into caches for `room` positions."""
        bound, config = self._bound, self._bound.config
        program, model = bound.begin()
        ids, positions, places = bound.take_tokens(program, tokens)
        ends, radius = bound.take_rows(program, lengths), config.local_attention_radius
        counts = {None: tf.convert_to_tensor(room), radius: tf.minimum(room, radius)}
        n_slots = {key: program.take(count) for key, count in counts.items()}
        keys = _Filling(OwnSequence.of(ids, places, config), ends, n_slots)
        hidden = ops.last_position(gpt.hidden(ids, positions, keys, model), ends)
        self._ring_dims = [ring.keys.shape.dims for ring in keys.made]
        columns = tf.range(sizes(tokens)[1])
        begins = tf.equal(tokens, self._boundary) & (columns < lengths[:, None])
        reach = lengths - tf.reduce_max(tf.where(begins, columns, 0), 1)
        logits, rings = self._lower(program, model, hidden, keys.made)
        return Prediction(logits, Caches(rings, tf.constant(FILLED_CURSOR), reach))

    def read_token(self, token: tf.Tensor, position: tf.Tensor, caches: Caches) -> Prediction:
        """Reads one token [batch] at each row's own `position`."""
        program, model = self._for_tokens.begin()
        cursor = caches.cursor + 1
        reach = tf.where(tf.equal(token, self._boundary), 1, caches.reach + 1)
        ids, positions, reaches = (
            self._bound.take_column(program, x) for x in (token, position, reach)
        )
        old = [
            ops.Ring(*(program.take_slices(slices, dims) for slices in ring))
            for ring, dims in zip(caches.rings, self._ring_dims, strict=True)
        ]
        keys = _Extending(old, program.take(cursor), reaches)
        hidden = gpt.hidden(ids, positions, keys, model)
        logits, rings = self._lower(program, model, hidden, keys.made)
        return Prediction(logits, Caches(rings, cursor, reach))

    def _lower(
        self, program: Program, model: Scope, hidden: mtf.Tensor, rings: list[ops.Ring]
    ) -> tuple[tf.Tensor, list[list[list[tf.Tensor]]]]:
        table = gpt.output_table(model, hidden)
        projected = (ops.dense if self._many_rows else ops.project)(hidden, table)
        lowering = program.lower()
        products = lowering.export_to_tf_tensor(projected)
        products = tf.reshape(products, [-1, sizes(products)[-1]])[:, : self._bound.n_vocab]
        slices = [[slices_of(lowering, x) for x in ring] for ring in rings]
        return gpt.head(model.config).capped(products), slices
