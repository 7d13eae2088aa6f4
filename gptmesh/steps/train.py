"""One training step: microbatches through the model, then the optimizer."""

import dataclasses
import functools
from typing import NamedTuple

from gptmesh.errors import InputError
from gptmesh.mesh.dimensions import indices
from gptmesh.mesh.gradients import OverlappedSums, sum_gradients
from gptmesh.mesh.kernel import wait_for
from gptmesh.mesh.microbatches import sum_over_microbatches
from gptmesh.mesh.pending import finish_sums
from gptmesh.mesh.program import slices_of
from gptmesh.mesh.random import Noise, make_key
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.variables import VariableStore
from gptmesh.model.cost import count_microbatches
from gptmesh.model.objectives import Microbatch, Model, Objective
from gptmesh.optim.combination import combine
from gptmesh.optim.optimizer import Optimizer
from gptmesh.optim.slots import scatter_axis
from gptmesh.steps.binding import BoundModel, host_device, number_examples, plain_positions


class Rows(NamedTuple):
    """This process's rows of a batch: each is int32 [rows, n_ctx]."""

    tokens: tf.Tensor
    labels: tf.Tensor
    positions: tf.Tensor | None = None  # If examples are packed: 0 begins one.


def train_step(
    bound: BoundModel, store: VariableStore, objective: Objective, rows: Rows
) -> tuple[tf.Operation, dict[str, tf.Tensor]]:
    """The operation that takes a step, and that step's figures."""
    global_step = tf.compat.v1.train.get_or_create_global_step()
    step = tf.identity(global_step)
    optimizer = Optimizer(bound.config, store, bound.mesh)
    means, gradients = loss_and_gradients(bound, objective, rows, step, optimizer.loss_scale)
    update = optimizer.apply(gradients, means["loss"], step)
    with tf.control_dependencies([update.operation]):
        train_op = global_step.assign(step + 1).op
    return train_op, {"step": step + 1, **means, **update.figures}


def loss_and_gradients(
    bound: BoundModel, objective: Objective, rows: Rows, step: tf.Tensor, loss_scale: tf.Tensor
) -> tuple[dict[str, tf.Tensor], dict[str, list[tf.Tensor]]]:
    """The objective's mean figures, and each device's slice of each scaled gradient."""
    config, (tokens, labels, positions) = bound.config, rows
    if positions is None and objective.needs_examples:
        raise InputError(f'the "objective" {config.objective} needs `positions` in its features.')
    program, scope = bound.begin()
    frozen = bound.reference
    reference = Model(frozen.decoder, frozen.scope_in(program)) if frozen else None
    dims = [
        mtf.Dimension("batch", config.train_batch_size),
        mtf.Dimension("sequence", config.n_ctx),
    ]
    examples = None if positions is None else number_examples(positions)
    if positions is None:
        positions = tf.range(config.n_ctx) + tf.zeros_like(tokens)
    else:
        positions = plain_positions(positions)
    columns = [x for x in (tokens, positions, labels, examples) if x is not None]
    # The count is known before the loop, so microbatches add up to the mean with no more scaling.
    counted = objective.counted(labels, examples)
    count = tf.maximum(
        bound.mesh.sum_over_rows(tf.math.count_nonzero(counted, dtype=tf.float32)), 1.0
    )
    if (n_microbatches := count_microbatches(config)) > 1:
        # So the loop's collectives come after that one, in every rank.
        columns = [wait_for(x, [count]) for x in columns]
    batch = [program.take_own_rows(x, dims) for x in columns]
    weight, scale = program.take(loss_scale / count), program.take(loss_scale)
    drops = config.embed_dropout or config.attn_dropout or config.res_dropout or config.lora_dropout
    key = program.take(
        make_key(tf.constant(config.seed, tf.int64), step) if drops else tf.constant(0)
    )

    def microbatch(row_numbers: mtf.Tensor, *parts: mtf.Tensor) -> list[mtf.Tensor]:
        balance = scale * (config.moe_params.moe_loss_coef / config.train_batch_size)
        own = dataclasses.replace(scope, noise=Noise(key, {"batch": row_numbers}), balance=balance)
        part = Microbatch(indices(program.mesh, dims[1]), *parts)
        return objective.sums_and_gradients(Model(bound.decoder, own), reference, part, weight)

    inputs = [indices(program.mesh, dims[0]), *batch]
    mesh, names = bound.mesh, bound.decoder.trainable_names
    is_combined = config.gradient_combination != "mean"
    # FSDP sends each gradient as it is made, and other combinations need all of them first.
    overlaps = mesh.replicas_span_processes and not (is_combined or config.fetches_weights)
    results = sum_over_microbatches(
        microbatch, inputs, n_microbatches, host_device(config, mesh), overlaps
    )
    terms = dict(zip([*objective.figures, *names], results, strict=True))
    sums = {name: functools.reduce(mtf.add, terms.pop(name)) for name in objective.figures}
    axes = {name: scatter_axis(config, bound.decoder.weight_specs[name]) for name in names}
    own_counted = program.take_own_rows(counted, dims) if is_combined else None
    overlapped = OverlappedSums(mesh, terms, axes) if overlaps else None
    lowering = program.lower()
    if overlapped:
        gradients = overlapped.slices
    else:
        pending = {name: lowering.tensors[x] for name, [x] in terms.items()}
        if is_combined:
            by_device = slices_of(lowering, own_counted)
            pending = combine(config, mesh, pending, by_device, count, loss_scale)
        gradients = sum_gradients(mesh, pending, axes)
    totals = finish_sums(mesh, {name: lowering.tensors[x] for name, x in sums.items()})
    return {name: x[0] / count for name, x in totals.items()}, {n: gradients[n] for n in names}
