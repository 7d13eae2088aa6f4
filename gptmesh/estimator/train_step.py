"""One training step: microbatches through the model, then the optimizer."""

import functools

from gptmesh.mesh.dimensions import indices
from gptmesh.mesh.microbatches import sum_over_microbatches
from gptmesh.mesh.pending import settle
from gptmesh.mesh.program import slices_of
from gptmesh.mesh.random import make_key
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.variables import VariableStore
from gptmesh.model.binding import BoundModel
from gptmesh.model.cost import count_microbatches
from gptmesh.model.objective import forward_and_backward
from gptmesh.model.weights import weight_specs
from gptmesh.optim.combination import combine
from gptmesh.optim.memory import host_device
from gptmesh.optim.optimizer import Optimizer


def train_step(
    bound: BoundModel, store: VariableStore, tokens: tf.Tensor, labels: tf.Tensor
) -> tuple[tf.Operation, dict[str, tf.Tensor]]:
    """The operation that takes a step, and that step's figures."""
    global_step = tf.compat.v1.train.get_or_create_global_step()
    step = tf.identity(global_step)
    optimizer = Optimizer(bound.config, store, bound.mesh)
    loss, gradients = loss_and_gradients(bound, tokens, labels, step, optimizer.loss_scale)
    update = optimizer.apply(gradients, loss, step)
    with tf.control_dependencies([update.operation]):
        train_op = global_step.assign(step + 1).op
    return train_op, {"step": step + 1, "loss": loss, **update.figures}


def loss_and_gradients(
    bound: BoundModel, tokens: tf.Tensor, labels: tf.Tensor, step: tf.Tensor, loss_scale: tf.Tensor
) -> tuple[tf.Tensor, dict[str, list[tf.Tensor]]]:
    """The mean loss per scored token, and each device's slice of each scaled gradient."""
    config = bound.config
    program, model = bound.begin()
    dims = [
        mtf.Dimension("batch", config.train_batch_size),
        mtf.Dimension("sequence", config.n_ctx),
    ]
    positions = tf.range(config.n_ctx) + tf.zeros_like(tokens)
    batch = [program.take_own_rows(x, dims) for x in (tokens, positions, labels)]
    # The count is known before the loop, so microbatches add up to the mean with no more scaling.
    n_scored = tf.maximum(
        bound.mesh.sum_over_rows(tf.math.count_nonzero(labels >= 0, dtype=tf.float32)), 1.0
    )
    weight = program.take(loss_scale / n_scored)
    drops = config.embed_dropout or config.attn_dropout or config.res_dropout
    key = program.take(
        make_key(tf.constant(config.seed, tf.int64), step) if drops else tf.constant(0)
    )
    names = [name for name, spec in weight_specs(config).items() if spec.trainable]

    microbatch = functools.partial(
        forward_and_backward, model, names, key, program.take(loss_scale), weight
    )
    inputs = [*batch, indices(program.mesh, dims[0])]
    host = host_device(config, bound.mesh)
    total, *sums = sum_over_microbatches(microbatch, inputs, count_microbatches(config), host)
    lowering = program.lower()
    gradients = {name: lowering.tensors[x] for name, x in zip(names, sums, strict=True)}
    if config.gradient_combination != "mean":
        own_labels = slices_of(lowering, batch[2])
        gradients = combine(config, bound.mesh, gradients, own_labels, n_scored, loss_scale)
    slices = settle(bound.mesh, {"loss": lowering.tensors[total]} | gradients)
    return slices.pop("loss")[0] / n_scored, slices
