"""Ways other than the mean to combine the gradients of data-parallel replicas.

Each scales a replica's gradients, and leaves their sum pending.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from gptmesh.config import Config
from gptmesh.errors import InputError
from gptmesh.mesh.pending import finish_sums, partial_sum, pending_parts, split_axes
from gptmesh.mesh.placement import PlacementMesh
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.variables import group_of
from gptmesh.model.decoder import decoder_of
from gptmesh.model.weights import weight_specs
from gptmesh.optim.optimizer import clipping_factor
from gptmesh.optim.parameter import PerDevice

logger = logging.getLogger(__name__)


def combine(
    config: Config,
    mesh: PlacementMesh,
    gradients: Mapping[str, Any],
    counted: PerDevice,
    n_scored: tf.Tensor,
    loss_scale: tf.Tensor,
) -> dict[str, Any]:
    """Rescales each replica's gradients of the mean loss over `n_scored` tokens."""
    replicas = _Replicas(config, mesh)
    logger.info(
        'With "gradient_combination" %s, results depend on the number of replicas, which is %d.',
        config.gradient_combination,
        replicas.count,
    )
    own = replicas.own_gradients(gradients)
    # A replica's gradient is that of the mean over its own tokens.
    counts = replicas.count_scored(counted)
    factors = mesh.on_each_device(lambda i: n_scored / tf.maximum(counts[i], 1.0))
    if limit := config.replica_clipping:
        norms = replicas.norms(own)
        factors = mesh.on_each_device(
            lambda i: factors[i] * clipping_factor(norms[i] * factors[i] / loss_scale, limit)
        )
    if config.gradient_combination == "weighted":
        shares = replicas.own_entry([_shares(config)] * len(mesh.devices))
        factors = replicas.scale(factors, shares)
    own = {name: replicas.scale(x, factors) for name, x in own.items()}
    if config.gradient_combination == "adasum" and replicas.count > 1:
        grams = replicas.inner_products(own)
        mixes = replicas.own_entry(mesh.on_each_device(lambda i: _adasum_mixes(grams[i])))
        by_weight = zip(*mesh.on_each_device(lambda i: tf.unstack(mixes[i])), strict=True)
        own = {k: replicas.scale(own[k], mix) for k, mix in zip(own, by_weight, strict=True)}
    return {name: partial_sum(mesh, x, replicas.axes) for name, x in own.items()}


def _shares(config: Config) -> list[float]:
    count = config.shards("batch")
    weights = config.replica_weights or (1.0,) * count
    if len(weights) != count:
        raise InputError(
            f'{config.source}: "replica_weights" has {len(weights)} numbers, but the layout has '
            f'{count} replicas. Give one for each, or split "batch" over an axis of {len(weights)}.'
        )
    relative = [weight / max(weights) for weight in weights]
    return [weight / sum(relative) for weight in relative]


def _adasum_mixes(gram: tf.Tensor) -> tf.Tensor:
    """From inner products [weight, replica, replica], each replica's factor [weight, replica].

    Neighbours merge in pairs until one is left. A merged gradient is a mix of the originals.
    """

    def dot(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.matmul(x, gram) * y, -1, keepdims=True)

    mixes = tf.eye(gram.shape[1], batch_shape=gram.shape[:1])
    while (count := mixes.shape[1]) > 1:
        a, b = mixes[:, : count - 1 : 2], mixes[:, 1::2]
        overlap = dot(a, b)
        merged = sum(x * (1 - tf.math.divide_no_nan(overlap, 2 * dot(x, x))) for x in (a, b))
        mixes = tf.concat([merged, mixes[:, count - count % 2 :]], 1)
    return mixes[:, 0]


class _Replicas:
    """Sums within each replica, which may itself be split over devices."""

    def __init__(self, config: Config, mesh: PlacementMesh) -> None:
        self._mesh, self._specs = mesh, weight_specs(config)
        self._blocks = {block.name for block in decoder_of(config).blocks}
        self.count, self.axes = mesh.shards("batch"), self._axes_of("batch")

    def own_gradients(self, gradients: Mapping[str, Any]) -> dict[str, PerDevice]:
        within = {}
        for name, gradient in gradients.items():
            slices, axes = pending_parts(gradient)
            assert set(self.axes) <= set(axes), f"the replicas' {name} were summed too early"
            within[name] = partial_sum(self._mesh, slices, sorted(set(axes) - set(self.axes)))
        return finish_sums(self._mesh, within)

    def count_scored(self, counted: PerDevice) -> PerDevice:
        mesh = self._mesh
        counts = mesh.on_each_device(lambda i: tf.math.count_nonzero(counted[i], dtype=tf.float32))
        total = mesh.allreduce(mesh.LaidOutTensor(counts), self._axes_of("sequence"), "SUM")
        return list(total.tensor_list)

    def norms(self, gradients: Mapping[str, PerDevice]) -> PerDevice:
        parts = {k: self._map(tf.nn.l2_loss, x) for k, x in gradients.items()}
        halves = self._totals(parts, of_all_stages=True)
        return self._map(lambda x: tf.sqrt(2 * tf.reduce_sum(x)), halves)

    def inner_products(self, gradients: Mapping[str, PerDevice]) -> PerDevice:
        """[weight, replica, replica]"""
        rows: dict[str, PerDevice] = {}
        last: PerDevice = []
        for name, gradient in gradients.items():
            with tf.control_dependencies(last):  # One weight's gradients are gathered at a time.
                flat = self._map(lambda x: tf.reshape(x, [1, -1]), gradient)
            rows[name] = last = self._map(
                lambda own, every: tf.matmul(own, every, transpose_b=True),
                flat,
                self._gather(flat, 0),
            )
        return self._gather(self._totals(rows), 1)

    def own_entry(self, values: Sequence[Any]) -> PerDevice:
        """Picks from [..., replica] the entry of each device's own replica."""
        numbers = [0] * len(values)
        if self.axes:
            numbers = self._mesh.laid_out_pcoord(*self.axes).tensor_list
        return self._map(lambda x, number: tf.gather(x, number, axis=-1), values, numbers)

    def scale(self, values: PerDevice, factors: Sequence[tf.Tensor]) -> PerDevice:
        return self._map(tf.multiply, values, factors)

    def _totals(self, parts: Mapping[str, PerDevice], of_all_stages: bool = False) -> PerDevice:
        """Sums a number of each weight over that weight's slices, and stacks them."""

        def axes(name: str) -> list[int]:
            stages = ["layers"] if of_all_stages and group_of(name) in self._blocks else []
            return self._axes_of(*dict(self._specs[name].dims), *stages)

        pending = {name: partial_sum(self._mesh, x, axes(name)) for name, x in parts.items()}
        return self._map(lambda *x: tf.stack(x), *finish_sums(self._mesh, pending).values())

    def _gather(self, values: PerDevice, axis: int) -> PerDevice:
        joined = self._mesh.allconcat(self._mesh.LaidOutTensor(values), *self.axes, axis)
        return list(joined.tensor_list)

    def _map(self, function: Any, *arguments: Sequence[Any]) -> PerDevice:
        return self._mesh.on_each_device(lambda i: function(*(x[i] for x in arguments)))

    def _axes_of(self, *names: str) -> list[int]:
        return split_axes(self._mesh, [mtf.Dimension(name, 1) for name in names])
