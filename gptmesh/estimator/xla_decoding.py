"""The decoding engine's `Device`, on the `xla` engine."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gptmesh.estimator.decoding import EXAMPLE_STEP, as_arrays, next_tokens
from gptmesh.estimator.restore import Binder
from gptmesh.mesh.resident import ResidentStore
from gptmesh.mesh.tracing import Buffer
from gptmesh.mesh.weight_copies import note_cast
from gptmesh.model.layers.base import Weight
from gptmesh.runtime import tf
from gptmesh.sampling.engine import Engine, Rounding, Sample, Step
from gptmesh.sampling.options import SampledIds, SamplingOptions
from gptmesh.steps import decode as steps
from gptmesh.steps.binding import BoundModel

_FEWEST_SEEN = 256


class XlaDevice:
    """`build(step, *examples, constants=())` makes a step of the model a function of arrays."""

    rounding = Rounding(sizes_per_doubling=1, least_width=64)

    def __init__(self, binder: Binder, build: Callable[..., Any], ids: SampledIds) -> None:
        model, self._store, self._ids = binder.declare(), binder.store, ids
        self.n_shards = model.mesh.shards("batch")
        self._state = [
            Buffer("state", of.dtype, (), of.shape.as_list()) for of in steps.state_types(model)
        ]
        self._copies: dict[str, Buffer] = {}
        size, vector, matrix = (np.zeros([0] * rank, np.int32) for rank in range(3))
        self.allocate = build(self._allocate, size, size, constants=(0, 1))
        self.rearrange = build(self._rearrange, vector, size, constants=(1,))
        self.prefill = build(self._prefill, vector, matrix, vector, size)
        self.run_decode = build(self._decode, EXAMPLE_STEP, as_arrays(SamplingOptions()), False)

    def free(self) -> None:
        for buffer in (*self._state, *self._copies.values()):
            buffer.array = None

    def decode(self, step: Step, options: SamplingOptions, logprobs: bool) -> Sequence[np.ndarray]:
        width = step.seen.shape[1]
        room = max(_FEWEST_SEEN, 2 ** (width - 1).bit_length()) if width else 1
        seen = np.pad(step.seen, [(0, 0), (0, room - width)], constant_values=-1)
        return self.run_decode(step._replace(seen=seen), as_arrays(options), logprobs)

    def _allocate(self, model: BoundModel, *sizes: tf.Tensor) -> tf.Tensor:
        for name, copy in self._copies_of(model).items():
            copy.write(tf.cast(model.slices[name][0], copy.dtype))
        return self._write(steps.init_state(model, *sizes))

    def _rearrange(self, model: BoundModel, *inputs: tf.Tensor) -> tf.Tensor:
        return self._write(steps.rearrange(model, self._read(), *inputs))

    def _prefill(self, model: BoundModel, *inputs: tf.Tensor) -> tf.Tensor:
        return self._write(steps.prefill(self._with_copies(model), self._read(), *inputs))

    def _decode(self, model: BoundModel, *inputs: Any) -> list[tf.Tensor]:
        model = self._with_copies(model)
        results, state = next_tokens(model, self._read(), self._ids, *inputs)
        self._write(state)
        return results

    def _read(self) -> steps.State:
        return [[buffer.read() for buffer in self._state]]

    def _write(self, state: steps.State) -> tf.Tensor:
        """A model may have no state, and a program needs a result."""
        for buffer, value in zip(self._state, state[0], strict=True):
            buffer.write(value)
        return tf.constant(0)

    def _copies_of(self, model: BoundModel) -> dict[str, Buffer]:
        """Matrices that are held in float32 are cast to `precision` once, if there is room."""
        assert isinstance(self._store, ResidentStore)
        variables, dtype = self._store.variables, tf.as_dtype(model.config.activation_dtype)
        tables = dict(model.decoder.output_table.find(Weight))
        wide = [
            name
            for name, spec in model.decoder.weight_specs.items()
            if (spec.is_only_multiplied or name in tables)
            and name in model.slices
            and variables[name].held.buffers[0].dtype == tf.float32
        ]
        held = sum(4 * x.slice_size for x in variables.values() if not x.stage)
        if dtype == tf.float32 or model.fetch or not model.mesh.tiling.has_room_for_copy(held):
            return {}
        for name in wide:
            self._copies.setdefault(name, Buffer(name, dtype, tuple(variables[name].slice_shape)))
        return {name: self._copies[name] for name in wide}

    def _with_copies(self, model: BoundModel) -> BoundModel:
        for name, copy in self._copies_of(model).items():
            note_cast(model.slices[name][0], copy.read())
        return model


def generate(
    engine: Engine,
    padding: int,
    prompts: np.ndarray,
    lengths: np.ndarray,
    options: Mapping[str, Any],
) -> dict[str, np.ndarray]:
    """What `sampling/loop.py` gives, whose shapes this engine cannot compile."""
    settings = SamplingOptions(**{name: value.item() for name, value in options.items()})
    rows = zip(prompts.tolist(), lengths.tolist(), strict=True)
    samples = [Sample(row[:length], number) for number, (row, length) in enumerate(rows)]
    tokens = np.full((len(samples), settings.max_tokens), padding, np.int32)
    for sample in engine.run(samples, settings):
        tokens[sample.number, : len(sample.tokens)] = sample.tokens
    return {"tokens": tokens, "lengths": np.array([len(x.tokens) for x in samples], np.int32)}
