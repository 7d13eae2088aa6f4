"""Stand-ins for a TPU. None of them reaches the network."""

import dataclasses

import numpy as np

from gptmesh.mesh.tpu import Tpu
from gptmesh.runtime import tf
from tests.xla_replicas import Replicas


def topology(hosts, cores_per_host):
    """Chips of two cores, in a row."""
    count = hosts * cores_per_host
    places = [[core // 2, 0, 0, core % 2] for core in range(count)]
    return tf.tpu.experimental.Topology(
        mesh_shape=[count // 2, 1, 1, 2],
        device_coordinates=np.reshape(places, [hosts, cores_per_host, 4]),
    )


@dataclasses.dataclass(frozen=True)
class EmulatedTpu(Tpu):
    """Its cores are logical CPU devices, and XLA's CPU replicas run their program."""

    count: int
    programs: list

    @classmethod
    def of(cls, count):
        settings = tf.compat.v1.ConfigProto(device_count={"CPU": count + 1, "GPU": 0})
        settings.graph_options.rewrite_options.disable_meta_optimizer = True
        return cls("", settings, None, None, count, [])

    @property
    def cores(self):
        return [f"/device:CPU:{core + 1}" for core in range(self.count)]

    @property
    def host(self):
        return "/device:CPU:0"

    def run_on_each_core(self, program, inputs, variables):
        replicas, n_results = self._compile(program, inputs[0], variables), len(program.outputs)
        self.programs.append(replicas)
        arguments = [tf.stack(column) for column in zip(*inputs, strict=True)]
        arguments += [tf.stack(copies * (self.count // len(copies))) for copies in variables]
        dtypes = [x.dtype for x in (*program.outputs, *(copies[0] for copies in variables))]
        found = tf.numpy_function(lambda *x: replicas(*x)[: len(dtypes)], arguments, dtypes)
        writes = [
            variable.assign(values[core])
            for copies, values in zip(variables, found[n_results:], strict=True)
            for core, variable in enumerate(copies)
        ]
        with tf.control_dependencies(writes):
            return [tf.reshape(result[0], []) for result in found[:n_results]]

    def _compile(self, program, inputs, variables):
        from tensorflow.python.eager import context

        def with_new_values(inputs, state):
            program.set_external_captures([variable.handle for variable in state])
            return [*program(*inputs), *(variable.read_value() for variable in state)]

        with context.eager_mode():
            state = [tf.Variable(tf.zeros(v.shape, v.dtype)) for v, *_ in variables]
            example = [tf.zeros(x.shape, x.dtype) for x in inputs]
            return Replicas(with_new_values, [example, state], self.count)
