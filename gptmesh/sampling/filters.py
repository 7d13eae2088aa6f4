"""From logits to the next token, in transformers' order of filters.

kernels/c/sampling.c does the same: change the two together.
"""

from collections.abc import Mapping

from gptmesh.kernels.operation import Kernels
from gptmesh.mesh.fused import run_alone
from gptmesh.mesh.random import make_key, uniform
from gptmesh.mesh.xla import compiled, in_xla_engine
from gptmesh.ops.logits import Entmax, Head, Tile
from gptmesh.runtime import sizes, tf
from gptmesh.sampling.options import SampledIds

_NEVER = float("-inf")
_KERNEL_OPTIONS = ("repetition_penalty", "temperature", "top_k", "top_p", "seed")


def penalize_repeats(logits: tf.Tensor, tokens: tf.Tensor, penalty: tf.Tensor) -> tf.Tensor:
    """Makes each of a row's `tokens` less likely. An id with no logit, such as -1, is skipped."""
    n_rows, n_ids = sizes(logits)
    columns = tf.where((tokens >= 0) & (tokens < n_ids), tokens, n_ids)
    cells = tf.stack([tf.range(n_rows)[:, None] + tf.zeros_like(tokens), columns], -1)
    seen = tf.scatter_nd(cells, tf.ones_like(tokens), [n_rows, n_ids + 1])[:, :n_ids] > 0
    return tf.where(seen, tf.where(logits > 0, logits / penalty, logits * penalty), logits)


def keep_top_k(logits: tf.Tensor, k: tf.Tensor) -> tf.Tensor:
    k = tf.minimum(k, sizes(logits)[1])
    # The `xla` engine sorts them all, so that a new `k` is no new shape.
    ordered = tf.math.top_k(logits, sizes(logits)[1] if in_xla_engine() else k).values
    least = tf.gather(ordered, k - 1, axis=1)[:, None]
    return tf.where(logits < least, _NEVER, logits)


def keep_top_p(logits: tf.Tensor, p: tf.Tensor) -> tf.Tensor:
    """Keeps the fewest likeliest tokens whose probabilities reach `p`."""
    ordered = tf.sort(logits, direction="DESCENDING")
    mass_before = tf.cumsum(tf.nn.softmax(tf.cast(ordered, tf.float64)), -1, exclusive=True)
    needed = mass_before < tf.cast(p, tf.float64)
    least = tf.reduce_min(tf.where(needed, ordered, ordered[:, :1]), -1, keepdims=True)
    return tf.where(logits < least, _NEVER, logits)


@compiled
def entmax_logits(logits: tf.Tensor) -> tf.Tensor:
    """Logits whose softmax is the entmax of these."""
    ids, top = tf.range(sizes(logits)[1]), tf.reduce_max(logits, -1)
    entmax = Entmax(Head(n_vocab=tf.int32.max))
    _, statistics = run_alone(entmax.threshold([Tile(logits, ids)], top, None))
    return tf.math.log(entmax.gradient(logits, *statistics))


@compiled
def _add_gumbel_noise(logits: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
    # Gumbel-max: the argmax is a sample, which a layout's rounding almost never changes.
    draws = tf.maximum(uniform(keys, [tf.range(sizes(logits)[1])]), 2.0**-25)
    return logits - tf.math.log(-tf.math.log(draws))


def choose(
    logits: tf.Tensor,
    seen: tf.Tensor,
    n_sampled: tf.Tensor,
    numbers: tf.Tensor,
    options: Mapping[str, tf.Tensor],
    ids: SampledIds,
) -> tf.Tensor:
    """Each row's next token. Its draw depends on the seed, its `n_sampled` and its number alone."""
    logits = logits[:, : ids.count]
    penalty, top_k, top_p = options["repetition_penalty"], options["top_k"], options["top_p"]
    penalized = tf.cond(
        tf.equal(penalty, 1.0),
        lambda: logits,
        lambda: penalize_repeats(logits, seen, penalty),
    )

    def randomized() -> tf.Tensor:
        # With the top at zero, a tiny temperature cannot overflow.
        cooled = (penalized - tf.reduce_max(penalized, -1, keepdims=True)) / options["temperature"]
        cooled = entmax_logits(cooled) if ids.entmax else cooled
        few = tf.cond(top_k > 0, lambda: keep_top_k(cooled, top_k), lambda: cooled)
        fewer = tf.cond(top_p < 1, lambda: keep_top_p(few, top_p), lambda: few)
        keys = make_key(*(tf.cast(x, tf.int64) for x in (options["seed"], n_sampled, numbers)))
        return _add_gumbel_noise(fewer, keys)

    scores = tf.cond(options["temperature"] > 0, randomized, lambda: penalized)
    return tf.argmax(scores, -1, tf.int32)


def _entropy(logits: tf.Tensor, temperature: tf.Tensor) -> tf.Tensor:
    """Of each row's softmax at that temperature, in nats."""
    cooled = (logits - tf.reduce_max(logits, -1, keepdims=True)) / temperature
    weights = tf.exp(cooled)
    total = tf.reduce_sum(weights, -1)
    moment = tf.reduce_sum(tf.math.multiply_no_nan(cooled, weights), -1)
    return tf.where(temperature > 0, tf.math.log(total) - moment / total, 0.0)


def sample(
    kernels: Kernels | None,
    raw_logits: tf.Tensor,
    seen: tf.Tensor,
    n_sampled: tf.Tensor,
    numbers: tf.Tensor,
    options: Mapping[str, tf.Tensor],
    head: Head,
    ids: SampledIds,
    logprobs: tf.Tensor | None = None,
) -> list[tf.Tensor]:
    """`choose` for the output matmul's result [batch, 1, padded vocabulary]. `seen` is not empty.

    With `logprobs`, two more results are each token's log-probability before any filter, and each
    row's entropy after the temperature alone. Both are zero if that is false.
    """
    if kernels and not ids.entmax:
        inputs = {"logits": raw_logits, "seen": seen, "n_sampled": n_sampled, "numbers": numbers}
        inputs |= {name: options[name] for name in _KERNEL_OPTIONS} | {"logprobs": logprobs}
        types = [tf.int32] if logprobs is None else [tf.int32, tf.float32, tf.float32]
        results = [(dtype, raw_logits.shape[:1]) for dtype in types]
        counts = {"n_vocab": head.n_vocab, "n_ids": ids.count}
        return kernels.run("sample", inputs, results, **counts, soft_cap=head.soft_cap or 0)
    logits = head.capped(raw_logits[:, 0, : head.n_vocab])
    tokens = choose(logits, seen, n_sampled, numbers, options, ids)
    if logprobs is None:
        return [tokens]
    scores = tf.cond(
        logprobs,
        lambda: [
            tf.gather(tf.nn.log_softmax(logits), tokens, batch_dims=1),
            _entropy(logits, options["temperature"]),
        ],
        lambda: [tf.zeros_like(tokens, tf.float32)] * 2,
    )
    return [tokens, *scores]
