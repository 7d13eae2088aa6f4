"""Adding calls of native kernels to a TensorFlow graph."""

import ctypes
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gptmesh.kernels import library
from gptmesh.kernels.program import Call, encode
from gptmesh.runtime import tf

# In the order of `Kind` in activation.c.
ACTIVATIONS = ("gelu", "gelu_exact", "quick_gelu", "silu", "relu", "squared_relu", "sigmoid")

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
    int16: bool = False  # Whether matmuls round both sides to 16-bit integers.

    def run(
        self, kernel: str, inputs: Mapping[str, Any], results: Sequence[Result], **settings: float
    ) -> list[tf.Tensor]:
        """An input is a tensor, a variable to update, or None if it is left out.

        The kernel's C function says what its inputs, settings and outputs are, and checks them.
        """
        given = {name: x for name, x in inputs.items() if x is not None}
        tensors = [x.handle if isinstance(x, tf.Variable) else x for x in given.values()]
        settings["threads"] = self.threads
        types = [dtype.as_datatype_enum for dtype, _ in results]
        call = Call(kernel, {name: index for index, name in enumerate(given)}, settings, types)
        outputs = {len(tensors) + index: result for index, result in enumerate(results)}
        operation = self.run_program(tensors, [call], outputs, kernel)
        single_calls(operation.graph)[operation] = call
        return list(operation.outputs)

    def run_program(
        self,
        inputs: Sequence[tf.Tensor],
        calls: Sequence[Call],
        outputs: Mapping[int, Result],
        name: str,
    ) -> tf.Operation:
        """`outputs` are the values that leave the program."""
        input_types = [x.dtype.as_datatype_enum for x in inputs]
        names = "text", "numbers", "input_types", "output_types"
        attributes = {key: tf.compat.v1.AttrValue() for key in names}
        attributes["text"].s, numbers = encode(input_types, calls, list(outputs))
        attributes["numbers"].list.i.extend(numbers)
        attributes["input_types"].list.type.extend(input_types)
        attributes["output_types"].list.type.extend(x.as_datatype_enum for x, _ in outputs.values())
        operation = tf.compat.v1.get_default_graph().create_op(
            _operation_type(self.name), inputs, name=name, attrs=attributes
        )
        for output, (_, shape) in zip(operation.outputs, outputs.values(), strict=True):
            output.set_shape(shape)
        return operation


def single_calls(graph: tf.Graph) -> dict[tf.Operation, Call]:
    """The nodes that `Kernels.run` has added to a graph."""
    held = graph.get_collection_ref(("gptmesh_calls",))  # No tuple key is exported.
    if not held:
        held.append({})
    return held[0]


def numbered(inputs: Sequence[tf.Tensor]) -> dict[str, tf.Tensor]:
    """For a kernel that takes any number."""
    return {f"x{index}": x for index, x in enumerate(inputs)}


def axes_as_settings(sizes: Sequence[int]) -> dict[str, int]:
    return {"n_axes": len(sizes)} | {f"axis_{axis}": size for axis, size in enumerate(sizes)}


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
