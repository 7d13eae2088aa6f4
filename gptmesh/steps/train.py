"""One training step: microbatches through the model, then the optimizer."""

import functools

from gptmesh.mesh.gradients import OverlappedSums, sum_gradients
from gptmesh.mesh.microbatches import sum_over_microbatches
from gptmesh.mesh.pending import finish_sums
from gptmesh.mesh.program import Program, slices_of
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.tiling import count_microbatches
from gptmesh.mesh.variables import VariableStore
from gptmesh.optim.combination import combine
from gptmesh.optim.optimizer import Optimizer
from gptmesh.optim.slots import scatter_axis
from gptmesh.steps.batch import Batch
from gptmesh.steps.binding import BoundModel, host_device
from gptmesh.steps.pipeline import sum_over_stages
from gptmesh.steps.rows import Rows
from gptmesh.steps.stacks import StackedModel


def train_step(
    bound: BoundModel, store: VariableStore, rows: Rows, step: tf.Tensor
) -> dict[str, tf.Tensor]:
    """The metrics of the step after `step` others. Computing its own "step" makes the update.

    `rows` are this process's.
    """
    optimizer = Optimizer(bound.config, store, bound.mesh)
    means, gradients = loss_and_gradients(bound, rows, step, optimizer.loss_scale)
    with tf.name_scope("optimizer"):
        update = optimizer.apply(gradients, means["loss"], step)
    with tf.control_dependencies([update.operation]):
        return {"step": step + 1, **means, **update.metrics}


def loss_and_gradients(
    bound: BoundModel, rows: Rows, step: tf.Tensor, loss_scale: tf.Tensor
) -> tuple[dict[str, tf.Tensor], dict[str, list[tf.Tensor]]]:
    """The objective's mean metrics, and each device's slice of each scaled gradient.

    In a pipeline, the gradients are named as the first stage's weights.
    """
    config, mesh, program = bound.config, bound.mesh, Program(bound.mesh)
    names = bound.trainable_names
    axes = {name: scatter_axis(config, bound.decoder.weight_specs[name]) for name in names}
    is_combined = config.gradient_combination != "mean"
    sums_late = is_combined or count_microbatches(config) > 1 or bound.stages
    model = StackedModel(bound, program, None if sums_late else axes)
    second = StackedModel(bound.reference, program) if bound.reference else None
    batch = Batch(bound, program, rows, step, loss_scale)
    # FSDP sends each gradient as it is made, and other combinations need all of them first.
    overlaps = mesh.replicas_span_processes and not (is_combined or config.fetches_weights)
    if bound.stages:
        terms = {name: [x] for name, x in sum_over_stages(batch, model, second).items()}
    else:
        terms = _sum_in_turn(batch, model, second, last_apart=overlaps)
    sums = {name: functools.reduce(mtf.add, terms.pop(name)) for name in batch.objective.metrics}
    own_counted = program.take_own_rows(batch.counted, batch.dims) if is_combined else None
    overlapped = OverlappedSums(mesh, terms, axes) if overlaps else None
    lowering = program.lower()
    if overlapped:
        gradients = overlapped.slices
    else:
        pending = model.unstacked({name: lowering.tensors[x] for name, [x] in terms.items()})
        if is_combined:
            by_device = slices_of(lowering, own_counted)
            pending = combine(config, mesh, pending, by_device, batch.count, loss_scale)
        left = {name: None if model.is_summed(name) else axis for name, axis in axes.items()}
        gradients = sum_gradients(mesh, pending, left)
    totals = finish_sums(mesh, {name: lowering.tensors[x] for name, x in sums.items()})
    # A product can join a program of kernels, and a quotient cannot.
    means = {name: x[0] * (1 / batch.count) for name, x in totals.items()}
    return means, {name: gradients[name] for name in names}


def _sum_in_turn(
    batch: Batch, model: StackedModel, second: StackedModel | None, last_apart: bool
) -> dict[str, list[mtf.Tensor]]:
    """The terms of each of the objective's metrics, and of each gradient of `model.trained`."""
    bound, weights = model.bound, model.trained

    def microbatch(*columns: mtf.Tensor) -> list[mtf.Tensor]:
        part = dict(zip(batch.columns, columns, strict=True))
        tokens, scope = batch.tokens(part), batch.for_training(model.scope, part)
        (prediction, table), operations = columns[0].graph.capture_operations(
            lambda: model.predict(bound.decoder(tokens, scope))
        )
        reference = (
            second.predict(second.bound.decoder(tokens, second.scope))[0] if second else None
        )
        sums, seeds = batch.loss(part, tokens, prediction, reference)
        ends = [prediction.hidden, table]
        return [*sums.values(), *mtf.gradients(ends, list(weights.values()), seeds, operations)]

    inputs, host = list(batch.columns.values()), host_device(bound.config, bound.mesh)
    results = sum_over_microbatches(
        microbatch, inputs, batch.n_microbatches, host, last_apart, batch.n_used
    )
    return dict(zip([*batch.objective.metrics, *weights], results, strict=True))
