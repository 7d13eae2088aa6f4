"""The whole sampling loop, in the graph.

A row's context starts as the last `n_ctx` tokens of its prompt. When it outgrows `n_ctx`, its
newest half is read again, and sampling goes on from there. A BOS token keeps the first place.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gptmesh.cluster.gpus import count_gpus
from gptmesh.cluster.machine import usable_memory
from gptmesh.config import Config
from gptmesh.mesh.native import runs_natively
from gptmesh.mesh.random import make_key
from gptmesh.model.weights import count_parameters
from gptmesh.runtime import sizes, tf
from gptmesh.sampling.filters import choose
from gptmesh.sampling.passes import CachedDecoder, KeptCache
from gptmesh.sampling.vocabulary import SampledIds
from gptmesh.steps.binding import BoundModel

# Lengths are rounded up to this, since kernels are compiled for each length that they meet.
_LENGTH_UNIT = 32

# Is shown each row's new token (-1 if it has none), and answers which rows are to stop.
Listener = Callable[[tf.Tensor], tf.Tensor]


class _Rows(NamedTuple):
    n_steps: tf.Tensor
    tokens: tf.Tensor  # [batch, prompt + max_tokens]
    lengths: tf.Tensor
    starts: tf.Tensor  # Where each row's context begins.
    done: tf.Tensor


def generate(
    bound: BoundModel,
    prompts: tf.Tensor,
    lengths: tf.Tensor,
    options: Mapping[str, tf.Tensor],
    *,
    row_numbers: tf.Tensor,
    ids: SampledIds,
    listener: Listener | None = None,
    many_rows: bool = False,
    n_reused: tf.Tensor | None = None,
) -> dict[str, tf.Tensor]:
    """Continues the first `lengths` of each row of `prompts`.

    A row's randomness comes from the seed and its number. Gives the new `tokens`
    [batch, max_tokens], padded with end-of-text, and their `lengths`, which do not count it.
    With `n_reused`, the one row's KV cache is kept, and that much of the last run's is reused.
    """
    n_ctx, entmax = bound.config.n_ctx, bound.config.entmax_sampling
    padding = bound.config.eos_id or 0
    batch, max_tokens = sizes(prompts)[0], options["max_tokens"]
    prompts, lengths, row_numbers = map(bound.pad_rows, (prompts, lengths, row_numbers))
    tokens = tf.pad(prompts, [[0, 0], [0, max_tokens + 1]])
    columns = tf.range(sizes(tokens)[1])
    # An empty prompt is a lone start token, as at the start of a document.
    tokens = tf.where(columns < lengths[:, None], tokens, tf.where(columns > 0, padding, ids.start))
    lengths = tf.maximum(lengths, 1)
    row_index = tf.range(sizes(tokens)[0])
    # -1 matches no token, and keeps the list from being empty.
    eos_ids = tf.constant([*ids.eos, -1])
    decoder = CachedDecoder(bound, many_rows)

    def append(rows: _Rows, logits: tf.Tensor) -> _Rows:
        keys = make_key(
            *(tf.cast(x, tf.int64) for x in (options["seed"], rows.n_steps, row_numbers))
        )
        token = choose(logits[:, : ids.count], rows.tokens, rows.lengths, keys, options, entmax)
        done = rows.done | tf.reduce_any(tf.equal(token[:, None], eos_ids), 1)
        end = tf.stack([row_index, rows.lengths], 1)
        tokens = tf.tensor_scatter_nd_update(rows.tokens, end, tf.where(done, padding, token))
        lengths = rows.lengths + tf.where(done, 0, 1)
        if listener:
            done |= listener(tf.where(done, -1, token))
        return _Rows(rows.n_steps + 1, tokens, lengths, rows.starts, done)

    def unfinished(rows: _Rows) -> tf.Tensor:
        return (rows.n_steps < max_tokens) & ~tf.reduce_all(rows.done)

    def contexts_fit(rows: _Rows, _: Any) -> tf.Tensor:
        return unfinished(rows) & tf.reduce_all(rows.done | (rows.lengths - rows.starts <= n_ctx))

    def read_token(rows: _Rows, caches: Any) -> tuple[_Rows, Any]:
        token = tf.gather(rows.tokens, rows.lengths - 1, batch_dims=1)
        position = tf.minimum(rows.lengths - rows.starts, n_ctx) - 1
        logits, caches = decoder.read_token(token, position, caches)
        return append(rows, logits), caches

    def fill_contexts(rows: _Rows) -> tuple[_Rows]:
        full = rows.lengths - rows.starts > n_ctx
        rows = rows._replace(starts=tf.where(full, rows.lengths - (n_ctx + 1) // 2, rows.starts))
        used = rows.lengths - rows.starts
        longest = tf.reduce_max(used)
        width = _round_up(longest, _LENGTH_UNIT, n_ctx)
        room = _round_up(longest + max_tokens - rows.n_steps - 1, _LENGTH_UNIT, n_ctx)
        kept = None if n_reused is None else KeptCache(tf.where(rows.n_steps > 0, 0, n_reused))
        contexts = _windows(rows.tokens, rows.starts, width)
        if ids.bos is not None:  # Models rest their attention on it, and go astray without it.
            has_bos = tf.equal(rows.tokens[:, :1], ids.bos) & (used[:, None] > 1)
            contexts = tf.where(has_bos & (tf.range(width) < 1), ids.bos, contexts)
        logits, caches = decoder.read_prompt(contexts, used, room, kept)
        rows, caches = _while(contexts_fit, read_token, append(rows, logits), caches)
        if kept:
            with tf.control_dependencies(kept.store(bound, caches, used[0])):
                rows = rows._replace(n_steps=tf.identity(rows.n_steps))
        return (rows,)

    first = _Rows(
        tf.constant(0), tokens, lengths, tf.maximum(lengths - n_ctx, 0), row_index >= batch
    )
    [last] = _while(unfinished, fill_contexts, first)
    return {
        "tokens": _windows(last.tokens, lengths, max_tokens)[:batch],
        "lengths": (last.lengths - lengths)[:batch],
    }


def worth_a_second_copy(config: Config, n_rows: int, max_tokens: int) -> bool:
    """Whether to generate with `many_rows`, which first copies the kernels."""
    if runs_natively(config) or count_gpus():  # Only TensorFlow's products on a processor gain.
        return False
    room = 4 * count_parameters(config) * np.float32().nbytes <= usable_memory()
    return n_rows >= 4 and max_tokens >= 16 and room


def reusable_length(cached: Sequence[int], prompt: Sequence[int]) -> int:
    """How much of `prompt` need not be read. Its last token always is, for the logits."""
    pairs = zip(cached, prompt[:-1], strict=False)
    shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    return shared - shared % _LENGTH_UNIT


def _round_up(size: tf.Tensor, unit: int, limit: int) -> tf.Tensor:
    return tf.minimum(size + -size % unit, limit)


def _windows(tokens: tf.Tensor, starts: tf.Tensor, width: tf.Tensor) -> tf.Tensor:
    columns = tf.minimum(starts[:, None] + tf.range(width), sizes(tokens)[1] - 1)
    return tf.gather(tokens, columns, batch_dims=1)


def _shaped_like(x: tf.Tensor, was: tf.Tensor) -> tf.Tensor:
    return x if x.shape.is_subtype_of(was.shape) else tf.ensure_shape(x, was.shape)


def _while(condition: Callable[..., tf.Tensor], body: Callable[..., Any], *state: Any) -> Any:
    def keeping_shapes(*old: Any) -> Any:
        return tf.nest.map_structure(_shaped_like, body(*old), state)

    # With `back_prop`, building an inner loop adds a list for each of its tensors.
    return tf.compat.v1.while_loop(
        condition, keeping_shapes, state, parallel_iterations=1, back_prop=False
    )
