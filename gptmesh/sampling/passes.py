"""The two passes of cached decoding: prefill, which reads a prompt, and reading one more token."""

import dataclasses
import uuid
from collections.abc import Callable, Mapping
from typing import NamedTuple

from gptmesh import ops
from gptmesh.mesh.program import Program, slices_of
from gptmesh.mesh.shim import mtf, tf
from gptmesh.model.decoder import Decoder
from gptmesh.model.layers.mixers import Heads, Mixer, OwnSequence, SoftmaxMixer
from gptmesh.model.scope import Scope
from gptmesh.ops.cache import FILLED_CURSOR, after_cached, ring_dims
from gptmesh.runtime import sizes
from gptmesh.steps.binding import BoundModel


class Caches(NamedTuple):
    rings: list[list[list[tf.Tensor]]]  # Of each layer with attention, keys and values, by device.
    cursor: tf.Tensor
    reach: tf.Tensor  # [batch]: how many positions the newest token saw, windows aside.


class Prediction(NamedTuple):
    logits: tf.Tensor  # [batch, n_vocab], of each row's next token.
    caches: Caches


ByWindow = Mapping[int | None, mtf.Tensor]


def can_keep_cache(decoder: Decoder) -> bool:
    """Whether a prompt can be read from its middle, after the KV cache of its beginning."""
    usual = all(isinstance(mixer, SoftmaxMixer) for _, mixer in decoder.find(Mixer))
    return usual and decoder.boundary_id is None


@dataclasses.dataclass(frozen=True)
class KeptCache:
    """One row's KV cache, which stays on the devices from one run of the graph to the next.

    Its slots are positions. A local layer keeps all of them too, so any beginning can be reused.
    """

    n_reused: tf.Tensor  # How many of the prompt's first tokens it holds already.
    name: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)

    def before(self, program: Program, number: int, x: mtf.Tensor, batch: tf.Tensor) -> mtf.Tensor:
        """The reused part of the cache's tensor `number`, and then the new keys or values `x`."""
        mesh, dims = program.placement, ring_dims(x)
        _, heads, _, features = mesh.slice_shape(mtf.Shape(dims))

        def read(device: int) -> tf.Tensor:
            variable = self._variable(number, device, x.dtype)
            reused = tf.cond(
                self.n_reused > 0,
                lambda: tf.raw_ops.ReadVariableOp(resource=variable, dtype=x.dtype),
                lambda: tf.zeros([batch // mesh.shards("batch"), heads, 0, features], x.dtype),
            )
            return tf.ensure_shape(reused, [None, heads, None, features])[:, :, : self.n_reused]

        return after_cached(program.take_slices(mesh.on_each_device(read), dims), x)

    def store(self, bound: BoundModel, caches: Caches, n_prompt: tf.Tensor) -> list[tf.Operation]:
        """`caches` were filled from a prompt of `n_prompt` tokens, and extended since."""
        stores = []
        for number, slices in enumerate(part for ring in caches.rings for part in ring):
            for device, ring in enumerate(slices):
                with tf.device(bound.mesh.devices[device]):
                    n_slots = sizes(ring)[2]
                    in_order = tf.gather(ring, (tf.range(n_slots) - n_prompt) % n_slots, axis=2)
                    variable = self._variable(number, device, ring.dtype)
                    stores.append(tf.raw_ops.AssignVariableOp(resource=variable, value=in_order))
        return stores

    def _variable(self, number: int, device: int, dtype: tf.DType) -> tf.Tensor:
        name = f"kv_cache/{self.name}/{number}/{device}"
        return tf.raw_ops.VarHandleOp(dtype=dtype, shape=tf.TensorShape(None), shared_name=name)


@dataclasses.dataclass(frozen=True)
class _Prefill:
    """Attends to the prompt, and keeps its keys and values."""

    prompt: OwnSequence
    lengths: mtf.Tensor
    n_slots: ByWindow
    after_kept: Callable[[int, mtf.Tensor], mtf.Tensor] | None = None
    made: list[ops.Ring] = dataclasses.field(default_factory=list)

    def attend(self, mixer: Mixer, heads: Heads, scope: Scope) -> mtf.Tensor:
        if self.after_kept:
            k, v = (self.after_kept(i, x) for i, x in enumerate(heads[1:], 2 * len(self.made)))
            heads = Heads(heads.q, k, v)
        n_slots = self.n_slots[mixer.window]
        self.made.append(ops.Ring(*(ops.fill_cache(x, self.lengths, n_slots) for x in heads[1:])))
        return mixer.over_sequence(heads, self.prompt, scope)


@dataclasses.dataclass(frozen=True)
class _Decode:
    """Adds one token to each KV cache, and attends to the cache."""

    old: list[ops.Ring]
    cursor: mtf.Tensor
    reach: ByWindow
    made: list[ops.Ring] = dataclasses.field(default_factory=list)

    def attend(self, mixer: Mixer, heads: Heads, scope: Scope) -> mtf.Tensor:
        cache = ops.Cache(self.old[len(self.made)], self.cursor, self.reach[mixer.window])
        mixed, ring = mixer.over_cache(heads, cache, scope)
        self.made.append(ring)
        return mixed


class CachedDecoder:
    def __init__(self, bound: BoundModel, many_rows: bool = False) -> None:
        """With `many_rows`, tokens are read with a second, transposed copy of the kernels."""
        self._many_rows = many_rows and not bound.mesh.kernels
        self._bound, self._decoder = bound, bound.decoder
        self._for_tokens = bound.with_transposed_kernels() if self._many_rows else bound
        self._boundary = -1 if bound.decoder.boundary_id is None else bound.decoder.boundary_id
        self._windows = dict.fromkeys(mixer.window for _, mixer in bound.decoder.find(Mixer))
        self._ring_dims: list[list[mtf.Dimension]] = []

    def read_prompt(
        self, tokens: tf.Tensor, lengths: tf.Tensor, room: tf.Tensor, kept: KeptCache | None = None
    ) -> Prediction:
        """Reads the first `lengths` of each row in one pass, into caches for `room` positions.

        The tokens that `kept` holds are not computed again.
        """
        bound, decoder = self._bound, self._decoder
        program, scope = bound.begin()
        ids, positions, places = bound.take_tokens(program, tokens)
        ends = bound.take_rows(program, lengths)
        if kept:
            first, batch, key_places = kept.n_reused, sizes(tokens)[0], places
            ids, positions, places = bound.take_tokens(program, tokens, first)
            keys = _Prefill(
                OwnSequence(places, None, True, key_places),
                ends,
                dict.fromkeys(self._windows, program.take(room)),
                lambda number, x: kept.before(program, number, x, batch),
            )
            # The rows that only pad the batch are shorter than what is reused.
            ends = bound.take_rows(program, tf.maximum(lengths - first, 1))
        else:
            n_slots = {size: program.take(tf.minimum(room, size or room)) for size in self._windows}
            keys = _Prefill(decoder.own_sequence(ids, places), ends, n_slots)
        states = decoder((ids, positions), dataclasses.replace(scope, keys=keys))
        hidden = ops.last_position(states, ends)
        self._ring_dims = [ring.keys.shape.dims for ring in keys.made]
        columns = tf.range(sizes(tokens)[1])
        begins = tf.equal(tokens, self._boundary) & (columns < lengths[:, None])
        reach = lengths - tf.reduce_max(tf.where(begins, columns, 0), 1)
        logits, rings = self._lower(program, scope, hidden, keys.made)
        return Prediction(logits, Caches(rings, tf.constant(FILLED_CURSOR), reach))

    def read_token(self, token: tf.Tensor, position: tf.Tensor, caches: Caches) -> Prediction:
        """Reads one token [batch] at each row's own `position`."""
        program, scope = self._for_tokens.begin()
        cursor = caches.cursor + 1
        reach = tf.where(tf.equal(token, self._boundary), 1, caches.reach + 1)
        ids, positions = (self._bound.take_column(program, x) for x in (token, position))
        reaches = {
            size: self._bound.take_column(program, tf.minimum(reach, size) if size else reach)
            for size in self._windows
        }
        old = [
            ops.Ring(*(program.take_slices(slices, dims) for slices in ring))
            for ring, dims in zip(caches.rings, self._ring_dims, strict=True)
        ]
        keys = _Decode(old, program.take(cursor), reaches)
        hidden = self._decoder((ids, positions), dataclasses.replace(scope, keys=keys))
        logits, rings = self._lower(program, scope, hidden, keys.made)
        return Prediction(logits, Caches(rings, cursor, reach))

    def _lower(
        self, program: Program, scope: Scope, hidden: mtf.Tensor, rings: list[ops.Ring]
    ) -> tuple[tf.Tensor, list[list[list[tf.Tensor]]]]:
        table = self._decoder.output_table.read(scope, hidden)
        projected = (ops.dense if self._many_rows else ops.project)(hidden, table)
        lowering = program.lower()
        products = lowering.export_to_tf_tensor(projected)
        products = tf.reshape(products, [-1, sizes(products)[-1]])[:, : self._bound.n_vocab]
        slices = [[slices_of(lowering, x) for x in ring] for ring in rings]
        return self._decoder.head.capped(products), slices
