"""The decoding steps in a loop inside the graph, for a SavedModel and an Estimator's `predict`.

With no host to admit prompts, each row keeps its slot. The tokens are those of `engine.py`.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gptmesh.runtime import sizes, tf
from gptmesh.sampling.filters import sample
from gptmesh.sampling.options import SampledIds
from gptmesh.steps.binding import BoundModel
from gptmesh.steps.decode import State, decode, init_state, prefill, rearrange, with_types

# Lengths are rounded up to this, since XLA compiles again for each length that it meets.
_LENGTH_UNIT = 32


class _Rows(NamedTuple):
    n_steps: tf.Tensor
    tokens: tf.Tensor  # [batch, prompt + max_tokens]
    lengths: tf.Tensor
    starts: tf.Tensor  # Where each row's context begins.
    done: tf.Tensor


def generate(
    model: BoundModel,
    prompts: tf.Tensor,
    lengths: tf.Tensor,
    options: Mapping[str, tf.Tensor],
    ids: SampledIds,
) -> dict[str, tf.Tensor]:
    """Continues the first `lengths` of each row of `prompts`.

    Gives the new `tokens` [batch, max_tokens], padded with end-of-text, and their `lengths`.
    """
    n_ctx, padding = model.config.n_ctx, model.config.eos_id or 0
    batch, max_tokens = sizes(prompts)[0], options["max_tokens"]
    prompts, lengths = map(model.pad_rows, (prompts, lengths))
    tokens = tf.pad(prompts, [[0, 0], [0, max_tokens + 1]])
    numbers, columns = map(tf.range, sizes(tokens))
    # An empty prompt is a lone start token, as at the start of a document.
    tokens = tf.where(columns < lengths[:, None], tokens, tf.where(columns > 0, padding, ids.start))
    lengths = tf.maximum(lengths, 1)
    n_slots = sizes(tokens)[0] // model.mesh.shards("batch")
    slots = numbers % tf.maximum(n_slots, 1)
    eos_ids = tf.constant(
        [*ids.eos, -1]
    )  # -1 matches no token, and keeps the list from being empty.

    def unfinished(rows: _Rows) -> tf.Tensor:
        return (rows.n_steps < max_tokens) & ~tf.reduce_all(rows.done)

    def contexts_fit(rows: _Rows, _: State) -> tf.Tensor:
        return unfinished(rows) & tf.reduce_all(rows.done | (rows.lengths - rows.starts <= n_ctx))

    def add_token(rows: _Rows, state: State) -> tuple[_Rows, State]:
        newest = tf.gather(rows.tokens, rows.lengths - 1, batch_dims=1)
        positions = tf.minimum(rows.lengths - rows.starts, n_ctx) - 1
        logits, state = decode(model, state, newest, positions)
        seen = tf.where(columns < rows.lengths[:, None], rows.tokens, -1)
        kernels, head = model.mesh.kernels, model.decoder.head
        [token] = sample(kernels, logits, seen, rows.n_steps, numbers, options, head, ids)
        done = rows.done | tf.reduce_any(tf.equal(token[:, None], eos_ids), 1)
        end = tf.stack([numbers, rows.lengths], 1)
        tokens = tf.tensor_scatter_nd_update(rows.tokens, end, tf.where(done, padding, token))
        lengths = rows.lengths + tf.where(done, 0, 1)
        return _Rows(rows.n_steps + 1, tokens, lengths, rows.starts, done), state

    def fill_contexts(rows: _Rows) -> tuple[_Rows]:
        full = rows.lengths - rows.starts > n_ctx
        rows = rows._replace(starts=tf.where(full, rows.lengths - (n_ctx + 1) // 2, rows.starts))
        used = rows.lengths - rows.starts
        width, capacity = (
            tf.minimum(size + -size % _LENGTH_UNIT, n_ctx)
            for size in (tf.reduce_max(used), tf.reduce_max(used) + max_tokens - rows.n_steps - 1)
        )
        contexts = _windows(rows.tokens, rows.starts, width)
        if ids.bos is not None:
            has_bos = tf.equal(rows.tokens[:, :1], ids.bos)
            contexts = tf.where(has_bos & (tf.range(width) < 1), ids.bos, contexts)
        state = init_state(model, n_slots, width)
        state = prefill(model, state, slots, contexts, used - 1, tf.constant(0))
        state = with_types(model, rearrange(model, state, slots, capacity))
        return _while(contexts_fit, add_token, rows, state)[:1]

    first = _Rows(tf.constant(0), tokens, lengths, tf.maximum(lengths - n_ctx, 0), numbers >= batch)
    [last] = _while(unfinished, fill_contexts, first)
    return {
        "tokens": _windows(last.tokens, lengths, max_tokens)[:batch],
        "lengths": (last.lengths - lengths)[:batch],
    }


def _windows(tokens: tf.Tensor, starts: tf.Tensor, width: tf.Tensor) -> tf.Tensor:
    columns = tf.minimum(starts[:, None] + tf.range(width), sizes(tokens)[1] - 1)
    return tf.gather(tokens, columns, batch_dims=1)


def _shaped_like(x: tf.Tensor, was: tf.Tensor) -> tf.Tensor:
    return x if x.shape.is_subtype_of(was.shape) else tf.ensure_shape(x, was.shape)


def _while(condition: Callable[..., tf.Tensor], body: Callable[..., Any], *state: Any) -> Any:
    def keeping_shapes(*old: Any) -> Any:
        return tf.nest.map_structure(_shaped_like, tuple(body(*old)), state)

    # With `back_prop`, building an inner loop adds a list for each of its tensors.
    return tf.compat.v1.while_loop(
        condition, keeping_shapes, state, parallel_iterations=1, back_prop=False
    )
