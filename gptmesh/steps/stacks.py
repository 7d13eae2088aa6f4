"""Training equal blocks in a loop: their weights go in stacked, and their gradients come out so."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from gptmesh.mesh.layer_loop import Layer, Stack, Stacked, loop_over_layers
from gptmesh.mesh.pending import partial_sum, pending_parts
from gptmesh.mesh.program import Program
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.xla import in_xla_engine, to_float32
from gptmesh.model.objective import Prediction
from gptmesh.model.stages import stacks_of
from gptmesh.steps.binding import BoundModel


class StackedModel:
    """A model in a training step's mesh graph. Only the `xla` engine stacks anything.

    A stack is known by its first layer's name. With `summed_along`, gradients are summed over the
    replicas inside the loop, as in `Stacked`.
    """

    def __init__(
        self,
        bound: BoundModel,
        program: Program,
        summed_along: Mapping[str, int | None] | None = None,
    ) -> None:
        self.bound, self._summed_along, scope = bound, summed_along, bound.scope_in(program)
        self._members = stacks_of(bound.decoder, bound.stages) if in_xla_engine() else {}
        self._stacks = {
            name: program.take_slices(
                [self._stack(names)], [("passes", len(names)), *bound.stored_dims(name)]
            )
            for name, names in self._members.items()
        }
        self.scope = dataclasses.replace(scope, repeat=self._repeat if self._stacks else None)

    @property
    def trained(self) -> dict[str, mtf.Tensor]:
        """What to take gradients by: each trained weight that is in no stack, and each stack."""
        later = {name for names in self._members.values() for name in names[1:]}
        names = (name for name in self.bound.trainable_names if name not in later)
        return {name: self._stacks.get(name) or self.scope.weights[name] for name in names}

    def predict(self, hidden: mtf.Tensor) -> tuple[Prediction, mtf.Tensor]:
        """Also gives the tensor that the output table's gradient belongs to."""
        decoder = self.bound.decoder
        table, trained = decoder.output_table.read_to_train(self.scope, hidden)
        return Prediction(hidden, table, decoder.head, decoder.output_table.trained_ids), trained

    def stacked(self, names: Sequence[str]) -> Stacked:
        trained = [name for name in names if self.bound.decoder.weight_specs[name].trainable]
        return Stacked({name: self._stacks[name] for name in names}, trained, self._summed_along)

    def is_summed(self, name: str) -> bool:
        return self._summed_along is not None and any(name in x for x in self._members.values())

    def unstacked(self, gradients: Mapping[str, Any]) -> dict[str, Any]:
        """From the lowered gradients of `trained`, each weight's. Sums stay pending."""
        found = dict(gradients)
        for name in filter(self._members.__contains__, gradients):
            [stack], axes = pending_parts(gradients[name])
            for index, member in enumerate(self._members[name]):
                found[member] = partial_sum(self.bound.mesh, [stack[index]], axes)
        return {name: found[name] for name in self.bound.trainable_names}

    def _stack(self, names: Sequence[str]) -> Stack:
        """Unless the weights are held stacked, this is a copy for the step."""
        model = self.bound
        if names[0] in model.held_stacks:
            return model.held_stacks[names[0]]()
        is_cast = model.decoder.weight_specs[names[0]].is_only_multiplied
        dtype = model.config.activation_dtype if is_cast else tf.float32
        stack = tf.stack([tf.cast(model.slices[name][0], dtype) for name in names])
        return Stack([stack], stack.shape, to_float32)

    def _repeat(self, layer: Layer, x: mtf.Tensor, names: Sequence[str]) -> mtf.Tensor:
        return loop_over_layers(layer, x, self.stacked(names))
