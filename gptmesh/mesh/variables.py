"""Variables that exist only as slices: no master copy, and no second copy of a replica.

CPU devices share memory, so the devices that need the same slice read one buffer, and take turns,
by group of variables, to own and update it.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gptmesh.mesh.fused import Dims
from gptmesh.mesh.placement import PlacementMesh
from gptmesh.mesh.regions import Region
from gptmesh.mesh.shim import mtf, tf

_COLLECTION = "gptmesh_variables"


@dataclasses.dataclass(frozen=True)
class Place:
    owner: int  # Which of this process's devices updates it.
    device: str  # Where it is kept: on its owner, or on the host.
    region: Region  # Where it lies in the whole variable, without padding; it may be empty.
    copies: int  # How many processes hold it.
    saved_here: bool  # True in one of those.

    @property
    def unpadded(self) -> Region:
        return tuple(slice(0, part.stop - part.start) for part in self.region)


@dataclasses.dataclass(frozen=True)
class Slice(Place):
    variable: tf.Variable
    value_to_load: tf.Tensor


def padded(dims: Dims, mesh: PlacementMesh) -> list[mtf.Dimension]:
    """Rounds sizes up until the mesh divides them, which a vocabulary rarely allows."""
    return [mtf.Dimension(name, size + -size % mesh.shards(name)) for name, size in dims]


def _holders(mesh: PlacementMesh, shape: mtf.Shape) -> dict[tuple[int, ...], list[int]]:
    """Where each slice begins, and the numbers of the devices that hold it."""
    holders: dict[tuple[int, ...], list[int]] = {}
    for number in range(mesh.size):
        holders.setdefault(tuple(mesh.slice_begin(shape, number)), []).append(number)
    return holders


class Split:
    """The distinct slices of a tensor that this process holds.

    `shape` is the tensor's true shape, and `dims` the padded one on the mesh.
    """

    def __init__(self, dims: Dims, mesh: PlacementMesh, turn: int, host: str | None = None) -> None:
        self.shape = tuple(size for _, size in dims)
        self.dims = padded(dims, mesh)
        self._mesh, self._turn, self._host = mesh, turn, host
        self._slice_of_device = [0] * len(mesh.devices)
        on_mesh = mtf.Shape(self.dims)
        self.slice_shape = mesh.slice_shape(on_mesh)
        places: list[Place] = []
        for begin, holders in _holders(mesh, on_mesh).items():
            devices = [mesh.numbers.index(number) for number in holders if number in mesh.numbers]
            if not devices:
                continue
            for device in devices:
                self._slice_of_device[device] = len(places)
            owner = devices[turn % len(devices)]
            region = tuple(
                slice(min(start, whole), min(start + length, whole))
                for start, length, whole in zip(begin, self.slice_shape, self.shape, strict=True)
            )
            copies = len({number // len(mesh.devices) for number in holders})
            saved_here = holders[turn % len(holders)] in mesh.numbers
            places.append(Place(owner, host or mesh.devices[owner], region, copies, saved_here))
        self.slices: Sequence[Place] = places

    def owned(self, slices: Sequence[Any]) -> list[Any]:
        """From each device's slice of a tensor of this shape, one for each of `self.slices`."""
        return [slices[part.owner] for part in self.slices]

    def spread(self, values: Sequence[Any]) -> list[Any]:
        """The reverse of `owned`."""
        return [values[index] for index in self._slice_of_device]

    def joined(self, axes: Sequence[int]) -> "Split":
        """The slices of the same tensor once it is whole along `axes`."""
        kept = [dim for axis, dim in enumerate(self.dims) if axis not in axes]
        return Split(kept, self._mesh, self._turn, self._host)


class Variable(Split):
    """A float32 variable."""

    slices: Sequence[Slice]

    def __init__(
        self, name: str, dims: Dims, mesh: PlacementMesh, turn: int, host: str | None = None
    ) -> None:
        super().__init__(dims, mesh, turn, host)
        self.name = name
        self.slices = [self._allocate(place) for place in self.slices]

    def _allocate(self, place: Place) -> Slice:
        with tf.device(place.device):
            value = tf.compat.v1.placeholder(tf.float32, self.slice_shape)
            variable = tf.compat.v1.Variable(
                value, name=self.name, trainable=False, collections=[], use_resource=True
            )
        return Slice(**vars(place), variable=variable, value_to_load=value)

    def read(self) -> list[tf.Tensor]:
        """Each device's slice."""
        values = []
        for part in self.slices:
            with tf.device(part.device):
                # Unlike `value()`, this names its device, so a loop carries it there too.
                handle = part.variable.handle
                values.append(tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32))
        return self.spread(values)


class VariableStore:
    """The variables of one TensorFlow graph, which its training, scoring and sampling share."""

    def __init__(self) -> None:
        self.variables: dict[str, Variable] = {}
        self.loaded: set[str] = set()
        self.host: str | None = None  # The device that keeps them all, if they are offloaded.
        self._turns: dict[str, int] = {}

    @classmethod
    def of_default_graph(cls) -> "VariableStore":
        stores = tf.compat.v1.get_collection_ref((_COLLECTION,))  # A tuple key is never exported.
        if not stores:
            stores.append(cls())
        return stores[0]

    def get(self, name: str, dims: Dims, mesh: PlacementMesh) -> Variable:
        if name not in self.variables:
            self.variables[name] = Variable(name, dims, mesh, self._turn(name), self.host)
        return self.variables[name]

    def split(self, name: str, dims: Dims, mesh: PlacementMesh) -> Split:
        """The slices that such a variable would have."""
        return Split(dims, mesh, self._turn(name), self.host)

    def _turn(self, name: str) -> int:
        return self._turns.setdefault(group_of(name), len(self._turns))

    def load(
        self,
        session: tf.compat.v1.Session,
        names: Iterable[str],
        read: Callable[[str, Region], np.ndarray],
    ) -> None:
        for batch in _in_batches([self.variables[name] for name in names]):
            feeds = {}
            for variable, part in batch:
                value = np.zeros(part.variable.shape, np.float32)
                if value[part.unpadded].size:
                    value[part.unpadded] = read(variable.name, part.region)
                feeds[part.value_to_load] = value
            session.run([part.variable.initializer for _, part in batch], feeds)
            self.loaded.update(variable.name for variable, _ in batch)

    def fetch(
        self,
        session: tf.compat.v1.Session,
        names: Iterable[str],
        wanted: Callable[[Slice], bool] = lambda part: part.saved_here,
    ) -> Iterator[tuple[str, Region, np.ndarray]]:
        """A copy of each wanted slice, without padding, a few at a time."""
        for batch in _in_batches([self.variables[name] for name in names], wanted):
            values = session.run([part.variable for _, part in batch])
            for (variable, part), value in zip(batch, values, strict=True):
                yield variable.name, part.region, np.asarray(value[part.unpadded])


def group_of(name: str) -> str:
    """A block's variables and their slots form a group, which is updated in one call."""
    return name.split("/")[0]


def _in_batches(
    variables: Sequence[Variable], wanted: Callable[[Slice], bool] = lambda part: True
) -> Iterator[list[tuple[Variable, Slice]]]:
    """Few calls, since each new call prunes the whole graph; small ones, to bound the copies.

    A call to a remote session is one protocol buffer, which holds 2 GB at most.
    """
    pairs = [(variable, part) for variable in variables for part in variable.slices if wanted(part)]
    total = sum(part.variable.shape.num_elements() for _, part in pairs)
    limit = min(max(2**24, total // 16), 2**27)
    batch: list[tuple[Variable, Slice]] = []
    size = 0
    for variable, part in pairs:
        batch.append((variable, part))
        size += part.variable.shape.num_elements()
        if size >= limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
