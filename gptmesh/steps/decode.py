"""The steps of decoding, as functions from a state to the next.

The state has a row for each slot of the decoding engine, and what a row holds is the layers' own
affair. Where the layout splits the batch, each shard has equally many slots. A tensor [batch] that
names slots is split likewise, and counts them within the shard.
"""

import dataclasses
from collections.abc import Callable

from gptmesh import ops
from gptmesh.mesh.linked import scatter
from gptmesh.mesh.program import Lowering, Program, slices_of
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.xla import in_xla_engine
from gptmesh.model.layers.base import CACHED, StateSpec
from gptmesh.model.scope import Scope, Tokens
from gptmesh.runtime import sizes
from gptmesh.steps.binding import BoundModel

State = list[list[tf.Tensor]]  # For each device, its slice of each of the layers' tensors.


def state_types(model: BoundModel) -> list[tf.TensorSpec]:
    """Of one device's slices. The number of slots and the capacity are known only at run time."""

    def of(spec: StateSpec) -> tf.TensorSpec:
        own = model.mesh.slice_shape(mtf.Shape(spec.dims))
        shape = [None if dim == CACHED else n for dim, n in zip(spec.dims, own, strict=True)]
        return tf.TensorSpec([None, *shape], spec.dtype or model.config.activation_dtype)

    return list(map(of, _specs(model)))


def init_state(model: BoundModel, n_slots: tf.Tensor, capacity: tf.Tensor) -> State:
    """With `n_slots` in each shard, and room for `capacity` positions."""

    def zeros(of: tf.TensorSpec) -> tf.Tensor:
        return tf.zeros([n_slots, *(size or capacity for size in of.shape[1:])], of.dtype)

    return model.mesh.on_each_device(lambda _: list(map(zeros, state_types(model))))


def rearrange(model: BoundModel, state: State, sources: tf.Tensor, capacity: tf.Tensor) -> State:
    """A state whose slots are copies of `sources` [batch], with room for `capacity` positions."""
    own = _by_device(model, sources)

    def copy(x: tf.Tensor, spec: StateSpec, device: int) -> tf.Tensor:
        if CACHED in spec.dims:
            axis = 1 + spec.dims.index(CACHED)
            x = x[(*[slice(None)] * axis, slice(capacity))]
            missing = capacity - sizes(x)[axis]
            x = tf.pad(x, [[0, missing if i == axis else 0] for i in range(x.shape.rank)])
        return tf.gather(x, own[device])

    return _mapped(model, state, copy)


def prefill(
    model: BoundModel,
    state: State,
    slots: tf.Tensor,
    tokens: tf.Tensor,
    lengths: tf.Tensor,
    start: tf.Tensor,
) -> State:
    """Reads the first `lengths` of `tokens` [batch, sequence] into `slots`, from position `start`.

    A row whose slot is -1 only pads the batch. There are no logits: `decode` reads a prompt's last
    token, so that prompts which differ only there, or not at all, can share a state.
    """
    own = _by_device(model, slots)
    chosen = _mapped(model, state, lambda x, _, device: tf.gather(x, tf.maximum(own[device], 0)))
    program, scope = _begin(model, chosen, start + tf.zeros_like(slots), is_step=False)
    inputs = model.take_tokens(program, tokens, start)
    model.decoder(inputs._replace(lengths=model.take_rows(program, lengths)), scope)
    _, read = _lower(model, program, scope)

    def write(device: int) -> list[tf.Tensor]:
        slots, pairs = own[device], zip(state[device], read[device], strict=True)
        if in_xla_engine():  # A row that only pads is written past the end, and so nowhere.
            past = tf.int32.max - tf.range(sizes(slots)[0])
            return [scatter(x, tf.where(slots < 0, past, slots)[:, None], y) for x, y in pairs]
        real = tf.where(slots >= 0)
        return [scatter(x, tf.gather(slots, real), tf.gather(y, real[:, 0])) for x, y in pairs]

    return model.mesh.on_each_device(write)


def decode(
    model: BoundModel, state: State, tokens: tf.Tensor, positions: tf.Tensor
) -> tuple[tf.Tensor, State]:
    """Reads one token [batch] into each slot, at its position.

    Gives the output matmul's result [batch, 1, padded vocabulary], before any soft cap.
    """
    program, scope = _begin(model, state, positions, is_step=True)
    inputs = Tokens(*(model.take_column(program, x) for x in (tokens, positions)))
    hidden = model.decoder(inputs, scope)
    projected = ops.project(hidden, model.decoder.output_table.read(scope, hidden))
    lowering, state = _lower(model, program, scope)
    return lowering.export_to_tf_tensor(projected), state


def _specs(model: BoundModel) -> list[StateSpec]:
    return [spec for own in model.state_specs.values() for spec in own]


def _by_device(model: BoundModel, x: tf.Tensor) -> list[tf.Tensor]:
    return model.mesh.make_slices(x, mtf.Shape([("batch", model.mesh.size)]))


def _mapped(
    model: BoundModel, state: State, change: Callable[[tf.Tensor, StateSpec, int], tf.Tensor]
) -> State:
    def on_device(device: int) -> list[tf.Tensor]:
        pairs = zip(state[device], _specs(model), strict=True)
        return [change(x, spec, device) for x, spec in pairs]

    return model.mesh.on_each_device(on_device)


def _begin(
    model: BoundModel, state: State, positions: tf.Tensor, is_step: bool
) -> tuple[Program, Scope]:
    """A mesh graph with the state in it. A row at position 0 forgets what its slot held before."""
    own = _by_device(model, positions)

    def forget(x: tf.Tensor, spec: StateSpec, device: int) -> tf.Tensor:
        if CACHED not in spec.dims and not (is_step and spec.cleared_by_step):
            goes_on = tf.reshape(own[device] > 0, [-1, *[1] * len(spec.dims)])
            x = tf.where(goes_on, x, tf.zeros([], x.dtype))
        return x

    program, scope = model.begin()
    tensors = zip(*with_types(model, _mapped(model, state, forget)), strict=True)
    batch = ("batch", model.mesh.size)
    states = {
        key: [program.take_slices(list(next(tensors)), [batch, *spec.dims]) for spec in specs]
        for key, specs in model.state_specs.items()
    }
    return program, dataclasses.replace(scope, states=dict(states))


def _lower(model: BoundModel, program: Program, scope: Scope) -> tuple[Lowering, State]:
    assert scope.states is not None
    tensors = [x for own in scope.states.values() for x in own]
    lowering = program.lower(kept=tensors)
    slices = [slices_of(lowering, x) for x in tensors]
    return lowering, model.mesh.on_each_device(lambda device: [x[device] for x in slices])


def with_types(model: BoundModel, state: State) -> State:
    """The state with exactly the static shapes of `state_types`. Usually this adds no node."""
    types = state_types(model)

    def typed(x: tf.Tensor, of: tf.TensorSpec) -> tf.Tensor:
        if x.shape.as_list() == of.shape.as_list():
            return x
        return tf.compat.v1.placeholder_with_default(x, of.shape)

    return model.mesh.on_each_device(lambda device: list(map(typed, state[device], types)))
