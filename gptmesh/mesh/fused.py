"""A mesh operation that runs one ordinary TensorFlow function on each device's slices.

The function may be a generator. It then yields `Sum(x, dims)` or `Max(x, dims)` wherever it needs
a value from the devices that hold the other parts of `dims`, and is sent the result. So each
operation is written once, and the layout rules alone decide what is communicated.

An operation may also have a native version. Which of the two runs is decided here and nowhere else.
"""

import functools
import inspect
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple

from gptmesh.errors import InputError
from gptmesh.mesh.pending import partial_sum, pending_parts, split_axes
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.xla import compiled, wait_for

Dims = Sequence[mtf.Dimension]


class Sum(NamedTuple):
    value: tf.Tensor
    dims: Dims


class Max(NamedTuple):
    value: tf.Tensor
    dims: Dims


Steps = Generator[Sum | Max, tf.Tensor, tuple[tf.Tensor, ...]]


class Output(NamedTuple):
    """A result. Each device's slice is only its share of a sum over the dimensions `summed`."""

    dims: Dims
    dtype: tf.DType
    summed: Dims = ()

    @classmethod
    def like(cls, x: mtf.Tensor, summed: Dims = ()) -> "Output":
        return cls(x.shape.dims, x.dtype, summed)


class Native(NamedTuple):
    """The same function on the native kernels, which it takes as its first argument."""

    function: Callable[..., Any]
    # Keyword arguments that the kernel can add to its first result: "addend", perhaps "bias".
    adds: tuple[str, ...] = ()
    unless_split: Dims = ()


Gradient = Callable[["Fused", list[mtf.Tensor]], Sequence[mtf.Tensor | None]]


class Fused(mtf.Operation):
    """`function(*slices, **settings)` on every device.

    Args:
        gradient: Maps this operation and its outputs' gradients to those of its first inputs.
        native: What runs in place of `function` on a mesh that has native kernels.
        one_program_unless_split: If none of these is split, a generator compiles as one program.
        after: Tensors to wait for.
        cheap: The backward pass recomputes the output instead of keeping it.
        is_bias: It only adds its second input to each row of its first.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Sequence[mtf.Tensor],
        outputs: Sequence[Output],
        *,
        gradient: Gradient | None = None,
        native: Native | None = None,
        one_program_unless_split: Dims | None = None,
        after: Sequence[mtf.Tensor] = (),
        cheap: bool = False,
        is_bias: bool = False,
        name: str | None = None,
        **settings: Any,
    ) -> None:
        super().__init__([*inputs, *after], name=(name or function.__name__).strip("_"))
        self._outputs = [
            mtf.Tensor(self, mtf.Shape(out.dims), out.dtype, index=index)
            for index, out in enumerate(outputs)
        ]
        self.settings = settings
        self.cheap, self.is_bias = cheap, is_bias
        self.arguments, self.waits, self.results = list(inputs), list(after), outputs
        self._function, self._gradient, self._native = function, gradient, native
        self._inner_dims = one_program_unless_split
        self._repeat: Fused | None = None

    @property
    def has_gradient(self) -> bool:
        return self._gradient is not None

    def gradient(self, grad_ys: list[mtf.Tensor]) -> list[mtf.Tensor | None]:
        assert self._gradient is not None
        gradients = list(self._gradient(self, grad_ys))
        return gradients + [None] * (len(self.inputs) - len(gradients))

    def repeat(self, after: mtf.Tensor) -> "Fused":
        if self._repeat is None:
            self._repeat = Fused(
                self._function,
                self.arguments,
                self.results,
                native=self._native,
                one_program_unless_split=self._inner_dims,
                after=[after],
                **self.settings,
            )
        return self._repeat

    def _native_on(self, mesh: mtf.MeshImpl) -> Native | None:
        native = self._native
        return (
            native
            if mesh.kernels and native and not split_axes(mesh, native.unless_split)
            else None
        )

    def adds_on(self, mesh: mtf.MeshImpl) -> tuple[str, ...]:
        native = self._native_on(mesh)
        return native.adds if native else ()

    def function_on(self, mesh: mtf.MeshImpl) -> Callable[..., Any]:
        self._check_layout(mesh)
        if native := self._native_on(mesh):
            return functools.partial(native.function, mesh.kernels)
        if self._inner_dims is not None and not split_axes(mesh, self._inner_dims):
            return _as_one_program(self._function)
        return self._function

    def lower(self, lowering: mtf.Lowering, added: Mapping[str, mtf.Tensor] | None = None) -> None:
        """`added` holds tensors to add to the first result, under the names from `adds_on`."""
        mesh = lowering.mesh_impl(self)
        results = dict(zip(self.outputs, self.results, strict=True))
        call = lowering, self.function_on(mesh), self.arguments, self.waits, results, self.settings
        lower_call(*call, added=added, native=self._native_on(mesh) is not None)

    def _check_layout(self, mesh: mtf.MeshImpl) -> None:
        # Mesh TensorFlow checks one tensor at a time, which misses dimensions that meet inside.
        seen: dict[int, str] = {}
        for tensor in self.arguments + self.outputs:
            for dim in tensor.shape:
                for axis in split_axes(mesh, [dim]):
                    if seen.setdefault(axis, dim.name) != dim.name:
                        raise InputError(
                            f'layout splits both "{seen[axis]}" and "{dim.name}" over '
                            f'"{mesh.shape[axis].name}", but they meet in one operation. '
                            "Give each its own mesh axis."
                        )


def lower_call(
    lowering: mtf.Lowering,
    function: Callable[..., Any],
    arguments: Sequence[mtf.Tensor],
    waits: Sequence[mtf.Tensor],
    results: Mapping[mtf.Tensor, Output],
    settings: Mapping[str, Any],
    *,
    added: Mapping[str, mtf.Tensor] | None = None,
    native: bool = False,
) -> None:
    """Calls a function on each device's slices, once `waits` exist there."""
    mesh = lowering.mesh_impl(arguments[0])
    awaited = [pending_parts(lowering.tensors[x])[0] for x in waits]
    laid_out = [lowering.tensors[x].to_laid_out_tensor().tensor_list for x in arguments]

    terms = {name: pending_parts(lowering.tensors[x])[0] for name, x in (added or {}).items()}

    def on_device(index: int) -> Any:
        slices = [argument[index] for argument in laid_out]
        if not native:  # Only native kernels read packed weights as they are.
            slices = [tf.convert_to_tensor(x) for x in slices]
        if awaited:
            slices[0] = wait_for(slices[0], [wait[index] for wait in awaited])
        return function(*slices, **settings, **{name: x[index] for name, x in terms.items()})

    values = mesh.on_each_device(on_device)
    if inspect.isgenerator(values[0]):
        values = _run_in_lockstep(mesh, values)
    columns = zip(*(tf.nest.flatten(value) for value in values), strict=True)
    for (tensor, out), slices in zip(results.items(), columns, strict=True):
        value = partial_sum(mesh, list(slices), split_axes(mesh, out.summed))
        lowering.set_tensor_lowering(tensor, value)


def recomputed_if_cheap(x: mtf.Tensor, after: mtf.Tensor) -> mtf.Tensor:
    """`x` for the backward pass. If its operation is cheap, it is run again after `after`."""
    source = x.operation
    if isinstance(source, Fused) and source.cheap:
        return source.repeat(after).outputs[source.outputs.index(x)]
    return x


def _advance(steps: Steps, reply: tf.Tensor | None) -> Any:
    try:
        return steps.send(reply)
    except StopIteration as finished:
        return finished.value


def _run_in_lockstep(mesh: mtf.MeshImpl, devices: list[Steps]) -> list[Any]:
    """Runs each device's generator to its next request, all-reduces, and goes on."""
    replies = [None] * len(devices)
    while True:
        requests = mesh.on_each_device(lambda i, sent=replies: _advance(devices[i], sent[i]))
        first = requests[0]
        if not isinstance(first, Sum | Max):
            return list(requests)
        values = mesh.LaidOutTensor([request.value for request in requests])
        kind = "SUM" if isinstance(first, Sum) else "MAX"
        replies = mesh.allreduce(values, split_axes(mesh, first.dims), kind).tensor_list


def run_alone(steps: Generator[Sum | Max, tf.Tensor, Any]) -> Any:
    """The result of a generator none of whose dimensions is split."""
    result = _advance(steps, None)
    while isinstance(result, Sum | Max):
        result = _advance(steps, result.value)
    return result


@functools.cache
def _as_one_program(function: Callable[..., Steps]) -> Callable[..., Any]:
    def alone(*slices: tf.Tensor, **settings: Any) -> Any:
        return run_alone(function(*slices, **settings))

    alone.__name__ = function.__name__
    return compiled(alone)
