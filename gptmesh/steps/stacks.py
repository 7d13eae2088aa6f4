"""Training equal blocks in a loop: their weights go in stacked, and their gradients come out so."""

from collections.abc import Mapping, Sequence
from typing import Any

from gptmesh.mesh.layer_loop import Layer, Stack, Stacked, loop_over_layers
from gptmesh.mesh.pending import partial_sum, pending_parts
from gptmesh.mesh.program import Program
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.xla import in_xla_engine, to_float32
from gptmesh.model.scope import Repeat
from gptmesh.steps.binding import BoundModel


class Stacks:
    """Each is known by its first layer's name. Only the `xla` engine has any.

    With `summed_along`, gradients are summed over the replicas inside the loop, as in `Stacked`.
    """

    def __init__(
        self,
        model: BoundModel,
        program: Program,
        summed_along: Mapping[str, int | None] | None = None,
    ) -> None:
        self._model, self._summed_along = model, summed_along
        self._members = model.decoder.stacks if in_xla_engine() else {}
        self.tensors = {
            name: program.take_slices(
                [self._stack(names)], [("layers", len(names)), *model.stored_dims(name)]
            )
            for name, names in self._members.items()
        }
        self.repeat: Repeat | None = self._repeat if self.tensors else None

    def trained(self, weights: Mapping[str, mtf.Tensor]) -> dict[str, mtf.Tensor]:
        """What to take gradients by: each trained weight that is in no stack, and each stack."""
        later = {name for names in self._members.values() for name in names[1:]}
        names = (name for name in self._model.decoder.trainable_names if name not in later)
        return {name: self.tensors.get(name) or weights[name] for name in names}

    def is_summed(self, name: str) -> bool:
        return self._summed_along is not None and any(name in x for x in self._members.values())

    def unstacked(self, gradients: Mapping[str, Any]) -> dict[str, Any]:
        """From the lowered gradients of `trained`, each weight's. Sums stay pending."""
        found = dict(gradients)
        for name in filter(self._members.__contains__, gradients):
            [stack], axes = pending_parts(gradients[name])
            for index, member in enumerate(self._members[name]):
                found[member] = partial_sum(self._model.mesh, [stack[index]], axes)
        return {name: found[name] for name in self._model.decoder.trainable_names}

    def _stack(self, names: Sequence[str]) -> Stack:
        """Unless the weights are held stacked, this is a copy for the step."""
        model = self._model
        if names[0] in model.held_stacks:
            return model.held_stacks[names[0]]()
        is_cast = model.decoder.weight_specs[names[0]].is_only_multiplied
        dtype = model.config.activation_dtype if is_cast else tf.float32
        stack = tf.stack([tf.cast(model.slices[name][0], dtype) for name in names])
        return Stack([stack], stack.shape, to_float32)

    def _repeat(self, layer: Layer, x: mtf.Tensor, names: Sequence[str]) -> mtf.Tensor:
        trained = [name for name in names if self._model.decoder.weight_specs[name].trainable]
        tensors = {name: self.tensors[name] for name in names}
        return loop_over_layers(layer, x, Stacked(tensors, trained, self._summed_along))
