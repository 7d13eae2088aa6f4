"""Training on a TPU: one core's step is traced once, and runs on every core's own variables."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from gptmesh.config import Config
from gptmesh.mesh.fused import Dims
from gptmesh.mesh.kernel import one_xla_program
from gptmesh.mesh.packed import Packing
from gptmesh.mesh.placement import PlacementMesh
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.simd import SimdMesh
from gptmesh.mesh.tpu import Tpu, current
from gptmesh.mesh.variables import Slice, Split, Variable, VariableStore
from gptmesh.model.weights import weight_specs
from gptmesh.optim.slots import weight_dims
from gptmesh.steps.binding import BoundModel, bind_weights, packing_of
from gptmesh.steps.rows import Rows
from gptmesh.steps.train import train_step
from gptmesh.tf_private import tensor_equality_is_on


class _OnEveryCore(Variable):
    """Cores share no memory, so each has its own copy of a slice that several hold."""

    def __init__(
        self, name: str, dims: Dims, cores: PlacementMesh, packing: Packing | None
    ) -> None:
        Split.__init__(self, dims, cores, group_index=0)
        self.packing = packing
        self.name, copies = name, cores.size // len(self.slices)
        places = [
            dataclasses.replace(
                place, owner=core, device=device, copies=copies, saved_here=place.owner == core
            )
            for core, (place, device) in enumerate(
                zip(self.spread(self.slices), cores.devices, strict=True)
            )
        ]
        self.slices = [self._allocate(place) for place in places]
        self._slice_of_device = list(range(cores.size))


class _TracingStore(VariableStore):
    """The variables that the step is traced with. They are never given memory."""

    def __init__(self) -> None:
        super().__init__()
        self.dims: dict[str, Dims] = {}

    def get(
        self,
        name: str,
        dims: Dims,
        mesh: PlacementMesh,
        packing: Packing | None = None,
        packed: bool = False,
    ) -> Variable:
        self.dims.setdefault(name, dims)
        with tf.init_scope():
            return super().get(name, dims, mesh, packing)


class OnTpu:
    """What `model_fn` does differently there."""

    def __init__(self, tpu: Tpu, config: Config, store: VariableStore) -> None:
        self._tpu, self._config, self._store = tpu, config, store
        self._cores = PlacementMesh(config.mesh_axes, config.layout_rules, tpu.cores)

    def train_step(self, rows: Rows) -> tuple[tf.Operation, dict[str, tf.Tensor]]:
        config, traced = self._config, _TracingStore()
        global_step = tf.compat.v1.train.get_or_create_global_step()
        names: list[str] = []

        def one_core(*columns: tf.Tensor) -> list[tf.Tensor]:
            model = bind_weights(config, traced, SimdMesh(config.mesh_axes, config.layout_rules))
            operation, figures = train_step(model, traced, Rows(*columns))
            names[:] = figures
            with tf.control_dependencies([operation]):
                return [tf.identity(figure) for figure in figures.values()]

        inputs = [
            list(own) for own in zip(*(self._rows(x) for x in rows if x is not None), strict=True)
        ]
        with one_xla_program(), _tensors_as_keys():
            program = tf.function(one_core, autograph=False).get_concrete_function(*inputs[0])
        real = {id(global_step.handle): [global_step]}
        for name, variable in traced.variables.items():
            parts = self._variable(name, traced.dims[name], variable.packing).slices
            real[id(variable.slices[0].variable.handle)] = [part.variable for part in parts]
        captured = [real[id(handle)] for handle in program.captured_inputs]
        results = self._tpu.run_on_each_core(program, inputs, captured)
        return tf.group(results), dict(zip(names, results, strict=True))

    def model_on_host(self) -> BoundModel:
        """For scoring and sampling, whose shapes vary: the whole model, on the host's CPU."""
        weights = {}
        for name, spec in weight_specs(self._config).items():
            packing = packing_of(self._config, spec)
            variable = self._variable(name, weight_dims(self._config, spec), packing)
            with tf.device(self._tpu.host):
                weights[name] = [_joined([part for part in variable.slices if part.saved_here])]
        return BoundModel(self._config, PlacementMesh({"all": 1}, {}, [self._tpu.host]), weights)

    def _variable(self, name: str, dims: Dims, packing: Packing | None) -> Variable:
        if name not in self._store.variables:
            self._store.variables[name] = _OnEveryCore(name, dims, self._cores, packing)
        return self._store.variables[name]

    def _rows(self, x: tf.Tensor) -> list[tf.Tensor]:
        """Each core's rows of a batch."""
        batch = mtf.Shape([mtf.Dimension("batch", self._config.train_batch_size)])
        x = tf.ensure_shape(x, [batch.size, self._config.n_ctx])
        parts, size = tf.split(x, self._cores.shards("batch")), self._cores.slice_size(batch)
        firsts = (self._cores.slice_begin(batch, core)[0] for core in range(self._cores.size))
        return [parts[first // size] for first in firsts]


def on_tpu(config: Config, store: VariableStore) -> OnTpu | None:
    tpu = current()
    return OnTpu(tpu, config, store) if tpu else None


@contextlib.contextmanager
def _tensors_as_keys() -> Iterator[None]:
    """The step is written for a plain graph, where tensors can be hashed, unlike in a function."""
    was_on = tensor_equality_is_on()
    tf.compat.v1.disable_tensor_equality()
    try:
        yield
    finally:
        if was_on:
            tf.compat.v1.enable_tensor_equality()


def _joined(parts: Sequence[Slice], axis: int = 0) -> tf.Tensor:
    """The whole tensor, from slices that differ only from `axis` on."""
    if axis == len(parts[0].region):
        with tf.device(parts[0].device):
            value = parts[0].variable.value()
        return value[parts[0].unpadded] if axis else value

    def bounds(part: Slice) -> tuple[int, int]:
        return part.region[axis].start, part.region[axis].stop

    bands = itertools.groupby(sorted(parts, key=bounds), bounds)
    return tf.concat([_joined(list(band), axis + 1) for _, band in bands], axis)
