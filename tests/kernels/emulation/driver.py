"""Kernels that run in another process, driver.c, which may be built for another processor."""

import functools
import os
import shlex
import subprocess
import threading

import numpy as np

from gptmesh.kernels.operation import Kernels
from gptmesh.kernels.program import encode
from gptmesh.runtime import tf

# The command that starts the driver. If it is set, that is the only build which is checked.
COMMAND_VARIABLE = "GPTMESH_TEST_DRIVER"
_one_at_a_time = threading.Lock()


@functools.cache
def _driver():
    command = shlex.split(os.environ[COMMAND_VARIABLE])
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def _write(*parts):
    _driver().stdin.writelines(x for part in parts for x in (np.int64(len(part)).tobytes(), part))
    _driver().stdin.flush()


def _read():
    count = _driver().stdout.read(8)
    assert count, f"the driver ended with status {_driver().wait()}"
    return _driver().stdout.read(int.from_bytes(count, "little"))


def _run(text, numbers, output_types, *inputs):
    with _one_at_a_time:
        _write(text, np.int64(numbers).tobytes())
        for x in map(np.asarray, inputs):
            _write(np.int64(x.shape).tobytes(), x.tobytes())
        if message := _read():
            raise ValueError(message.decode())  # TensorFlow makes it an InvalidArgumentError.
        parts = [(np.frombuffer(_read(), np.int64), _read()) for _ in output_types]
    pairs = zip(parts, output_types, strict=True)
    return [np.frombuffer(data, x.as_numpy_dtype).reshape(axes).copy() for (axes, data), x in pairs]


class DrivenKernels(Kernels):
    """They take tensors, and no variables."""

    def run_program(self, inputs, calls, outputs, name):
        program = encode([x.dtype.as_datatype_enum for x in inputs], calls, list(outputs))
        types = [dtype for dtype, _ in outputs.values()]
        run = functools.partial(_run, *program, types)
        results = tf.numpy_function(run, inputs, types, name=name)
        results = tf.nest.flatten(results)
        for result, (_, shape) in zip(results, outputs.values(), strict=True):
            result.set_shape(shape)
        return results[0].op
