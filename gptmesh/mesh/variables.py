"""Variables that exist only as slices: no master copy, and no second copy of a replica.

CPU devices share memory, so the devices that need the same slice read one buffer. One of them owns
and updates it, and the owner rotates from one group of variables to the next.
"""

import collections
import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from gptmesh.cluster.machine import return_freed_memory
from gptmesh.mesh.fused import Dims
from gptmesh.mesh.narrow import Packing, Read
from gptmesh.mesh.packed import Packed
from gptmesh.mesh.placement import PlacementMesh
from gptmesh.mesh.regions import Region, shape_of
from gptmesh.mesh.shim import mtf, tf
from gptmesh.tf_private import variable_from_nodes

_COLLECTION = "gptmesh_variables"
# This many loads copy their values in while the next values are read from storage.
_LOADS_AT_ONCE = 2
_ALIGNMENT = 64  # Of TensorFlow's tensors, in bytes.


_Shape = Sequence[int | None]


def _plain_variable(name: str, dtype: tf.DType, shape: _Shape) -> tuple[tf.Variable, tf.Tensor]:
    """A variable, and the tensor that is fed to give it a value."""
    value = tf.compat.v1.placeholder(dtype, shape)
    variable = tf.compat.v1.Variable(
        value, name=name, trainable=False, collections=[], use_resource=True, shape=shape
    )
    return variable, value


def _lean_variable(name: str, dtype: tf.DType, shape: _Shape) -> tuple[tf.Variable, tf.Tensor]:
    """Like `_plain_variable`, but of three graph nodes, so it is built in a third of the time."""
    graph = tf.compat.v1.get_default_graph()
    name = graph.unique_name(name)
    of_type = {"dtype": tf.compat.v1.AttrValue(type=dtype.as_datatype_enum)}
    attributes = of_type | {
        "shape": tf.compat.v1.AttrValue(shape=tf.TensorShape(shape).as_proto()),
        "shared_name": tf.compat.v1.AttrValue(s=name.encode()),
    }
    # A name that ends in a slash is taken as it is.
    [handle] = graph.create_op("VarHandleOp", [], name=f"{name}/", attrs=attributes).outputs
    [value] = graph.create_op("ReadVariableOp", [handle], attrs=of_type).outputs
    # Loading feeds the read's output, so no placeholder is needed.
    load = graph.create_op("AssignVariableOp", [handle, value], attrs=of_type)
    return variable_from_nodes(name, tf.TensorShape(shape), handle, value, load), value


@dataclasses.dataclass(frozen=True)
class Location:
    owner: int  # Which of this process's devices updates it.
    device: str  # Where it is kept: on its owner, or on the host.
    region: Region  # Where it lies in the whole variable, without padding; it may be empty.
    copies: int  # How many processes hold it.
    saved_here: bool  # True in exactly one of those processes, which saves it.

    @property
    def unpadded(self) -> Region:
        return tuple(slice(0, part.stop - part.start) for part in self.region)

    def region_of(self, band: Region) -> Region:
        """Where a part of the slice lies in the whole variable, without padding."""
        return tuple(
            slice(min(own.start + part.start, own.stop), min(own.start + part.stop, own.stop))
            for own, part in zip(self.region, band, strict=True)
        )


@dataclasses.dataclass(frozen=True)
class Slice(Location):
    variable: tf.Variable
    value_to_load: tf.Tensor


def padded(dims: Dims, mesh: PlacementMesh) -> list[mtf.Dimension]:
    """Rounds sizes up until the mesh divides them, which a vocabulary rarely allows."""
    return [mtf.Dimension(name, size + -size % mesh.shards(name)) for name, size in dims]


def read_padded(read: Read, region: Region, shape: Sequence[int]) -> np.ndarray:
    """A region, filled up with zeros to that shape."""
    found = read(region) if math.prod(shape_of(region)) else np.zeros(shape_of(region), np.float32)
    if found.shape == tuple(shape):
        return found
    value = np.zeros(shape, np.float32)
    if found.any():  # Pages of zeros cost nothing until they are written.
        value[tuple(map(slice, shape_of(region)))] = found
    return value


def holders_of(mesh: PlacementMesh, shape: mtf.Shape) -> dict[tuple[int, ...], list[int]]:
    """Where each slice begins, and the numbers of the devices that hold it."""
    holders: dict[tuple[int, ...], list[int]] = {}
    for number in range(mesh.size):
        holders.setdefault(tuple(mesh.slice_begin(shape, number)), []).append(number)
    return holders


class Split:
    """The distinct slices of a tensor that this process holds.

    `shape` is the tensor's true shape, and `dims` the padded one on the mesh.
    """

    stage: int | None = None  # In a pipeline, the one that holds it. None if all do.

    def __init__(
        self, dims: Dims, mesh: PlacementMesh, group_index: int, host: str | None = None
    ) -> None:
        self.shape = tuple(size for _, size in dims)
        self.dims = padded(dims, mesh)
        self._mesh, self._group_index, self._host = mesh, group_index, host
        self._slice_of_device = [0] * len(mesh.devices)
        on_mesh = mtf.Shape(self.dims)
        self.slice_shape = mesh.slice_shape(on_mesh)
        locations: list[Location] = []
        for begin, holders in holders_of(mesh, on_mesh).items():
            devices = [mesh.numbers.index(number) for number in holders if number in mesh.numbers]
            if not devices:
                continue
            for device in devices:
                self._slice_of_device[device] = len(locations)
            owner = devices[group_index % len(devices)]
            region = self.region_from(begin)
            copies = len({number // len(mesh.devices) for number in holders})
            saved_here = holders[group_index % len(holders)] in mesh.numbers
            locations.append(
                Location(owner, host or mesh.devices[owner], region, copies, saved_here)
            )
        self.slice_size = math.prod(self.slice_shape)
        self.slices: Sequence[Location] = locations

    def region_from(self, begin: Sequence[int]) -> Region:
        """Of the slice that begins there, without its padding."""
        return tuple(
            slice(min(start, whole), min(start + length, whole))
            for start, length, whole in zip(begin, self.slice_shape, self.shape, strict=True)
        )

    def owned(self, slices: Sequence[Any]) -> list[Any]:
        """From each device's slice of a tensor of this shape, one for each of `self.slices`."""
        return [slices[part.owner] for part in self.slices]

    def spread(self, values: Sequence[Any]) -> list[Any]:
        """The reverse of `owned`."""
        return [values[index] for index in self._slice_of_device]

    def joined(self, axes: Sequence[int]) -> "Split":
        """The slices of the same tensor once it is whole along `axes`."""
        kept = [dim for axis, dim in enumerate(self.dims) if axis not in axes]
        return Split(kept, self._mesh, self._group_index, self._host)


class Variable(Split):
    """A float32 variable. With a `packing`, it is never trained, and is rounded as it is loaded."""

    slices: Sequence[Slice]
    updates_in_place = True  # Whether a rule may be given `Slice.variable` itself.
    _dtype = tf.float32

    def __init__(
        self,
        name: str,
        dims: Dims,
        mesh: PlacementMesh,
        group_index: int,
        host: str | None = None,
        packing: Packing | None = None,
    ) -> None:
        super().__init__(dims, mesh, group_index, host)
        self.name, self.packing = name, packing
        self.name_in_graph = name  # In a pipeline, the first stage's name for its place.
        self.slices = [self._allocate(location) for location in self.slices]

    @property
    def locations(self) -> Sequence[Location]:
        """Of all that this process holds of it."""
        return self.slices

    def _held_shape(self) -> Sequence[int | None]:
        return list(self.slice_shape)

    def _allocate(self, location: Location) -> Slice:
        make = _lean_variable if self._mesh.kernels else _plain_variable
        with tf.device(location.device):
            variable, value = make(self.name, self._dtype, self._held_shape())
        return Slice(**vars(location), variable=variable, value_to_load=value)

    def read(self) -> list[Any]:
        """Each device's slice."""
        values = []
        for part in self.slices:
            with tf.device(part.device):
                # Unlike `value()`, this names its device, so a loop carries it there too.
                handle = part.variable.handle
                values.append(tf.raw_ops.ReadVariableOp(resource=handle, dtype=self._dtype))
        return self.spread(values)

    def held_values(self) -> list[Any]:
        """A tensor for each of `slices`, to read between steps. It adds no graph nodes."""
        graph = tf.compat.v1.get_default_graph()
        return [graph.as_graph_element(part.variable) for part in self.slices]

    def to_hold(self, part: Location, read: Read) -> np.ndarray:
        """What a slice is to hold, given a reader of the whole variable."""
        if self.packing:
            read = functools.partial(self.packing.read_rounded, read, shape=self.shape)
        return read_padded(read, part.region, self.slice_shape)

    def from_held(self, part: Location, held: np.ndarray) -> Iterator[tuple[Region, np.ndarray]]:
        """Pieces that cover the slice's region of the whole variable, in float32."""
        yield part.region, np.asarray(held[part.unpadded])

    def checksum(self, part: Location, held: np.ndarray) -> int:
        return zlib.crc32(np.ravel(held[part.unpadded]).data)


class PackedVariable(Variable):
    """A matrix that is held as the native kernels read it. Its type is chosen when it loads."""

    _dtype = tf.uint8
    packing: Packing

    def _held_shape(self) -> Sequence[int | None]:
        return [None] * (3 + self.packing.stacked)

    def read(self) -> list[Any]:
        assert self._mesh.kernels is not None
        shape = tf.TensorShape(self.slice_shape)
        return [Packed(x, shape, self.packing, self._mesh.kernels) for x in super().read()]

    def to_hold(self, part: Location, read: Read) -> np.ndarray:
        packing = self.packing
        if packing.cuts_blocks(self.slice_shape, self.shape):  # Only float32 holds such a slice.
            read = functools.partial(packing.read_rounded, read, shape=self.shape)
            packing = dataclasses.replace(packing, dtype="float32")
        return packing.pack_bands(
            lambda band: read_padded(read, part.region_of(band), shape_of(band)), self.slice_shape
        )

    def from_held(self, part: Location, held: np.ndarray) -> Iterator[tuple[Region, np.ndarray]]:
        for band in self.packing.bands(self.slice_shape):
            if math.prod(shape := shape_of(region := part.region_of(band))):
                yield region, self.packing.unpack(held, band)[tuple(map(slice, shape))]

    def checksum(self, part: Location, held: np.ndarray) -> int:
        return zlib.crc32(np.ravel(held).data)


class VariableStore:
    """The variables of one TensorFlow graph, which its training, scoring and sampling share."""

    def __init__(self) -> None:
        self.variables: dict[str, Variable] = {}
        self.loaded: set[str] = set()
        self.host: str | None = None  # The device that keeps them all, if they are offloaded.
        self._group_indices: dict[str, int] = {}

    @classmethod
    def of_default_graph(cls, model: str = "trained") -> "VariableStore":
        """Each model has its own. Checkpoints hold only the trained one's."""
        stores = tf.compat.v1.get_collection_ref((_COLLECTION, model))  # No tuple key is exported.
        if not stores:
            stores.append(cls())
        return stores[0]

    @staticmethod
    def all_of(graph: tf.Graph) -> list["VariableStore"]:
        return [
            x for key in graph.collections if _COLLECTION in key for x in graph.get_collection(key)
        ]

    def get(
        self,
        name: str,
        dims: Dims,
        mesh: PlacementMesh,
        packing: Packing | None = None,
        packed: bool = False,
    ) -> Variable:
        if name not in self.variables:
            kind = PackedVariable if packed else Variable
            self.variables[name] = kind(
                name, dims, mesh, self._group_index(name), self.host, packing
            )
        return self.variables[name]

    @property
    def missing(self) -> list[str]:
        """The variables that have no value yet."""
        return [name for name in self.variables if name not in self.loaded]

    def split(self, name: str, dims: Dims, mesh: PlacementMesh) -> Split:
        """The slices that such a variable would have."""
        return Split(dims, mesh, self._group_index(name), self.host)

    def _group_index(self, name: str) -> int:
        return self._group_indices.setdefault(group_of(name), len(self._group_indices))

    def load(
        self,
        session: tf.compat.v1.Session,
        names: Iterable[str],
        read: Callable[[str, Region], np.ndarray],
    ) -> None:
        variables = [self.variables[name] for name in names]
        with ThreadPoolExecutor(_LOADS_AT_ONCE, "load") as loader:
            running: collections.deque[Future[None]] = collections.deque()
            for batch in _in_batches(variables):
                feeds = {
                    part.value_to_load: v.to_hold(part, functools.partial(read, v.name))
                    for v, part in batch
                }
                _move_to_huge_pages(
                    feeds, [x.value_to_load for v, x in batch if isinstance(v, PackedVariable)]
                )
                if len(running) == _LOADS_AT_ONCE:
                    running.popleft().result()
                writes = [part.variable.initializer for _, part in batch]
                running.append(loader.submit(session.run, writes, feeds))
                del feeds
            for call in running:
                call.result()
        self.loaded.update(variable.name for variable in variables)
        return_freed_memory()

    def fetch(
        self, session: tf.compat.v1.Session, names: Iterable[str]
    ) -> Iterator[tuple[str, Region, np.ndarray]]:
        """A copy of each slice that this process saves, without padding, a few at a time."""
        for variable, part, held in self._fetch(session, names, lambda part: part.saved_here):
            for region, value in variable.from_held(part, held):
                yield variable.name, region, value

    def checksums(
        self, session: tf.compat.v1.Session, names: Iterable[str]
    ) -> list[tuple[str, Location, int]]:
        """Of each slice that has a copy elsewhere."""
        return [
            (variable.name, part, variable.checksum(part, held))
            for variable, part, held in self._fetch(session, names, lambda part: part.copies > 1)
        ]

    def empty_packed(self, session: tf.compat.v1.Session) -> None:
        """Their buffers are NumPy's, which TensorFlow gives back only during a later run."""
        packed = [self.variables[name] for name in self.loaded]
        parts = [x for v in packed if isinstance(v, PackedVariable) for x in v.slices]
        feeds = {x.value_to_load: np.empty([0] * x.variable.shape.rank, np.uint8) for x in parts}
        if parts:
            session.run([x.variable.initializer for x in parts], feeds)

    def free(self) -> None:
        """Gives back the memory that closing the session does not."""

    def _fetch(
        self, session: tf.compat.v1.Session, names: Iterable[str], wanted: Callable[[Slice], bool]
    ) -> Iterator[tuple[Variable, Slice, np.ndarray]]:
        return_freed_memory()  # The copies come on top of a run's peak.
        for batch in _in_batches([self.variables[name] for name in names], wanted):
            values = collections.deque(session.run([part.variable for _, part in batch]))
            for variable, part in batch:
                # Each is let go here, so that no batch is held while the next is fetched.
                yield variable, part, values.popleft()


def _move_to_huge_pages(arrays: dict[Any, np.ndarray], keys: Sequence[Any]) -> None:
    """Puts these arrays of bytes in one buffer. Decoding reads them faster from there.

    NumPy asks for huge pages for a large buffer, and TensorFlow keeps an aligned array uncopied.
    """
    sizes = [arrays[key].size + -arrays[key].size % _ALIGNMENT for key in keys]
    buffer = np.empty(sum(sizes) + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    for key, size in zip(keys, sizes, strict=True):
        moved = buffer[start : start + arrays[key].size].reshape(arrays[key].shape)
        moved[...] = arrays[key]
        arrays[key], start = moved, start + size


def group_of(name: str) -> str:
    """A block's variables and their slots form a group, which is updated in one call."""
    return name.split("/")[0]


def _in_batches(
    variables: Sequence[Variable], wanted: Callable[[Slice], bool] = lambda part: True
) -> Iterator[list[tuple[Variable, Slice]]]:
    """Groups slices into session calls: few, as each prunes the graph, but of bounded size.

    A call to a remote session is one protocol buffer, which holds 2 GB at most.
    """
    pairs = [(variable, part) for variable in variables for part in variable.slices if wanted(part)]
    total = sum(variable.slice_size for variable, _ in pairs)
    limit = min(max(2**24, total // 16), 2**27)
    batch: list[tuple[Variable, Slice]] = []
    size = 0
    for variable, part in pairs:
        batch.append((variable, part))
        size += variable.slice_size
        if size >= limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
