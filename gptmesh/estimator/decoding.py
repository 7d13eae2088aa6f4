"""The decoding engine's `Device`, on a TensorFlow session."""

import uuid
from collections.abc import Mapping

import numpy as np

from gptmesh.estimator.runner import Runner
from gptmesh.mesh.native import runs_natively
from gptmesh.runtime import tf
from gptmesh.sampling.engine import Step
from gptmesh.sampling.filters import choose
from gptmesh.sampling.options import OPTION_TYPES, SampledIds, SamplingOptions
from gptmesh.steps import decode as steps
from gptmesh.steps.binding import BoundModel


class SessionDevice:
    """Between runs, the state waits in a staging area on each device.

    A run takes it out and puts the next one in. It is then the tensors' only owner, and so updates
    them in place, where the value of a variable would be copied first.
    """

    def __init__(self, runner: Runner, ids: SampledIds) -> None:
        self._ids, self._name = ids, f"decoding_state/{uuid.uuid4().hex}"
        size, vector, matrix = (np.zeros([0] * rank, np.int32) for rank in range(3))
        step, options = Step(vector, vector, vector, vector, matrix), _as_arrays(SamplingOptions())
        self.reset = runner.build("decoding", self._reset_step, size, size)
        self.rearrange = runner.build("decoding", self._rearrange_step, vector, size)
        self.prefill = runner.build("decoding", self._prefill_step, vector, matrix, vector, size)
        self._decode = runner.build("decoding", self._decode_step, step, options, False)
        self.compiles = not runs_natively(runner.params["config"])

    def decode(
        self, step: Step, options: SamplingOptions, logprobs: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        return self._decode(step, _as_arrays(options), logprobs)[:2]

    def _reset_step(self, model: BoundModel, *sizes: tf.Tensor) -> tf.Operation:
        dtypes = _dtypes(model)
        cleared = model.mesh.on_each_device(
            lambda _: tf.raw_ops.StageClear(dtypes=dtypes, shared_name=self._name)
        )
        with tf.control_dependencies(cleared):
            return self._put(model, steps.init_state(model, *sizes))

    def _rearrange_step(self, model: BoundModel, *inputs: tf.Tensor) -> tf.Operation:
        return self._put(model, steps.rearrange(model, self._take(model), *inputs))

    def _prefill_step(self, model: BoundModel, *inputs: tf.Tensor) -> tf.Operation:
        return self._put(model, steps.prefill(model, self._take(model), *inputs))

    def _decode_step(
        self, model: BoundModel, step: Step, options: Mapping[str, tf.Tensor], logprobs: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Operation]:
        logits, state = steps.decode(model, self._take(model), step.tokens, step.positions)
        tokens = choose(logits, step.seen, step.n_sampled, step.numbers, options, self._ids)
        scores = tf.cond(
            logprobs,
            lambda: tf.gather(tf.nn.log_softmax(logits), tokens, batch_dims=1),
            lambda: tf.zeros_like(tokens, tf.float32),
        )
        return tokens, scores, self._put(model, state)

    def _take(self, model: BoundModel) -> steps.State:
        dtypes, types = _dtypes(model), steps.state_types(model)

        def take(_: int) -> list[tf.Tensor]:
            _, *tensors = tf.raw_ops.Unstage(dtypes=dtypes, shared_name=self._name)
            for x, of in zip(tensors, types, strict=True):
                x.set_shape(of.shape)
            return tensors

        return model.mesh.on_each_device(take)

    def _put(self, model: BoundModel, state: steps.State) -> tf.Operation:
        return tf.group(
            model.mesh.on_each_device(
                lambda i: tf.raw_ops.Stage(values=[0.0, *state[i]], shared_name=self._name)
            )
        )


def _dtypes(model: BoundModel) -> list[tf.DType]:
    """A scalar comes first, since a model may have no state and a staged tuple cannot be empty."""
    return [tf.float32, *(of.dtype for of in steps.state_types(model))]


def _as_arrays(options: SamplingOptions) -> dict[str, np.ndarray]:
    return {name: np.array(getattr(options, name), dtype) for name, dtype in OPTION_TYPES.items()}
