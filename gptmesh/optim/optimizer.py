"""From gradients to new weights: clip, skip what is not finite, update."""

import collections
from collections.abc import Mapping
from typing import NamedTuple

from gptmesh.config import Config
from gptmesh.mesh.placement import PlacementMesh
from gptmesh.mesh.variables import VariableStore, group_of
from gptmesh.model.weights import weight_specs
from gptmesh.optim import adamw, guard
from gptmesh.optim.clipping import clipping_factor
from gptmesh.optim.norms import squared_norms
from gptmesh.optim.schedule import learning_rate
from gptmesh.runtime import tf


class Update(NamedTuple):
    operation: tf.Operation
    figures: dict[str, tf.Tensor]


class Optimizer:
    def __init__(self, config: Config, store: VariableStore, mesh: PlacementMesh) -> None:
        self._config, self._mesh = config, mesh
        self._specs = {name: spec for name, spec in weight_specs(config).items() if spec.trainable}
        self._variables = {
            name: [
                store.get(part, spec.dims, mesh)
                for part in (name, *(f"{name}/{slot}" for slot in adamw.SLOTS))
            ]
            for name, spec in self._specs.items()
        }
        self._guard = {
            name: store.get(name, (), mesh).slices[0].variable for name in guard.INITIAL_STATE
        }
        self._state = {name: variable.value() for name, variable in self._guard.items()}

    @property
    def loss_scale(self) -> tf.Tensor:
        """What the loss is to be multiplied by before its gradients are taken."""
        return guard.loss_scale(self._config, self._state)

    def apply(
        self, gradients: Mapping[str, list[tf.Tensor]], loss: tf.Tensor, step: tf.Tensor
    ) -> Update:
        """Takes each device's slice of each gradient.

        Every write depends on the global norm, and so waits until the backward pass has read all
        the weights that it needs.
        """
        config, scale = self._config, self.loss_scale
        owned = {name: parts[0].owned(gradients[name]) for name, parts in self._variables.items()}
        squares = squared_norms(self._mesh, {self._variables[k][0]: x for k, x in owned.items()})
        norm = tf.sqrt(tf.reduce_sum(squares)) / scale
        finite = tf.math.is_finite(norm) & tf.math.is_finite(loss)
        rate, clip = learning_rate(config, step), clipping_factor(norm, config.gradient_clipping)
        skipped = tf.cast(self._state["guard/skipped_steps"], tf.float64)
        n_updates = tf.cast(step, tf.float64) + 1 - skipped
        writes = self._update(
            owned, adamw.coefficients(config, rate, clip / scale, n_updates), finite
        )
        state = guard.next_state(config, self._state, finite)
        with tf.control_dependencies(writes):
            writes = [self._guard[name].assign(value) for name, value in state.items()]
        figures = {
            "lr": rate,
            "grad_norm": norm,
            "clipped": clip < 1,
            "skipped_steps": state["guard/skipped_steps"],
            "skipped_in_a_row": state["guard/skipped_in_a_row"],
        }
        if config.precision == "float16":
            figures["loss_scale"] = scale
        if config.log_grads:
            norms = tf.unstack(tf.sqrt(squares) / scale)
            figures |= {f"grad_norm/{name}": x for name, x in zip(owned, norms, strict=True)}
        return Update(tf.group(writes), figures)

    def _update(
        self, gradients: Mapping[str, list[tf.Tensor]], step: tf.Tensor, apply: tf.Tensor
    ) -> list[tf.Tensor]:
        calls = collections.defaultdict(list)
        for name, variables in self._variables.items():
            for gradient, *parts in zip(
                gradients[name], *(v.slices for v in variables), strict=True
            ):
                arguments = (gradient, *(part.variable for part in parts))
                calls[group_of(name), parts[0].owner].append((arguments, self._specs[name].decays))
        writes = []
        for (_, owner), members in calls.items():
            slices, decays = zip(*members, strict=True)
            with tf.device(self._mesh.devices[owner]):
                writes.append(adamw.update(self._config, step, apply, slices, decays))
        return writes
