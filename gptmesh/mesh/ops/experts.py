"""A top-2 mixture of experts. A token's route depends on that token alone, and none is dropped."""

from gptmesh.mesh.derived import derived
from gptmesh.mesh.dimensions import gathered, rename, scattered
from gptmesh.mesh.fused import Fused, Output
from gptmesh.mesh.kernel import as_matrix, kernel, sizes, to_float32
from gptmesh.mesh.ops.pointwise import Activation
from gptmesh.mesh.shim import mtf, tf


def _favourite(logits: tf.Tensor) -> tf.Tensor:
    return tf.equal(tf.argmax(logits, -1, tf.int32)[..., None], tf.range(logits.shape[-1]))


@kernel
def _route(logits: tf.Tensor) -> tf.Tensor:
    first = _favourite(logits)
    chosen = first | _favourite(tf.where(first, logits.dtype.min, logits))
    return tf.where(chosen, tf.nn.softmax(tf.where(chosen, logits, logits.dtype.min)), 0.0)


def _imbalance(logits: tf.Tensor) -> tf.Tensor:
    """Summed over sequences. Each gives 1 if its tokens are spread evenly, and more if not."""
    shares = tf.reduce_mean(to_float32(_favourite(logits)), 1)
    return tf.reduce_sum(shares * tf.reduce_mean(tf.nn.softmax(logits), 1)) * logits.shape[-1]


@kernel
def _route_gradient(dy: tf.Tensor, logits: tf.Tensor, balance: tf.Tensor) -> tf.Tensor:
    logits = tf.identity(logits)
    return tf.gradients([_route(logits), _imbalance(logits)], logits, [dy, balance])[0]


def route(logits: mtf.Tensor, balance: mtf.Tensor | None) -> mtf.Tensor:
    """Float32 [batch, sequence, all_experts] gives gates [batch, sequence, experts], two a token.

    The gradient also has that of `balance` times each sequence's balancing loss.
    """
    logits = gathered(logits, "sequence")

    def gradient(_: Fused, grads: list[mtf.Tensor]) -> list[mtf.Tensor]:
        return list(
            Fused(_route_gradient, [*grads, logits, balance], [Output.like(logits)]).outputs
        )

    gates = Fused(_route, [logits], [Output.like(logits)], gradient=gradient).outputs[0]
    return rename(scattered(gates, "sequence"), "all_experts", "experts")


def _experts(
    x: tf.Tensor, gates: tf.Tensor, w_in: tf.Tensor, w_out: tf.Tensor, *, activation: Activation
) -> tf.Tensor:
    # No kernel: XLA would compile anew for each number of tokens that an expert is sent.
    rows, parts, sources = as_matrix(x, 1), [], []
    columns = tf.unstack(as_matrix(gates, 1), axis=1)
    for gate, up, down in zip(columns, tf.unstack(w_in), tf.unstack(w_out), strict=True):
        sent = tf.cast(tf.where(gate > 0)[:, 0], tf.int32)
        hidden = tf.matmul(tf.gather(rows, sent), tf.cast(up, x.dtype))
        hidden = tf.cast(activation(to_float32(hidden)), x.dtype)
        output = to_float32(tf.matmul(hidden, tf.cast(down, x.dtype)))
        parts.append(output * tf.gather(gate, sent)[:, None])
        sources.append(sent)
    total = tf.math.unsorted_segment_sum(tf.concat(parts, 0), tf.concat(sources, 0), sizes(rows)[0])
    return tf.cast(tf.reshape(total, sizes(x)), x.dtype)


def experts(
    x: mtf.Tensor, gates: mtf.Tensor, w_in: mtf.Tensor, w_out: mtf.Tensor, activation: Activation
) -> mtf.Tensor:
    """The gated sum of MLPs [experts, embd, hidden] and [experts, hidden, embd] on each token."""
    x, w_in, w_out = (gathered(y, "embd") for y in (x, w_in, w_out))
    result = Output.like(x, summed=gates.shape[-1:])
    mixed = derived(_experts, [x, gates, w_in, w_out], [], result, activation=activation)
    return scattered(mixed, "embd")
