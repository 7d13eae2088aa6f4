"""Adding calls of native kernels to a TensorFlow graph."""

import ctypes
import dataclasses
import functools
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gptmesh.kernels import library
from gptmesh.runtime import tf

# In the order of `Kind` in activation.c.
ACTIVATIONS = ("gelu", "gelu_exact", "quick_gelu", "silu", "relu", "squared_relu")

# The type and the shape of an output. A size that only run time knows is None.
Result = tuple[tf.DType, Sequence[int | None]]


def like(x: tf.Tensor, dtype: tf.DType | None = None) -> Result:
    return dtype or x.dtype, x.shape


@dataclasses.dataclass(frozen=True)
class Kernels:
    """One build of the kernels, as one device runs it."""

    name: str
    threads: int
    # Whether the processor has bfloat16 matmuls, which only TensorFlow's oneDNN makes use of.
    multiplies_bfloat16: bool = False

    def run(
        self, kernel: str, inputs: Mapping[str, Any], results: Sequence[Result], **settings: float
    ) -> list[tf.Tensor]:
        """An input is a tensor, a variable to update, or None if it is left out.

        The kernel's C function says what its inputs, settings and outputs are, and checks them.
        """
        given = {name: x for name, x in inputs.items() if x is not None}
        tensors = [x.handle if isinstance(x, tf.Variable) else x for x in given.values()]
        settings["threads"] = self.threads
        names = "signature", "settings", "input_types", "output_types"
        attributes = {name: tf.compat.v1.AttrValue() for name in names}
        attributes["signature"].s = " ".join([kernel, *given, *settings]).encode()
        doubles = struct.pack(f"{len(settings)}d", *settings.values())
        attributes["settings"].list.i.extend(struct.unpack(f"{len(settings)}q", doubles))
        attributes["input_types"].list.type.extend(x.dtype.as_datatype_enum for x in tensors)
        attributes["output_types"].list.type.extend(x.as_datatype_enum for x, _ in results)
        operation = tf.compat.v1.get_default_graph().create_op(
            _operation_type(self.name), tensors, name=kernel, attrs=attributes
        )
        for output, (_, shape) in zip(operation.outputs, results, strict=True):
            output.set_shape(shape)
        return list(operation.outputs)


def _operation_type(name: str) -> str:
    return f"Gptmesh{name.title()}"


@functools.cache
def register(name: str) -> bool:
    """Makes a build known to TensorFlow, and tells whether that worked."""
    function = library.open_library(name).gptmesh_register
    function.argtypes, function.restype = [ctypes.c_void_p, ctypes.c_char_p], ctypes.c_char_p
    # TensorFlow's C API is in the library that it links custom operations against.
    found = sorted(Path(tf.sysconfig.get_lib()).glob("libtensorflow_framework.*"))
    if not found:
        library.fall_back("this TensorFlow has no libtensorflow_framework")
    elif missing := function(ctypes.CDLL(str(found[0]))._handle, _operation_type(name).encode()):
        library.fall_back(f"TensorFlow {tf.__version__} has no working {missing.decode()}")
    return name in library.available()
