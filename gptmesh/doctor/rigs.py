"""The devices that training would use, behind one interface for both engines."""

import abc
import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gptmesh.cluster.collectives import Group, Order
from gptmesh.cluster.engine import accelerators
from gptmesh.cluster.job import ONE_PROCESS, Job
from gptmesh.cluster.sessions import new_session, session_settings
from gptmesh.config import Config
from gptmesh.mesh.placement import PlacementMesh
from gptmesh.mesh.resident import ResidentStore
from gptmesh.mesh.session import make_mesh, open_session
from gptmesh.mesh.simd import SimdMesh
from gptmesh.mesh.tracing import Buffer, XlaFunction, placeholder_like
from gptmesh.mesh.variables import VariableStore
from gptmesh.mesh.xla import without_xla
from gptmesh.runtime import tf

_PROCESSOR = "/device:CPU:0"
_TIMEOUT_SECONDS = 120  # A link that drops everything would else hang a check.

Build = Callable[..., Any]  # Gives a nest of tensors. A member's results are that nest of arrays.


class Rig(abc.ABC):
    """Runs one graph for each of this process's members, and keeps each one's results.

    A member is a device on the `xla` engine, and the whole process on the other.
    """

    mesh: PlacementMesh
    store: VariableStore
    session: tf.compat.v1.Session | None = None
    members: Sequence[int]  # Their numbers in the job.

    @abc.abstractmethod
    def hold(self, value_of: Callable[[int], np.ndarray]) -> tf.Tensor:
        """Within a `build`: each member's array, which is already on its device when that runs."""

    @abc.abstractmethod
    def prepare(self, build: Build, *examples: Any, by_rows: int | None = None) -> None:
        """Builds what `run` runs. The arguments are as `XlaFunction` takes them."""

    @abc.abstractmethod
    def run(self, *arrays: Any) -> None:
        """Waits for the results, and does not copy them."""

    @abc.abstractmethod
    def results(self) -> list[Any]:
        """Each member's, from the last run."""

    def evaluate(self, build: Build) -> list[Any]:
        self.prepare(build)
        self.run()
        return self.results()


class _TensorFlowRig(Rig):
    def __init__(self, mesh: PlacementMesh, job: Job, session: tf.compat.v1.Session) -> None:
        self.mesh, self.members, self._session = mesh, [job.rank], session
        self.session, self.store = session, VariableStore.of_default_graph()

    def hold(self, value_of: Callable[[int], np.ndarray]) -> tf.Tensor:
        value = value_of(self.members[0])
        fed = tf.compat.v1.placeholder(value.dtype, value.shape)
        variable = tf.Variable(fed)
        self._loads.append(variable.initializer)
        self._values[fed] = value
        return variable.value()

    def prepare(self, build: Build, *examples: Any, by_rows: int | None = None) -> None:
        self._loads: list[tf.Operation] = []
        self._values: dict[tf.Tensor, np.ndarray] = {}
        self._inputs = [placeholder_like(x) for x in examples]
        self._outputs = build(*self._inputs)
        self._session.run(self._loads, self._values)

    def run(self, *arrays: Any) -> None:
        feeds = dict(zip(self._inputs, arrays, strict=True))
        self._results = self._session.run(self._outputs, feeds)

    def results(self) -> list[Any]:
        return [self._results]


class _XlaRig(Rig):
    mesh: SimdMesh

    def __init__(self, mesh: SimdMesh) -> None:
        self.mesh, self.members, self.store = mesh, mesh.own_numbers, ResidentStore()

    def hold(self, value_of: Callable[[int], np.ndarray]) -> tf.Tensor:
        values = [value_of(member) for member in self.members]
        array = self.mesh.runtime.put(values)
        return Buffer("input", tf.as_dtype(values[0].dtype), values[0].shape, array=array).read()

    def prepare(self, build: Build, *examples: Any, by_rows: int | None = None) -> None:
        def keep(result: tf.Tensor) -> Buffer:
            """A function's own outputs would come from the first device alone."""
            buffer = Buffer("result", result.dtype, ())
            buffer.write(result)
            return buffer

        def program(*inputs: tf.Tensor) -> list[tf.Tensor]:
            self._buffers = tf.nest.map_structure(keep, build(*inputs))
            return []

        self._function = XlaFunction(self.mesh, program, *examples, by_rows=by_rows)
        _ = self._function.outputs  # Tracing makes the variables, which are loaded before a run.

    def run(self, *arrays: Any) -> None:
        self._function(*arrays)
        for buffer in tf.nest.flatten(self._buffers):
            buffer.array.block_until_ready()

    def results(self) -> list[Any]:
        def on(device: int) -> Any:
            get = self.mesh.runtime.get
            return tf.nest.map_structure(
                lambda x: get(x.array, device).reshape(x.shape), self._buffers
            )

        return [on(device) for device in range(len(self.members))]


@contextlib.contextmanager
def open_rig(config: Config, job: Job = ONE_PROCESS) -> Iterator[Rig]:
    """On the engine in use, with the config's mesh and layout."""
    with tf.Graph().as_default() as graph:
        mesh = make_mesh(config, config.layout_rules, job)
        if isinstance(mesh, SimdMesh):
            yield _XlaRig(mesh)
            return
        with open_session(graph, config, job) as session:
            yield _TensorFlowRig(mesh, job, session)


@contextlib.contextmanager
def plain_rig() -> Iterator[Rig]:
    """The reference: one device of the processor, with neither native kernels nor XLA."""
    graph, mesh = tf.Graph(), PlacementMesh({"all": 1}, {}, [_PROCESSOR])
    with graph.as_default(), without_xla(), new_session("", graph, session_settings(1)) as session:
        yield _TensorFlowRig(mesh, ONE_PROCESS, session)


def own_rig(precision: str = "float32") -> contextlib.AbstractContextManager[Rig]:
    """Each of this process's devices, doing the same work."""
    keys = {"mesh_shape": f"all:{len(own_devices())}", "precision": precision}
    return open_rig(Config.from_dict(keys))


def own_devices() -> list[str]:
    platform, number = accelerators()
    return [f"{platform.upper()}:{index}" for index in range(number or 1)]


def count_devices(job: Job) -> int:
    """The job's. One process on the processor has two logical ones, to have something to split."""
    return job.server.mesh_size if job.server else accelerators().number or 2


class AxisGroup:
    """`Group`'s collectives and the permute on the `xla` engine, over the last axis of a mesh."""

    def __init__(self, mesh: SimdMesh) -> None:
        self._mesh, self._axis, self.size = mesh, mesh.ndims - 1, mesh.shape[-1].size

    def reduce(self, x: tf.Tensor, kind: str = "SUM") -> tf.Tensor:
        total = self._mesh.allreduce(self._mesh.LaidOutTensor([x]), [self._axis], kind)
        return total.tensor_list[0]

    def concat(self, x: tf.Tensor, axis: int) -> tf.Tensor:
        return self._mesh.allconcat(self._mesh.LaidOutTensor([x]), self._axis, axis).tensor_list[0]

    def reduce_scatter(self, x: tf.Tensor) -> tf.Tensor:
        axes, runtime = dict(self._mesh.shape), self._mesh.runtime
        mesh = SimdMesh(axes, {}, runtime, self._mesh.tiling, reduce_dtype=x.dtype.name)
        return mesh.reduce_scatter(mesh.LaidOutTensor([x]), self._axis, 0).tensor_list[0][0]

    def permute(self, x: tf.Tensor, pairs: Sequence[tuple[int, int]]) -> tf.Tensor:
        return self._mesh.permute(x, self._axis, pairs)


@contextlib.contextmanager
def open_group(job: Job, inside_node: bool = False) -> Iterator[tuple[Rig, Group | AxisGroup]]:
    """Of all the job's members, or of those on this process's node."""
    hosts = job.cluster.hosts if inside_node else [""] * job.size
    count = count_devices(job)
    # A mesh's groups are equal runs of consecutive devices.
    neighbours = math.gcd(*(len(list(run)) for _, run in itertools.groupby(hosts)))
    size = neighbours * count // job.size
    config = Config.from_dict({"mesh_shape": f"groups:{count // size},members:{size}"})
    with open_rig(config, job) as rig:
        if isinstance(rig.mesh, SimdMesh):
            yield rig, AxisGroup(rig.mesh)
            return
        members = [(rank, _PROCESSOR) for rank, host in enumerate(hosts) if host == hosts[job.rank]]
        yield rig, Group(members, job.rank, Order(), _TIMEOUT_SECONDS)
