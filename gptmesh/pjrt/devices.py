"""A mesh of PJRT's devices: placing arrays on it, and compiling modules for it.

An array that differs between devices is held as their slices, joined along the first axis.
"""

import contextlib
import functools
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import linking
from .collectives import Group, axis_names
from .module import Module, Type

_GPU_OPTIONS = {
    # A run must give the same bits each time, so no kernel is chosen by timing or adds atomically.
    "xla_gpu_autotune_level": 0,
    "xla_gpu_exclude_nondeterministic_ops": True,
    # Untuned, XLA's own matmuls are slower than cuBLAS's.
    "xla_gpu_enable_triton_gemm": False,
    # Collectives run beside the arithmetic.
    "xla_gpu_enable_latency_hiding_scheduler": True,
}
# In a loop over layers, they run beside the next layer's: as JAX 0.11 spells it, and as 0.10 does.
_PIPELINING: list[dict[str, Any]] = [
    {f"xla_gpu_pipeline_all_{x}": "COLLECTIVE_PIPELINING_MODE_ON" for x in ("gather", "reduce")},
    {f"xla_gpu_enable_pipelined_all_{x}": True for x in ("gather", "reduce")},
]


class Devices:
    def __init__(self, devices: Sequence[Any], shape: Sequence[int]) -> None:
        """`devices` are all processes', in the mesh's order. They may be only descriptions."""
        self.size, self.platform = math.prod(shape), devices[0].platform
        self._axes = axis_names(range(len(shape)))
        self._mesh = jax.sharding.Mesh(np.reshape(np.array(devices), shape), self._axes)

    def put(self, slices: Sequence[np.ndarray]) -> jax.Array:
        """Takes one for each of this process's devices."""
        pairs = zip(slices, self._mesh.local_devices, strict=True)
        own = [jax.device_put(np.atleast_1d(x), device, may_alias=False) for x, device in pairs]
        shape = self._whole_shape(Type(own[0].shape, ""))
        return jax.make_array_from_single_device_arrays(shape, self._sharding(False), own)

    def get(self, array: jax.Array, device: int = 0, row: int | None = None) -> np.ndarray:
        """What one of this process's devices holds, or one entry along its first axis."""
        wanted = self._mesh.local_devices[device]
        [shard] = (x.data for x in array.addressable_shards if x.device == wanted)
        # JAX keeps what an array gives to the host, so a passing copy is read in its place.
        return np.asarray(jax.device_put(shard, may_alias=False) if row is None else shard[row])

    def fetch(self, shared: Sequence[jax.Array]) -> list[np.ndarray]:
        return list(jax.device_get([array.addressable_data(0) for array in shared]))

    def checksums(self, array: jax.Array) -> list[int]:
        """Of each slice that this process holds, worked out on its device."""
        by_device = {x.device: _checksum(x.data) for x in array.addressable_shards}
        return [int(by_device[device]) for device in self._mesh.local_devices]

    def compile(self, module: Module, options: Mapping[str, Any] | None = None) -> "Executable":
        """`options` are the compiler's. They win over ours, which win over XLA_FLAGS."""

        def on_each(*arguments: jax.Array) -> list[jax.Array]:
            own = [x.reshape(of.shape) for x, of in zip(arguments, module.arguments, strict=True)]
            results = zip(linking.call(module, *own), module.results, strict=True)
            return [x if of.shared else jnp.atleast_1d(x) for x, of in results]

        inputs, outputs = (
            [self._sharding(of.shared) for of in types]
            for types in (module.arguments, module.results)
        )
        step = jax.shard_map(
            on_each,
            mesh=self._mesh,
            in_specs=tuple(x.spec for x in inputs),
            out_specs=[x.spec for x in outputs],
            check_vma=False,
        )
        updated = tuple(range(module.n_updated))
        jitted = jax.jit(step, in_shardings=inputs, out_shardings=outputs, donate_argnums=updated)
        with jax.enable_x64(True):
            types = [jax.ShapeDtypeStruct(self._whole_shape(x), x.dtype) for x in module.arguments]
            lowered = jitted.lower(*types)
            ours = _known_gpu_options() if self.platform == "gpu" else {}
            # What the user sets there wins.
            ours = {
                k: x for k, x in ours.items() if f"--{k}" not in os.environ.get("XLA_FLAGS", "")
            }
            return Executable(lowered.compile({**ours, **(options or {})}))

    def connect(self, groups: Sequence[Group]) -> None:
        """Passes a number through a collective over each group in turn."""

        def on_each(x: jax.Array) -> jax.Array:
            return functools.reduce(lambda x, group: group.collective(x), groups, x)

        step = jax.shard_map(
            on_each, mesh=self._mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False
        )
        jax.block_until_ready(jax.jit(step, in_shardings=self._sharding(True))(np.float32(0)))

    def _sharding(self, shared: bool) -> jax.NamedSharding:
        return jax.NamedSharding(self._mesh, jax.P() if shared else jax.P(self._axes))

    def _whole_shape(self, of: Type) -> tuple[int, ...]:
        rows, *others = of.shape or (1,)
        return of.shape if of.shared else (rows * self.size, *others)


class Executable:
    def __init__(self, compiled: Any) -> None:
        self.compiled = compiled

    def __call__(self, *arguments: Any) -> list[jax.Array]:
        """A shared argument is a NumPy array. It returns before the results are computed."""
        with jax.enable_x64(True):
            return list(self.compiled(*arguments))

    @functools.cached_property
    def memory(self) -> dict[str, int]:
        """The bytes that it needs on each device."""
        sizes = self.compiled.memory_analysis()
        return {
            "arguments": sizes.argument_size_in_bytes,
            "results": sizes.output_size_in_bytes - sizes.alias_size_in_bytes,
            "temporaries": sizes.temp_size_in_bytes,
        }

    @property
    def text(self) -> str:
        """The optimized HLO."""
        return str(self.compiled.as_text())


@functools.cache
def _known_gpu_options() -> dict[str, Any]:
    """XLA renames its options between releases, and refuses one that it does not know."""
    for spelling in _PIPELINING:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            jax.jit(lambda: 0).lower().compile(spelling)
            return _GPU_OPTIONS | spelling
    return _GPU_OPTIONS


@jax.jit
def _checksum(x: jax.Array) -> jax.Array:
    """Each element's bits times an odd number of its own, so any one change alters the sum."""
    bits = jax.lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}").astype(jnp.uint32).ravel()
    factors = jax.lax.iota(jnp.uint32, bits.size) * np.uint32(0x9E3779BA) + 1
    return jnp.sum(bits * factors, dtype=jnp.uint32)
