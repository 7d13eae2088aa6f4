"""The variables of the `xla` engine, which stay on the devices.

Devices share no memory, so each has its own copy of a slice that several hold. A frozen weight is
held as narrow as `weight_dtype` says, and those of equal layers are held stacked, as a loop over
the layers reads them. In a pipeline, the stages' variables in one place of their program share a
buffer, in which each device has its own stage's.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from gptmesh.cluster.machine import return_freed_memory
from gptmesh.kernels.packing import fits_bfloat16
from gptmesh.kernels.rounding import INTEGER_TYPES, from_integers, from_nibbles, to_nibbles
from gptmesh.mesh.fused import Dims
from gptmesh.mesh.layer_loop import Stack
from gptmesh.mesh.linked import read_slice
from gptmesh.mesh.narrow import Packing, Read
from gptmesh.mesh.packed import from_matrix
from gptmesh.mesh.placement import PlacementMesh, mesh_axis_of
from gptmesh.mesh.regions import Region, shape_of
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.simd import SimdMesh
from gptmesh.mesh.tracing import Buffer, explaining_full_memory
from gptmesh.mesh.variables import (
    Location,
    Slice,
    Split,
    Variable,
    VariableStore,
    group_of,
    holders_of,
)
from gptmesh.mesh.weight_copies import note_experts, note_reader
from gptmesh.mesh.xla import to_float32


class Staged(NamedTuple):
    """Where a block is in a pipeline."""

    stage: int
    first_peer: str  # The first stage's block in whose place it runs.


class ResidentVariable(Variable):
    """In a graph it has one slice. `copies` are those on this process's devices."""

    updates_in_place = False
    _mesh: SimdMesh
    held: "_Held"
    index: int | None = None  # In its stack, if it is in one.
    peers: Sequence["ResidentVariable"] = ()  # Of a first stage's variable, the later stages'.

    def _allocate(self, location: Location) -> Slice:
        return Slice(**vars(location), variable=self, value_to_load=None)

    @functools.cached_property
    def copies(self) -> list[Location]:
        mesh, shape = self._mesh, mtf.Shape(self.dims)
        holders, found = holders_of(mesh, shape), []
        for device, number in enumerate(mesh.own_numbers):
            begin = tuple(mesh.slice_begin(shape, number))
            own = list(filter(self._is_on, holders[begin]))
            if number in own:
                is_saver = own[self._group_index % len(own)] == number
                found.append(Location(device, "", self.region_from(begin), len(own), is_saver))
        return found

    def _is_on(self, number: int) -> bool:
        if self.stage is None:
            return True
        coordinates = mtf.pnum_to_processor_coordinates(self._mesh.shape, number)
        return bool(coordinates[mesh_axis_of(self._mesh, "layers")] == self.stage)

    @property
    def by_device(self) -> list[tuple["ResidentVariable", Location]]:
        """What each of this process's devices holds in its place."""
        found = [(variable, part) for variable in (self, *self.peers) for part in variable.copies]
        return sorted(found, key=lambda pair: pair[1].owner)

    @property
    def locations(self) -> Sequence[Location]:
        return self.copies

    def read(self) -> list[Any]:
        parts = [buffer.read() for buffer in self.held.buffers]
        value = self.held.widen(*(x if self.index is None else x[self.index] for x in parts))
        note_reader(value, self.value)
        return [value]

    held_values = read

    def value(self) -> tf.Tensor:
        return self.read()[0]

    def assign(self, value: tf.Tensor, read_value: bool = False) -> tf.Tensor:
        self.held.buffers[0].write(value)
        return value


class _Held:
    """The buffers of one variable, or of a stack of them."""

    def __init__(
        self, members: Sequence[ResidentVariable], mesh: SimdMesh, stacked: bool, expected: str
    ) -> None:
        self.members, self._mesh, self._stacked, first = members, mesh, stacked, members[0]
        for index, member in enumerate(members):
            for variable in (member, *member.peers):
                variable.held, variable.index = self, index if stacked else None
        self._packing, self._shape = first.packing, tuple(first.slice_shape)
        self._asked = self._packing.dtype if self._packing else "float32"
        types = [(expected if self._asked == "auto" else self._asked, self._shape)]
        self._run = 0  # How many integers share each held scale. 0 for a floating type.
        if self._packing and (kind := INTEGER_TYPES.get(self._asked)):
            rows, columns = self._packing.matrix_shape(self._shape)
            # Where a layout cuts through blocks, their parts each hold a copy of the scale.
            self._run = self._packing.shared_run(self._shape, first.shape)
            blocks, n_bytes = (rows, -(-columns // self._run)), kind.bytes_for(self._run)
            types = [("int8", (*blocks, n_bytes)), (kind.scale_type.name, blocks)]
        stack = (len(members),) * stacked
        self.buffers = [Buffer(first.name, tf.as_dtype(x), stack + shape) for x, shape in types]

    def widen(self, *parts: tf.Tensor) -> tf.Tensor:
        """One member's slice in float32. The compiler folds this into what reads it."""
        value = self._widened(self._shape, *parts)
        if self._packing and self._packing.stacked and parts[0].dtype != tf.float32:
            note_experts(value, functools.partial(self._expert, parts))
        return value

    def _expert(self, parts: Sequence[tf.Tensor], index: tf.Tensor) -> tf.Tensor:
        rows = parts[0].shape[0] // self._shape[0]
        own = [read_slice(part, 0, index * rows, rows) for part in parts]
        return self._widened((1, *self._shape[1:]), *own)[0]

    def _widened(self, shape: Sequence[int], values: tf.Tensor, *scales: tf.Tensor) -> tf.Tensor:
        if not scales:
            return to_float32(values)
        assert self._packing is not None
        if values.shape[2] < self._run:  # As `from_nibbles` does.
            pairs, bits = tf.cast(values, tf.int32), tf.bitwise
            halves = [bits.right_shift(bits.left_shift(pairs, by), 28) for by in (28, 24)]
            values = tf.concat(halves, 2)
        matrix = to_float32(values) * to_float32(scales[0])[..., None]
        return from_matrix(self._packing, tf.reshape(matrix, [values.shape[0], -1]), shape)

    @explaining_full_memory()
    def load(self, read: Callable[[str, Region], np.ndarray]) -> None:
        for buffer in self.buffers:
            buffer.array = None
        places = [f"{x.stage} {part.region}" for x, part in self.members[0].by_device]
        values: dict[str, list[list[np.ndarray]]] = {place: [] for place in places}
        for member in self.members:
            for place, (variable, part) in dict(zip(places, member.by_device, strict=True)).items():
                own = functools.partial(read, variable.name)
                values[place].append(self._narrow(variable, part, own))
        if self._asked == "auto":
            is_wide = any(x.dtype == np.float32 for layers in values.values() for [x] in layers)
            self.buffers[0].dtype = tf.float32 if self._mesh.job.anyone(is_wide) else tf.bfloat16
        for number, buffer in enumerate(self.buffers):
            dtype, held = buffer.dtype.as_numpy_dtype, {}
            for place, layers in values.items():
                parts = [np.asarray(x[number], dtype) for x in layers]
                held[place] = np.stack(parts) if self._stacked else parts[0]
            buffer.array = self._mesh.runtime.put([held[place] for place in places])

    def _narrow(self, member: Variable, part: Location, read: Read) -> list[np.ndarray]:
        """What each buffer is to hold of one slice."""
        if self._packing and self._run:
            bands = [
                self._integers(member, part, read, x) for x in self._packing.bands(self._shape)
            ]
            axis = int(self._packing.transposed and not self._packing.stacked)
            return [np.concatenate(parts, axis) for parts in zip(*bands, strict=True)]
        value = member.to_hold(part, read)
        is_narrow = self._asked == "bfloat16" or (self._asked == "auto" and fits_bfloat16(value))
        return [value.astype(ml_dtypes.bfloat16) if is_narrow else value]

    def _integers(
        self, member: Variable, part: Location, read: Read, band: Region
    ) -> tuple[np.ndarray, np.ndarray]:
        """A band's integers [rows, runs, bytes], and their scales [rows, runs]."""
        assert self._packing is not None
        factors = [np.zeros(shape_of(band), dtype) for dtype in (np.int8, np.float32)]
        if math.prod(shape := shape_of(region := part.region_of(band))):
            own = tuple(map(slice, shape))
            factors[0][own], factors[1][own] = self._packing.read_integers(
                read, region, member.shape
            )
        values, scales = map(self._packing.as_matrix, factors)
        values = np.pad(values, [(0, 0), (0, -values.shape[1] % self._run)])
        values = values.reshape(len(values), -1, self._run)
        if self.buffers[0].shape[-1] < self._run:
            values = to_nibbles(values)
        return values, scales[:, :: self._run].copy()

    @explaining_full_memory()
    def fetch(self, device: int, index: int | None) -> np.ndarray:
        values, *scales = (self._mesh.runtime.get(x.array, device, index) for x in self.buffers)
        if not scales:
            return values.astype(np.float32, copy=False).reshape(self._shape)
        assert self._packing is not None
        if values.shape[2] < self._run:
            values = from_nibbles(values)
        matrix = from_integers(values, scales[0].astype(np.float32)[..., None])
        return self._packing.from_matrix(matrix.reshape(len(values), -1), self._shape)

    @explaining_full_memory()
    def checksums(self) -> list[int]:
        by_buffer = (self._mesh.runtime.checksums(buffer.array) for buffer in self.buffers)
        return [sum(own) for own in zip(*by_buffer, strict=True)]


class ResidentStore(VariableStore):
    """It needs no session, and ignores the one that it is given."""

    variables: dict[str, ResidentVariable]  # type: ignore[assignment]

    def __init__(self, expects_bfloat16: bool = True) -> None:
        """`weight_dtype` "auto" is settled by the values. Until they come, one type is assumed."""
        super().__init__()
        self._expected = "bfloat16" if expects_bfloat16 else "float32"
        self.staged: Mapping[str, Staged] = {}  # By the name of a block.

    def get(
        self,
        name: str,
        dims: Dims,
        mesh: PlacementMesh,
        packing: Packing | None = None,
        packed: bool = False,
    ) -> ResidentVariable:
        assert isinstance(mesh, SimdMesh)
        if name not in self.variables:
            variable = ResidentVariable(name, dims, mesh, self._group_index(name), None, packing)
            variable.stage = self._stage_of(name)
            if variable.stage:
                block = group_of(name)
                first = self.variables[self.staged[block].first_peer + name.removeprefix(block)]
                variable.held, first.peers = first.held, [*first.peers, variable]
                variable.name_in_graph = first.name
            else:
                _Held([variable], mesh, False, self._expected)
            self.variables[name] = variable
        return self.variables[name]

    def split(self, name: str, dims: Dims, mesh: PlacementMesh) -> Split:
        found = super().split(name, dims, mesh)
        found.stage = self._stage_of(name)
        return found

    def _stage_of(self, name: str) -> int | None:
        staged = self.staged.get(group_of(name))
        return staged.stage if staged else None

    def stacked(self, names: Sequence[str], mesh: SimdMesh) -> Callable[[], Stack]:
        """Holds these frozen variables as one stack, and gives what reads it in a graph."""
        members = [self.variables[name] for name in names]
        if members[0].index is None:
            _Held(members, mesh, True, self._expected)
        held, shape = members[0].held, [len(names), *members[0].slice_shape]
        return lambda: Stack([x.read() for x in held.buffers], tf.TensorShape(shape), held.widen)

    def load(
        self, session: Any, names: Iterable[str], read: Callable[[str, Region], np.ndarray]
    ) -> None:
        for held in self._held(names):
            held.load(read)
            self.loaded.update(x.name for member in held.members for x in (member, *member.peers))
        return_freed_memory()

    def fetch(self, session: Any, names: Iterable[str]) -> Iterator[tuple[str, Region, np.ndarray]]:
        for variable in [self.variables[name] for name in names]:
            for part in filter(lambda part: part.saved_here, variable.copies):
                value = variable.held.fetch(part.owner, variable.index)
                yield variable.name, part.region, np.asarray(value[part.unpadded])

    def checksums(self, session: Any, names: Iterable[str]) -> list[tuple[str, Location, int]]:
        return [
            (variable.name, part, checksum)
            for held in self._held(names)
            if (own := held.members[0].by_device)[0][1].copies > 1
            for (variable, part), checksum in zip(own, held.checksums(), strict=True)
        ]

    def free(self) -> None:
        for held in self._held(self.variables):
            for buffer in held.buffers:
                buffer.array = None

    def _held(self, names: Iterable[str]) -> list[_Held]:
        return list(dict.fromkeys(self.variables[name].held for name in names))
