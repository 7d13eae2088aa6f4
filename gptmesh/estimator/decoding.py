"""The decoding engine's `Device`, on a TensorFlow session."""

import dataclasses
import functools
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gptmesh.estimator.runner import Runner
from gptmesh.mesh.packed import Packed
from gptmesh.runtime import tf
from gptmesh.sampling.engine import Rounding, Step
from gptmesh.sampling.filters import sample
from gptmesh.sampling.options import OPTION_TYPES, SampledIds, SamplingOptions
from gptmesh.steps import decode as steps
from gptmesh.steps.binding import BoundModel, host_device

EXAMPLE_STEP = Step._make(np.zeros([0] * rank, np.int32) for rank in (1, 1, 1, 1, 2))


def as_arrays(options: SamplingOptions) -> dict[str, np.ndarray]:
    return {name: np.array(getattr(options, name), dtype) for name, dtype in OPTION_TYPES.items()}


def next_tokens(
    model: BoundModel,
    state: steps.State,
    ids: SampledIds,
    step: Step,
    options: Mapping[str, tf.Tensor],
    logprobs: tf.Tensor,
) -> tuple[list[tf.Tensor], steps.State]:
    """What `Device.decode` gives, and the new state."""
    logits, state = steps.decode(model, state, step.tokens, step.positions)
    inputs = logits, step.seen, step.n_sampled, step.numbers, options
    return sample(model.mesh.kernels, *inputs, model.decoder.head, ids, logprobs), state


class _Staged:
    """A list of tensors for each device, which stays there from one run to the next.

    One node gives a whole list, without a copy. A run that takes it is the tensors' only owner, and
    so can update them in place, where the value of a variable would be copied first.
    """

    def __init__(self, devices: Sequence[str], types: Sequence[Any]) -> None:
        self._types = types
        self._areas = [(device, uuid.uuid4().hex) for device in devices]
        # A scalar comes first, since a model may have no state and a list cannot be empty.
        self._dtypes = [tf.float32, *(x.dtype for x in types)]

    def put(self, lists: Sequence[Sequence[tf.Tensor]]) -> tf.Operation:
        values = ({"values": [0.0, *own]} for own in lists)
        return tf.group(self._on_each(tf.raw_ops.Stage, *values))

    def clear(self) -> tf.Operation:
        return tf.group(self._on_each(tf.raw_ops.StageClear))

    def get(self, take: bool) -> list[list[tf.Tensor]]:
        read = tf.raw_ops.Unstage if take else lambda **more: tf.raw_ops.StagePeek(index=0, **more)
        lists = [own[1:] for own in self._on_each(read)]
        for own in lists:
            for x, of in zip(own, self._types, strict=True):
                x.set_shape(of.shape)
        return lists

    def _on_each(self, operation: Any, *arguments: dict[str, Any]) -> list[Any]:
        results = []
        for index, (device, name) in enumerate(self._areas):
            with tf.device(device):
                own = arguments[index] if arguments else {"dtypes": self._dtypes}
                results.append(operation(**own, shared_name=name))
        return results


class SessionDevice:
    """The weights are staged too, as reading them would add two nodes each to a token."""

    _model: BoundModel

    def __init__(self, runner: Runner, ids: SampledIds) -> None:
        self._ids = ids
        size, vector, matrix = (np.zeros([0] * rank, np.int32) for rank in range(3))
        self.allocate = runner.build("decoding", self._allocate, size, size)
        build = functools.partial(runner.build, "decoding", model=self._model)
        self.free = build(self._free)
        self.rearrange = build(self._rearrange, vector, size)
        self.prefill = build(self._prefill, vector, matrix, vector, size)
        options = as_arrays(SamplingOptions())
        self._run_decode = runner.build("decoding", self._decode, EXAMPLE_STEP, options, False)

    def decode(self, step: Step, options: SamplingOptions, logprobs: bool) -> Sequence[np.ndarray]:
        if not step.seen.size:  # Kernels take no empty tensor.
            step = step._replace(seen=np.full((len(step.seen), 1), -1, np.int32))
        return self._run_decode(step, as_arrays(options), logprobs)[:-1]

    def _allocate(self, model: BoundModel, *sizes: tf.Tensor) -> tf.Operation:
        """It is built first, and also learns from the bound model what the other steps need."""
        self._model = model
        self.n_shards = model.mesh.shards("batch")
        self.rounding = Rounding(sizes_per_doubling=8 if model.mesh.kernels else 2)
        devices, host = model.mesh.devices, host_device(model.config, model.mesh)
        weights = [
            [x.data if isinstance(x, Packed) else x for x in own]
            for own in zip(*model.slices.values(), strict=True)
        ]
        self._weights = _Staged([host or device for device in devices], weights[0])
        self._state = _Staged(devices, steps.state_types(model))
        with tf.control_dependencies([self._free(model)]):  # A run that failed may have left some.
            state = steps.init_state(model, *sizes)
            return tf.group(self._weights.put(weights), self._state.put(state))

    def _free(self, _: BoundModel) -> tf.Operation:
        return tf.group(self._weights.clear(), self._state.clear())

    def _rearrange(self, model: BoundModel, *inputs: tf.Tensor) -> tf.Operation:
        return self._state.put(steps.rearrange(model, self._state.get(take=True), *inputs))

    def _prefill(self, model: BoundModel, *inputs: tf.Tensor) -> tf.Operation:
        model, state = self._on_staged_weights(model), self._state.get(take=True)
        return self._state.put(steps.prefill(model, state, *inputs))

    def _decode(self, model: BoundModel, *inputs: Any) -> list[Any]:
        model, state = self._on_staged_weights(model), self._state.get(take=True)
        results, state = next_tokens(model, state, self._ids, *inputs)
        return [*results, self._state.put(state)]

    def _on_staged_weights(self, model: BoundModel) -> BoundModel:
        staged = zip(*self._weights.get(take=False), strict=True)
        slices = {
            name: [
                dataclasses.replace(old, data=x) if isinstance(old, Packed) else x
                for old, x in zip(own, next(staged), strict=True)
            ]
            for name, own in model.slices.items()
        }
        return dataclasses.replace(model, slices=slices)
