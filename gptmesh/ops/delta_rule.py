"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024), with its norms and gates.

Each head's state is a float32 matrix S [key features, features]. With q and k of length 1, a token
does this, and its result is RMSNorm(Sᵀq / √key features) * gain * silu(z):

    S *= exp(-exp(a_log) * softplus(a + dt_bias))
    S += k ⊗ sigmoid(b) * (v - Sᵀk)
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.xla import to_float32
from gptmesh.ops.heads import heads_first
from gptmesh.ops.sequences import from_state, over_examples, unless_first
from gptmesh.runtime import sizes

_CHUNK = 64
_LENGTH_EPSILON = 1e-6
_FORGET = -1e4  # A log of decay that leaves exactly nothing.


class DeltaHeads(NamedTuple):
    """Consecutive heads share a key head."""

    q: mtf.Tensor  # [batch, sequence, key heads, key features]
    k: mtf.Tensor
    v: mtf.Tensor  # [batch, sequence, heads, features]
    z: mtf.Tensor
    a: mtf.Tensor  # [batch, sequence, heads]
    b: mtf.Tensor


class DeltaWeights(NamedTuple):
    a_log: mtf.Tensor  # [heads]
    dt_bias: mtf.Tensor
    gain: mtf.Tensor  # [features]


class _Terms(NamedTuple):
    """Each is float32 [batch, heads, sequence, features], and the last two have one feature."""

    q: tf.Tensor
    k: tf.Tensor
    v: tf.Tensor
    log_decay: tf.Tensor
    rate: tf.Tensor


def _terms(
    q: tf.Tensor,
    k: tf.Tensor,
    v: tf.Tensor,
    a: tf.Tensor,
    b: tf.Tensor,
    a_log: tf.Tensor,
    dt_bias: tf.Tensor,
) -> _Terms:
    def unit(x: tf.Tensor) -> tf.Tensor:
        x = to_float32(x)
        x *= tf.math.rsqrt(tf.reduce_sum(x * x, -1, keepdims=True) + _LENGTH_EPSILON)
        copies = tf.stack([x] * (v.shape[2] // x.shape[2]), 3)
        return tf.reshape(copies, [*sizes(v)[:3], x.shape[3]])

    log_decay = tf.maximum(-tf.exp(a_log) * tf.nn.softplus(to_float32(a) + dt_bias), _FORGET)
    gates = log_decay[..., None], tf.sigmoid(to_float32(b))[..., None]
    return _Terms(*map(heads_first, (unit(q) * q.shape[3] ** -0.5, unit(k), to_float32(v), *gates)))


def _gated_norm(x: tf.Tensor, z: tf.Tensor, gain: tf.Tensor, epsilon: float) -> tf.Tensor:
    x, gates = heads_first(x), to_float32(z)
    x *= tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True) + epsilon)
    return tf.reshape(tf.cast(x * gain * gates * tf.sigmoid(gates), z.dtype), sizes(z))


def _scan(first: tf.Tensor, terms: Sequence[tf.Tensor], backwards: bool = False) -> tf.Tensor:
    def advance(state: tf.Tensor, own: Sequence[tf.Tensor]) -> tf.Tensor:
        decay, removed, added = own
        state = state * decay - tf.matmul(removed, state, transpose_a=backwards) + added
        return tf.ensure_shape(state, first.shape)

    return tf.scan(advance, tuple(terms), first, reverse=backwards)


@tf.custom_gradient
def _states(first: tf.Tensor, decay: tf.Tensor, removed: tf.Tensor, added: tf.Tensor) -> Any:
    """The first state, and for each chunk the next: decay * S - removed S + added."""
    states = tf.concat([first[None], _scan(first, (decay, removed, added))], 0)

    def gradient(d_states: tf.Tensor) -> list[tf.Tensor]:
        # XLA cannot compile TensorFlow's own gradient of a loop that lies in another.
        totals = _scan(d_states[-1], (decay, removed, d_states[:-1]), backwards=True)
        d_next, before = tf.concat([totals[1:], d_states[-1:]], 0), states[:-1]
        d_decay = tf.reduce_sum(d_next * before, (-2, -1), keepdims=True)
        return [totals[0], d_decay, -tf.matmul(d_next, before, transpose_b=True), d_next]

    return states, gradient


def _by_chunks(terms: _Terms, state: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Sᵀq for each token, and the last state. Only the state goes through the chunks in turn."""
    batch, heads, length, features = sizes(terms.v)
    n_chunks = (length + _CHUNK - 1) // _CHUNK

    def in_chunks(x: tf.Tensor) -> tf.Tensor:
        x = tf.pad(x, [[0, 0], [0, 0], [0, n_chunks * _CHUNK - length], [0, 0]])
        x = tf.reshape(x, [batch, heads, n_chunks, _CHUNK, x.shape[3]])
        return tf.transpose(x, (2, 0, 1, 3, 4))

    q, k, v, log_decay, rate = map(in_chunks, terms)
    visible, earlier = (np.tri(_CHUNK, k=diagonal, dtype=np.float32) for diagonal in (0, -1))
    # Each span has its own sum. A difference of running sums would lose a slow decay that follows
    # a strong one.
    between = tf.exp(tf.cumsum(log_decay * earlier, -2)) * visible
    from_start = tf.exp(tf.cumsum(log_decay, -2))
    # A token's update depends on the chunk's earlier ones. Substitution solves for them stably,
    # while a power series would not if keys repeat.
    overlaps = tf.matmul(k * rate, k, transpose_b=True) * between * earlier
    identity = tf.zeros_like(overlaps) + tf.eye(_CHUNK)
    solved = tf.linalg.triangular_solve(overlaps + identity, identity)
    written, erased = tf.matmul(solved, v * rate), tf.matmul(solved, k * (rate * from_start))
    at_end = k * tf.linalg.matrix_transpose(between[..., -1:, :])
    changes = (tf.matmul(at_end, x, transpose_a=True) for x in (erased, written))
    states = _states(state, from_start[..., -1:, :], *changes)
    before = states[:-1]
    scores = tf.matmul(q, k, transpose_b=True) * between
    read = tf.matmul(q * from_start, before) + tf.matmul(
        scores, written - tf.matmul(erased, before)
    )
    read = tf.reshape(tf.transpose(read, (1, 2, 0, 3, 4)), [batch, heads, -1, features])
    return read[:, :, :length], states[-1]


def _delta_rule(
    z: tf.Tensor,
    gain: tf.Tensor,
    *,
    epsilon: float,
    documents: tf.Tensor | None = None,
    state: tf.Tensor | None = None,
    lengths: tf.Tensor | None = None,
    **others: tf.Tensor,
) -> list[tf.Tensor]:
    """The result is zero for the padding after `lengths`."""
    terms = _terms(**others)
    if documents is not None:
        goes_on = tf.equal(documents, tf.concat([documents[:, :1], documents[:, :-1]], 1))
        log_decay = tf.where(goes_on[:, None, :, None], terms.log_decay, _FORGET)
        terms = terms._replace(log_decay=log_decay)
    if lengths is not None:
        is_real = tf.sequence_mask(lengths, sizes(z)[1])[:, None, :, None]
        terms = _Terms(*(tf.where(is_real, x, 0.0) for x in terms))
    zeros = tf.zeros([sizes(z)[0], z.shape[2], terms.k.shape[3], z.shape[3]])
    read, last = _by_chunks(terms, zeros if state is None else state)
    return [_gated_norm(read, z, gain, epsilon), *[last] * (state is not None)]


def _delta_step(
    z: tf.Tensor,
    gain: tf.Tensor,
    state: tf.Tensor,
    positions: tf.Tensor,
    *,
    epsilon: float,
    **others: tf.Tensor,
) -> list[tf.Tensor]:
    q, k, v, log_decay, rate = _terms(**others)
    q, k = map(tf.linalg.matrix_transpose, (q, k))
    state = unless_first(state, positions) * tf.exp(log_decay)
    state += k * (rate * (v - tf.reduce_sum(k * state, 2, keepdims=True)))
    return [_gated_norm(tf.reduce_sum(q * state, 2, keepdims=True), z, gain, epsilon), state]


def delta_rule(
    x: DeltaHeads,
    weights: DeltaWeights,
    documents: mtf.Tensor | None,
    *,
    epsilon: float,
    trainable: bool,
) -> mtf.Tensor:
    """Shaped like v. Each document starts from a state of zeros."""
    given = x._asdict(), weights._asdict(), documents
    return over_examples(_delta_rule, *given, like="v", trainable=trainable, epsilon=epsilon)


def delta_rule_from(
    state: mtf.Tensor, x: DeltaHeads, weights: DeltaWeights, *, epsilon: float, **extent: mtf.Tensor
) -> Sequence[mtf.Tensor]:
    """The result and the new state, for a prefill's `lengths` or a step's `positions`."""
    given = {**x._asdict(), **weights._asdict(), **extent, "state": state}
    function = _delta_rule if "lengths" in extent else _delta_step
    return from_state(function, given, like="v", epsilon=epsilon)
