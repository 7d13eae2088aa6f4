"""A top-k mixture of experts. A token's route depends on that token alone, and none is dropped."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from gptmesh.kernels.operation import Kernels
from gptmesh.mesh.derived import derived
from gptmesh.mesh.dimensions import gathered, rename, scattered
from gptmesh.mesh.fused import Fused, Output
from gptmesh.mesh.linked import read_slice, scatter
from gptmesh.mesh.packed import Packed
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.weight_copies import cast_weight, noted_experts
from gptmesh.mesh.xla import as_matrix, compiled, in_xla_engine, to_float32
from gptmesh.ops.matmul import is_decoding, matmul
from gptmesh.ops.pointwise import Activation
from gptmesh.runtime import sizes

_BLOCK_TOKENS = 16, 1024  # The fewest and the most. Between those, an expert's even share.


def _top_expert(logits: tf.Tensor) -> tf.Tensor:
    return tf.equal(tf.argmax(logits, -1, tf.int32)[..., None], tf.range(logits.shape[-1]))


@compiled
def _route(logits: tf.Tensor, *, top_k: int, normalize: bool) -> tf.Tensor:
    chosen = _top_expert(logits)
    for _ in range(top_k - 1):
        chosen |= _top_expert(tf.where(chosen, logits.dtype.min, logits))
    candidates = tf.where(chosen, logits, logits.dtype.min) if normalize else logits
    return tf.where(chosen, tf.nn.softmax(candidates), 0.0)


def _load_balancing_loss(logits: tf.Tensor) -> tf.Tensor:
    """Summed over sequences. One whose tokens are spread evenly over the experts gives 1."""
    shares = tf.reduce_mean(to_float32(_top_expert(logits)), 1)
    return tf.reduce_sum(shares * tf.reduce_mean(tf.nn.softmax(logits), 1)) * logits.shape[-1]


@compiled
def _route_gradient(dy: tf.Tensor, logits: tf.Tensor, balance: tf.Tensor, **rule: Any) -> tf.Tensor:
    logits = tf.identity(logits)
    return tf.gradients(
        [_route(logits, **rule), _load_balancing_loss(logits)], logits, [dy, balance]
    )[0]


def route(
    logits: mtf.Tensor, balance: mtf.Tensor | None, top_k: int, normalize: bool
) -> mtf.Tensor:
    """Float32 [batch, sequence, all_experts] gives gates [batch, sequence, experts].

    The gradient also has that of `balance` times each sequence's balancing loss.
    """
    logits = gathered(logits, "sequence")
    rule: dict[str, Any] = {"top_k": top_k, "normalize": normalize}

    def gradient(_: Fused, grads: list[mtf.Tensor]) -> list[mtf.Tensor]:
        inputs = [*grads, logits, balance]
        return list(Fused(_route_gradient, inputs, [Output.like(logits)], **rule).outputs)

    gates = Fused(_route, [logits], [Output.like(logits)], gradient=gradient, **rule).outputs[0]
    return rename(scattered(gates, "sequence"), "all_experts", "experts")


def _hidden(projections: Sequence[tf.Tensor], activation: Activation) -> tf.Tensor:
    """From the matmuls with an expert's up matrix, and with its gate matrix if it has one."""
    up, *gate = map(to_float32, projections)
    return tf.cast(up * activation(gate[0]) if gate else activation(up), projections[0].dtype)


def _routed(gate: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.where(gate > 0)[:, 0], tf.int32)


def _experts(
    x: tf.Tensor, gates: tf.Tensor, *stacks: tf.Tensor, activation: Activation, trainable: bool
) -> tf.Tensor:
    # Not a kernel: XLA would compile anew for each number of tokens that an expert is sent.
    rows, parts, sources = as_matrix(x, 1), [], []
    columns = tf.unstack(as_matrix(gates, 1), axis=1)
    matrices = [tf.unstack(cast_weight(stack, x.dtype)) for stack in stacks]
    for gate, *ups, down in zip(columns, *matrices, strict=True):
        routed = _routed(gate)
        own = tf.gather(rows, routed)
        hidden = _hidden([tf.matmul(own, up) for up in ups], activation)
        output = to_float32(tf.matmul(hidden, down))
        parts.append(output * tf.gather(gate, routed)[:, None])
        sources.append(routed)
    total = tf.math.unsorted_segment_sum(tf.concat(parts, 0), tf.concat(sources, 0), sizes(rows)[0])
    return tf.cast(tf.reshape(total, sizes(x)), x.dtype)


Add = Callable[..., list[tf.Tensor]]  # (totals, an expert, tokens of it, its matrices) to totals.
Reader = Callable[[tf.Tensor], tf.Tensor | Packed]  # An expert to its matrix in one stack.


def _reader(kernels: Kernels | None, stack: tf.Tensor | Packed, dtype: tf.DType) -> Reader:
    if isinstance(stack, Packed):
        return stack.expert
    if kernels:  # A range of the first axis is a view, where an index would copy.
        return lambda expert: tf.reshape(stack[expert : expert + 1], stack.shape[1:])
    if narrow := noted_experts(stack):
        return narrow
    cast = cast_weight(stack, dtype)  # Before the loop, where a copy made ahead can stand in.
    return lambda expert: read_slice(cast, 0, expert, 1)[0]


def _for_each_busy_expert(
    gates: tf.Tensor, readers: Sequence[Reader], add: Add, totals: list[tf.Tensor]
) -> list[tf.Tensor]:
    """Folds `add` over the experts that have tokens.

    The graph does not grow with the experts, and decoding reads only the chosen ones' weights.
    """
    busy = _routed(tf.reduce_max(gates, 0))

    def step(index: tf.Tensor, totals: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        expert = busy[index]
        own = [read(expert) for read in readers]
        return index + 1, add(totals, expert, _routed(gates[:, expert]), own)

    return tf.while_loop(
        lambda index, _: index < tf.size(busy), step, (0, totals), parallel_iterations=1
    )[1]


def _for_each_block(
    gates: tf.Tensor, readers: Sequence[Reader], add: Add, totals: list[tf.Tensor]
) -> list[tf.Tensor]:
    """The same with fixed shapes: over each expert's tokens in blocks, as many as they fill.

    A block is filled up with numbers past the last token.
    """
    n_tokens, n_experts = sizes(gates)
    size = tf.clip_by_value(n_tokens // n_experts, *_BLOCK_TOKENS) // 8 * 8
    size = tf.minimum(size, n_tokens)
    length = n_tokens + -n_tokens % size
    is_routed = tf.pad(tf.transpose(gates) > 0, [[0, 0], [0, length - n_tokens]])
    blocks = tf.reshape(tf.sort(tf.range(length) + tf.where(is_routed, 0, length)), [-1, size])
    is_busy = blocks[:, 0] < n_tokens
    order = tf.argsort(tf.where(is_busy, 0, 1), stable=True)
    n_busy, experts = tf.reduce_sum(tf.cast(is_busy, tf.int32)), order // (length // size)

    def step(index: tf.Tensor, totals: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        expert, tokens = tf.gather(experts, index), tf.gather(blocks, tf.gather(order, index))
        own = [read(expert) for read in readers]
        pairs = zip(add(totals, expert, tokens, own), totals, strict=True)
        return index + 1, [tf.ensure_shape(new, old.shape) for new, old in pairs]

    return tf.while_loop(lambda index, _: index < n_busy, step, (0, totals))[1]


def _rows_of(x: tf.Tensor, tokens: tf.Tensor) -> tf.Tensor:
    """Zeros for a number that only fills a block."""
    if not in_xla_engine():
        return tf.gather(x, tokens)
    rows = tf.gather(x, tf.minimum(tokens, sizes(x)[0] - 1))
    return tf.where(tokens[:, None] < sizes(x)[0], rows, tf.zeros([], x.dtype))


def _matmul(
    kernels: Kernels | None,
    a: tf.Tensor,
    b: tf.Tensor,
    dtype: tf.DType | None = None,
    decoding: bool = False,
    **sides: Any,
) -> tf.Tensor:
    if kernels:
        return matmul(kernels, a, b, dtype=dtype, decoding=decoding, **sides)
    return tf.cast(tf.matmul(a, tf.cast(b, a.dtype), **sides), dtype or a.dtype)


def _in_a_loop(
    kernels: Kernels | None,
    x: tf.Tensor,
    gates: tf.Tensor,
    *stacks: tf.Tensor,
    activation: Activation,
    trainable: bool,
) -> tf.Tensor:
    """On the native kernels, or with none on the `xla` engine."""
    rows, gates = as_matrix(x, 1), as_matrix(gates, 1)
    multiply = functools.partial(_matmul, kernels, decoding=is_decoding(x))

    def add(totals: Any, expert: tf.Tensor, routed: tf.Tensor, matrices: Any) -> list[tf.Tensor]:
        own, (*ups, down) = _rows_of(rows, routed), matrices
        hidden = _hidden([multiply(own, up) for up in ups], activation)
        output = multiply(hidden, down, tf.float32)
        output *= _rows_of(tf.gather(gates, [expert], axis=1), routed)
        return [scatter(totals[0], routed[:, None], output, add=True)]

    fold = _for_each_busy_expert if kernels else _for_each_block
    readers = [_reader(kernels, stack, x.dtype) for stack in stacks]
    [total] = fold(gates, readers, add, [tf.zeros_like(rows, tf.float32)])
    return tf.cast(tf.reshape(total, sizes(x)), x.dtype)


def _gradient_in_a_loop(
    kernels: Kernels | None,
    dy: tf.Tensor,
    x: tf.Tensor,
    gates: tf.Tensor,
    *stacks: tf.Tensor,
    activation: Activation,
    trainable: bool,
) -> list[tf.Tensor]:
    rows, d_rows, flat_gates = as_matrix(x, 1), as_matrix(dy, 1), as_matrix(gates, 1)
    multiply = functools.partial(_matmul, kernels)

    def add(totals: Any, expert: tf.Tensor, routed: tf.Tensor, matrices: Any) -> list[tf.Tensor]:
        own, d_own, (*ups, down) = _rows_of(rows, routed), _rows_of(d_rows, routed), matrices
        gate = _rows_of(tf.gather(flat_gates, [expert], axis=1), routed)
        projections = [multiply(own, up) for up in ups]
        hidden = _hidden(projections, activation)
        gated = tf.cast(to_float32(hidden) * gate, x.dtype)
        d_gated = multiply(d_own, down, tf.float32, transpose_b=True)
        d_gate = tf.reduce_sum(d_gated * to_float32(hidden), -1)
        d_projections = tf.gradients(hidden, projections, tf.cast(d_gated * gate, x.dtype))
        sides = zip(d_projections, ups, strict=True)
        dx = tf.add_n([multiply(d, up, tf.float32, transpose_b=True) for d, up in sides])
        cells = tf.stack([routed, expert + tf.zeros_like(routed)], 1)
        sums = [
            scatter(totals[0], routed[:, None], dx, add=True),
            scatter(totals[1], cells, d_gate),
        ]
        pairs = [*((own, d) for d in d_projections), (gated, d_own)]
        for total, (left, right) in zip(totals[2:], pairs, strict=False):
            d_matrix = multiply(left, right, tf.float32, transpose_a=True)
            # The native loop meets each expert once, and the other once for each block.
            sums.append(scatter(total, expert[None, None], d_matrix[None], add=not kernels))
        return sums

    zeros = [tf.zeros(y.shape) for y in (rows, flat_gates, *(stacks if trainable else ()))]
    fold = _for_each_busy_expert if kernels else _for_each_block
    readers = [_reader(kernels, stack, x.dtype) for stack in stacks]
    dx, d_gates, *d_stacks = fold(flat_gates, readers, add, zeros)
    # Nothing reads the gradients of frozen experts, so they are pruned from the graph.
    d_stacks = d_stacks or [tf.zeros(stack.shape) for stack in stacks]
    return [tf.cast(tf.reshape(dx, x.shape), x.dtype), tf.reshape(d_gates, gates.shape), *d_stacks]


def _in_blocks(*slices: tf.Tensor, **settings: Any) -> tf.Tensor:
    return _in_a_loop(None, *slices, **settings)


def _gradient_in_blocks(*slices: tf.Tensor, **settings: Any) -> list[tf.Tensor]:
    return _gradient_in_a_loop(None, *slices, **settings)


def experts(
    x: mtf.Tensor,
    gates: mtf.Tensor,
    stacks: Sequence[mtf.Tensor],
    activation: Activation,
    trainable: bool = True,
) -> mtf.Tensor:
    """The gated sum of MLPs on each token.

    `stacks` are the up and any gate matrices [experts, embd, hidden], then [experts, hidden, embd].
    """
    x, *stacks = (gathered(y, "embd") for y in (x, *stacks))
    mixed = derived(
        _in_blocks if in_xla_engine() else _experts,
        [x, gates, *stacks],
        [],
        Output.like(x, summed=gates.shape[-1:]),
        native=(_in_a_loop, _gradient_in_a_loop),
        backward=_gradient_in_blocks if in_xla_engine() else None,
        activation=activation,
        trainable=trainable,
    )
    return scattered(mixed, "embd")
