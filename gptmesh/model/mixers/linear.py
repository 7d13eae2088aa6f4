"""Causal linear attention, as GPT-Neo defines it.

Each feature averages the values so far, weighted by exp(that feature of their keys). A query mixes
those averages by the softmax of its own features. The state is the sums behind the averages.
"""

import dataclasses

from gptmesh.config import Config
from gptmesh.model.layers.attention import Attention, Heads, Mixer
from gptmesh.model.layers.base import Layer, StateSpec
from gptmesh.model.lazy import Slice, Tensor, ops, tf
from gptmesh.model.scope import Scope, State

_CHUNK = 64
# A running maximum would need a loop. Within this bound float32 holds every sum and ratio.
_LARGEST_KEY = 30.0


def build(config: Config, layer: int) -> Layer:
    return Attention.of(config, layer, LinearMixer(*Mixer.sizes_of(config)))


@dataclasses.dataclass(frozen=True)
class LinearMixer(Mixer):
    def forward(self, x: Heads, scope: Scope) -> Tensor:
        return ops.over_sequences(_attend, x, scope.tokens.documents, like=x.q)

    def init_state(self) -> list[StateSpec]:
        """For each feature: the weighted sum of the values, and then the sum of the weights."""
        dims = ("heads", self.n_kv_heads), ("whole_features", self.width), ("sums", self.width + 1)
        return [StateSpec(dims, "float32")]

    def prefill(self, x: Heads, state: State, scope: Scope) -> tuple[Tensor, State]:
        y, *state = ops.compute(_prefill, [*x, *state, scope.tokens.lengths], like=[x.q, *state])
        return y, state

    def step(self, x: Heads, state: State, scope: Scope) -> tuple[Tensor, State]:
        y, *state = ops.compute(_step, [*x, *state], like=[x.q, *state])
        return y, state


def _terms(q: Slice, k: Slice, v: Slice) -> list[Slice]:
    """Each is float32 [batch, heads, sequence, features]. The values gain a last feature of 1."""
    q, k, v = (ops.heads_first(tf.cast(x, tf.float32)) for x in (q, k, v))
    weights = tf.exp(tf.clip_by_value(k, -_LARGEST_KEY, _LARGEST_KEY))
    return [tf.nn.softmax(q), weights, tf.concat([v, tf.ones_like(v[..., :1])], -1)]


def _attend(q: Slice, k: Slice, v: Slice, documents: Slice, earlier: Slice = 0.0) -> Slice:
    """Within a chunk it is attention with a mask, and between chunks the sums are carried."""
    batch, length, heads, features = ops.sizes(q)
    padding = [0, -length % _CHUNK]

    def in_chunks(x: Slice) -> Slice:
        padded = tf.pad(x, [[0, 0], [0, 0], padding, [0, 0]])
        return tf.reshape(padded, [batch, x.shape[1], -1, _CHUNK, x.shape[3]])

    queries, keys, values = map(in_chunks, _terms(q, k, v))
    documents = tf.pad(documents, [[0, 0], padding], constant_values=-1)
    documents = tf.reshape(documents, [batch, 1, -1, _CHUNK])
    first, last = documents[..., :1], documents[..., -1:]

    def same(ours: Slice, theirs: Slice) -> Slice:
        return tf.cast(tf.equal(ours, theirs), tf.float32)

    # What each chunk adds to its last document, summed for the later chunks that go on with it.
    added = tf.matmul(keys * same(documents, last)[..., None], values, transpose_a=True)
    continues = same(first, tf.linalg.matrix_transpose(last))[:, 0]
    continues -= tf.linalg.band_part(continues, 0, -1)
    carried = tf.einsum("bcd,bhdfg->bhcfg", continues, added) + earlier
    keys, values, carried = (ops.for_each_query_head(x, queries) for x in (keys, values, carried))

    goes_on = same(documents, first)[..., None]
    visible = tf.linalg.band_part(same(documents[..., None], documents[..., None, :]), -1, 0)
    totals = tf.matmul(visible, keys) + goes_on * carried[..., None, :, -1]
    queries /= tf.where(documents[..., None] < 0, 1.0, totals)  # Padding has no weight.
    near = tf.matmul(queries, keys, transpose_b=True) * visible
    mixed = tf.matmul(near, values[..., :-1]) + goes_on * tf.matmul(queries, carried[..., :-1])
    mixed = tf.reshape(mixed, [batch, heads, -1, features])[:, :, :length]
    return tf.cast(ops.heads_first(mixed), q.dtype)


def _prefill(q: Slice, k: Slice, v: Slice, sums: Slice, lengths: Slice) -> list[Slice]:
    is_real = tf.sequence_mask(lengths, tf.shape(q)[1], tf.float32)
    mixed = _attend(q, k, v, tf.zeros_like(is_real, tf.int32), sums[:, :, None])
    _, keys, values = _terms(q, k, v)
    return [mixed, sums + tf.matmul(keys * is_real[:, None, :, None], values, transpose_a=True)]


def _step(q: Slice, k: Slice, v: Slice, sums: Slice) -> list[Slice]:
    queries, keys, values = _terms(q, k, v)
    sums += tf.matmul(keys, values, transpose_a=True)
    averages = ops.for_each_query_head(sums[..., :-1] / sums[..., -1:], queries)
    return [tf.cast(ops.heads_first(tf.matmul(queries, averages)), q.dtype), sums]
