"""One training step: microbatches through the model, then the optimizer."""

import dataclasses
import functools

from gptmesh.errors import InputError
from gptmesh.mesh.dimensions import indices
from gptmesh.mesh.gradients import OverlappedSums, sum_gradients
from gptmesh.mesh.microbatches import sum_over_microbatches
from gptmesh.mesh.pending import finish_sums
from gptmesh.mesh.program import Program, slices_of
from gptmesh.mesh.random import Noise, make_key
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.tiling import count_microbatches
from gptmesh.mesh.variables import VariableStore
from gptmesh.mesh.xla import wait_for
from gptmesh.model.decoder import Decoder
from gptmesh.model.objective import Microbatch, Prediction
from gptmesh.model.scope import Scope, Tokens
from gptmesh.objectives import objective_of
from gptmesh.optim.combination import combine
from gptmesh.optim.optimizer import Optimizer
from gptmesh.optim.slots import scatter_axis
from gptmesh.steps.binding import BoundModel, host_device
from gptmesh.steps.rows import Rows
from gptmesh.steps.stacks import Stacks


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
    """The objective's mean metrics, and each device's slice of each scaled gradient."""
    config, objective, labels, examples = (
        bound.config,
        objective_of(bound.config),
        rows.labels,
        rows.examples,
    )
    if examples is None and objective.data_shape:
        raise InputError(f'the "objective" {config.objective} needs `positions` in its features.')
    if rows.advantages is None and config.objective == "grpo":
        raise InputError('the "objective" grpo needs `advantages` in its features.')
    program, scope = bound.begin()
    mesh, names, n_microbatches = (
        bound.mesh,
        bound.decoder.trainable_names,
        count_microbatches(config),
    )
    is_combined = config.gradient_combination != "mean"
    axes = {name: scatter_axis(config, bound.decoder.weight_specs[name]) for name in names}
    stacks = Stacks(bound, program, None if is_combined or n_microbatches > 1 else axes)
    scope, weights = dataclasses.replace(scope, repeat=stacks.repeat), stacks.trained(scope.weights)
    second = bound.reference and _frozen_in(program, bound.reference)
    dims = [
        mtf.Dimension("batch", config.train_batch_size),
        mtf.Dimension("sequence", config.n_ctx),
    ]
    given = rows._replace(positions=rows.plain_positions)._asdict() | {"documents": examples}
    columns = {name: x for name, x in given.items() if x is not None}
    # The count is known before the loop, so microbatches add up to the mean with no more scaling.
    counted = objective.counted(labels, examples)
    count, n_used = _count(bound, counted)
    if n_microbatches > 1:
        # Every rank must run the count's all-reduce before the loop's collectives.
        columns = {name: wait_for(x, [count]) for name, x in columns.items()}
    batch = [program.take_own_rows(x, dims) for x in columns.values()]
    weight, scale = program.take(loss_scale / count), program.take(loss_scale)
    drops = config.embed_dropout or config.attn_dropout or config.res_dropout or config.lora_dropout
    key = program.take(
        make_key(tf.constant(config.seed, tf.int64), step) if drops else tf.constant(0)
    )

    def microbatch(row_numbers: mtf.Tensor, *parts: mtf.Tensor) -> list[mtf.Tensor]:
        """The sum of each of the objective's metrics, then each trainable weight's gradient."""
        part = dict(zip(columns, parts, strict=True))
        masks = {name: part.get(name) for name in ("documents", "last_readers")}
        tokens = Tokens(part["tokens"], part["positions"], indices(program.mesh, dims[1]), **masks)
        noise: Noise | None = Noise(key, {"batch": row_numbers})
        balance = config.moe_params.moe_loss_coef / config.train_batch_size
        if config.is_on_policy:  # Dropout would make it another model than the one that sampled.
            noise, balance = None, 0.0  # Balancing goes by rows, and these are partly padding.
        own = dataclasses.replace(scope, noise=noise, balance=scale * balance)
        (prediction, trained), operations = program.mesh.graph.capture_operations(
            lambda: _predict(bound.decoder, own, tokens)
        )
        reference = _predict(*second, tokens)[0] if second else None
        if reference and bound.n_reference_ids:
            reference = reference._replace(
                head=reference.head._replace(n_vocab=bound.n_reference_ids)
            )
        results = objective.loss(
            Microbatch(
                tokens, part["labels"], weight, prediction, reference, part.get("advantages")
            )
        )
        sums, seeds = results[: len(objective.metrics)], list(results[len(objective.metrics) :])
        ends = [prediction.hidden, trained]
        return [*sums, *mtf.gradients(ends, list(weights.values()), seeds, operations)]

    inputs = [indices(program.mesh, dims[0]), *batch]
    # FSDP sends each gradient as it is made, and other combinations need all of them first.
    overlaps = mesh.replicas_span_processes and not (is_combined or config.fetches_weights)
    results = sum_over_microbatches(
        microbatch, inputs, n_microbatches, host_device(config, mesh), overlaps, n_used
    )
    terms = dict(zip([*objective.metrics, *weights], results, strict=True))
    sums = {name: functools.reduce(mtf.add, terms.pop(name)) for name in objective.metrics}
    own_counted = program.take_own_rows(counted, dims) if is_combined else None
    overlapped = OverlappedSums(mesh, terms, axes) if overlaps else None
    lowering = program.lower()
    if overlapped:
        gradients = overlapped.slices
    else:
        pending = stacks.unstacked({name: lowering.tensors[x] for name, [x] in terms.items()})
        if is_combined:
            by_device = slices_of(lowering, own_counted)
            pending = combine(config, mesh, pending, by_device, count, loss_scale)
        left = {name: None if stacks.is_summed(name) else axis for name, axis in axes.items()}
        gradients = sum_gradients(mesh, pending, left)
    totals = finish_sums(mesh, {name: lowering.tensors[x] for name, x in sums.items()})
    # A product can join a program of kernels, and a quotient cannot.
    means = {name: x[0] * (1 / count) for name, x in totals.items()}
    return means, {name: gradients[name] for name in names}


def _count(bound: BoundModel, counted: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
    """How many are true in the whole batch and, for sampled answers, in how many microbatches."""
    config, mesh = bound.config, bound.mesh
    if not config.is_on_policy:
        total = mesh.sum_over_rows(tf.math.count_nonzero(counted, dtype=tf.float32))
        return tf.maximum(total, 1.0), None
    n_microbatches = count_microbatches(config)
    size = config.train_batch_size // config.shards("batch") // n_microbatches * config.n_ctx
    parts = tf.reshape(counted, [-1, n_microbatches, size])
    counts = mesh.sum_over_rows(tf.math.count_nonzero(parts, [0, 2], dtype=tf.float32))
    n_used = tf.reduce_max(tf.where(counts > 0, tf.range(n_microbatches) + 1, 0))
    return tf.maximum(tf.reduce_sum(counts), 1.0), n_used


def _frozen_in(program: Program, model: BoundModel) -> tuple[Decoder, Scope]:
    repeat = Stacks(model, program).repeat
    return model.decoder, dataclasses.replace(model.scope_in(program), repeat=repeat)


def _predict(decoder: Decoder, scope: Scope, tokens: Tokens) -> tuple[Prediction, mtf.Tensor]:
    """Also gives the tensor that the output table's gradient belongs to."""
    hidden = decoder(tokens, scope)
    table, trained = decoder.output_table.read_to_train(scope, hidden)
    return Prediction(hidden, table, decoder.head, decoder.output_table.trained_ids), trained
