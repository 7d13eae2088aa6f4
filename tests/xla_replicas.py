"""Runs a TensorFlow function as XLA replicas on the CPU, with XLA's own collectives."""

import jax
import numpy as np

from gptmesh.runtime import tf


class Replicas:
    """TensorFlow lowers the function to XLA. Only JAX's client can start several replicas."""

    def __init__(self, function, example, count):
        from jax._src import compiler
        from jaxlib import _jax, xla_client

        compiled = tf.function(function, jit_compile=True, autograph=False)
        lowered = compiled.experimental_get_compiler_ir(*example)
        self.text = lowered("hlo")
        client = xla_client.make_cpu_client(num_devices=count)
        self._devices = client.devices()
        options = compiler.get_compile_options(count, 1, backend=client)
        options.executable_build_options.debug_options.xla_backend_optimization_level = 0
        self._program = client.compile_and_load(
            _jax.mlir.hlo_to_stablehlo(lowered("hlo_serialized")),
            xla_client.DeviceList(tuple(self._devices)),
            options,
        )

    def __call__(self, *arguments):
        """Each argument and result has a first axis of replicas."""
        with jax.enable_x64():
            results = self._program.execute_sharded([self._spread(x) for x in arguments])
            return [np.stack(x) for x in results.disassemble_into_single_device_arrays()]

    def _spread(self, values):
        everywhere = jax.NamedSharding(jax.sharding.Mesh(self._devices, "replicas"), jax.P())
        parts = list(map(jax.device_put, values, self._devices))
        return jax.make_array_from_single_device_arrays(parts[0].shape, everywhere, parts)
