"""The steps that read whole rows without training. Each takes [batch, sequence] of any size."""

import dataclasses

from gptmesh import ops
from gptmesh.mesh.program import Program
from gptmesh.mesh.random import Noise
from gptmesh.mesh.shim import mtf, tf
from gptmesh.model.scope import Scope
from gptmesh.objectives import objective_of
from gptmesh.runtime import sizes
from gptmesh.steps.binding import BoundModel
from gptmesh.steps.rows import Rows


def logits(model: BoundModel, tokens: tf.Tensor, dropout_key: tf.Tensor | None = None) -> tf.Tensor:
    """[batch, sequence, n_vocab]."""
    program, scope = model.begin()
    hidden = _hidden(model, program, scope, Rows(tokens), dropout_key)
    projected = ops.project(hidden, model.decoder.output_table.read(scope, hidden))
    whole = program.lower().export_to_tf_tensor(projected)
    return model.decoder.head.capped(whole[: sizes(tokens)[0], :, : model.n_vocab])


def score(model: BoundModel, rows: Rows, n_ids: int | None = None) -> dict[str, tf.Tensor]:
    """`nll`, `correct` and `mean_logit` [batch, sequence], zero where a label is -1.

    With `n_ids`, the softmax is over that many alone.
    """
    program, scope = model.begin()
    labels = model.take_rows(program, model.pad_rows(rows.labels, -1))
    hidden = _hidden(model, program, scope, rows)
    table = model.decoder.output_table.read(scope, hidden)
    head = model.decoder.head._replace(n_vocab=n_ids or model.n_vocab)
    scores = ops.token_scores(hidden, table, labels, head)._asdict()
    lowering, n_rows = program.lower(), sizes(rows.tokens)[0]
    return {name: lowering.export_to_tf_tensor(x)[:n_rows] for name, x in scores.items()}


def objective_sums(model: BoundModel, rows: Rows) -> dict[str, tf.Tensor]:
    """For an objective with its own validation: its metrics' sums, and the count of its unit."""
    objective, n_ids = objective_of(model.config), model.n_reference_ids or model.n_vocab
    shared = rows._replace(labels=tf.where(rows.labels < n_ids, rows.labels, -1))
    nll, reference_nll = (x and score(x, shared, n_ids)["nll"] for x in (model, model.reference))
    sums = objective.validation_sums(nll, reference_nll, rows.labels, rows.examples)
    count = tf.math.count_nonzero(objective.counted(rows.labels, rows.examples))
    return dict(zip(objective.metrics, sums, strict=True)) | {objective.unit: count}


def _hidden(
    model: BoundModel, program: Program, scope: Scope, rows: Rows, key: tf.Tensor | None = None
) -> mtf.Tensor:
    ids = model.pad_rows(rows.tokens)
    tokens = model.take_tokens(program, ids)
    if rows.positions is not None:
        positions, examples = (
            model.take_rows(program, model.pad_rows(x))
            for x in (rows.plain_positions, rows.examples)
        )
        tokens = tokens._replace(positions=positions, documents=examples)
    if key is not None:
        numbers = model.take_rows(program, tf.range(sizes(ids)[0]))
        noise = Noise(program.take(key), {"batch": numbers, "sequence": tokens.indices})
        scope = dataclasses.replace(scope, noise=noise)
    return model.decoder(tokens, scope)
