"""A mesh operation that runs one ordinary TensorFlow function on each device's slices.

The function may be a generator. It then yields `Sum(x, dims)` or `Max(x, dims)` wherever it needs
a value from the devices that hold the other parts of `dims`, and is sent the result. So each
operation is written once, and the layout rules alone decide what is communicated.
"""

import functools
import inspect
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, NamedTuple

from gptmesh.errors import InputError
from gptmesh.mesh.kernel import kernel
from gptmesh.mesh.shim import mtf, tf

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


Gradient = Callable[["Fused", list[mtf.Tensor]], Sequence[mtf.Tensor | None]]


class Fused(mtf.Operation):
    """`function(*slices, **settings)` on every device.

    Args:
        gradient: Maps this operation and its outputs' gradients to those of its first inputs.
        one_kernel_unless_split: Compiles a generator whole when none of these is split.
        after: Tensors to wait for.
        cheap: The backward pass makes the output again instead of keeping it (see `again`).
    """

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Sequence[mtf.Tensor],
        outputs: Sequence[Output],
        *,
        gradient: Gradient | None = None,
        one_kernel_unless_split: Dims | None = None,
        after: Sequence[mtf.Tensor] = (),
        cheap: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__([*inputs, *after], name=function.__name__.strip("_"))
        self._outputs = [
            mtf.Tensor(self, mtf.Shape(out.dims), out.dtype, index=index)
            for index, out in enumerate(outputs)
        ]
        self.settings = settings
        self.cheap = cheap
        self._function, self._gradient, self._results = function, gradient, outputs
        self._inner_dims = one_kernel_unless_split
        self._n_arguments = len(inputs)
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
                self.inputs[: self._n_arguments],
                self._results,
                one_kernel_unless_split=self._inner_dims,
                after=[after],
                **self.settings,
            )
        return self._repeat

    def lower(self, lowering: mtf.Lowering) -> None:
        mesh = lowering.mesh_impl(self)
        self._check_layout(mesh)
        function = self._function
        if self._inner_dims is not None and not _split_axes(mesh, self._inner_dims):
            function = _as_one_kernel(function)
        laid_out = [lowering.tensors[x] for x in self.inputs]
        waits = [_local_part(x).tensor_list for x in laid_out[self._n_arguments :]]
        arguments = [x.to_laid_out_tensor().tensor_list for x in laid_out[: self._n_arguments]]

        def on_device(index: int) -> Any:
            slices = [argument[index] for argument in arguments]
            if waits:
                with tf.control_dependencies([wait[index] for wait in waits]):
                    slices[0] = tf.identity(slices[0])
            return function(*slices, **self.settings)

        results = mesh.on_each_device(on_device)
        if inspect.isgeneratorfunction(function):
            results = _run_in_step(mesh, results)
        columns = zip(*(tf.nest.flatten(result) for result in results), strict=True)
        for tensor, out, slices in zip(self.outputs, self._results, columns, strict=True):
            value = _partial_sum(mesh, list(slices), _split_axes(mesh, out.summed))
            lowering.set_tensor_lowering(tensor, value)

    def _check_layout(self, mesh: mtf.MeshImpl) -> None:
        # Mesh TensorFlow checks one tensor at a time, which misses dimensions that meet inside.
        seen: dict[int, str] = {}
        for tensor in self.inputs[: self._n_arguments] + self.outputs:
            for dim in tensor.shape:
                for axis in _split_axes(mesh, [dim]):
                    if seen.setdefault(axis, dim.name) != dim.name:
                        raise InputError(
                            f'layout splits both "{seen[axis]}" and "{dim.name}" over '
                            f'"{mesh.shape[axis].name}", but they meet in one operation. '
                            "Give each its own mesh axis."
                        )


def again(x: mtf.Tensor, after: mtf.Tensor) -> mtf.Tensor:
    """`x` for the backward pass: made anew once `after` exists, if that is cheap."""
    source = x.operation
    if isinstance(source, Fused) and source.cheap:
        return source.repeat(after).outputs[source.outputs.index(x)]
    return x


def _split_axes(mesh: mtf.MeshImpl, dims: Iterable[mtf.Dimension]) -> list[int]:
    """The mesh axes over which any of `dims` is split."""
    axes = {mesh.tensor_dimension_to_mesh_axis(dim) for dim in dims}
    return sorted(axes - {None})


def _partial_sum(mesh: mtf.MeshImpl, slices: list[tf.Tensor], axes: list[int]) -> Any:
    """Slices that are summed over mesh axes only when needed, so that sums can be merged."""
    laid_out = mesh.LaidOutTensor(slices)
    return mtf.LazyAllreduceSum(mesh, laid_out, axes) if axes else laid_out


def _local_part(laid_out: Any) -> Any:
    """What each device holds before any pending sum."""
    return laid_out.laid_out_input if isinstance(laid_out, mtf.LazyAllreduceSum) else laid_out


def _advance(steps: Steps, reply: tf.Tensor | None) -> Any:
    try:
        return steps.send(reply)
    except StopIteration as finished:
        return finished.value


def _run_in_step(mesh: mtf.MeshImpl, devices: list[Steps]) -> list[Any]:
    """Runs each device's generator to its next request, all-reduces, and goes on."""
    replies = [None] * len(devices)
    while True:
        requests = mesh.on_each_device(lambda i, sent=replies: _advance(devices[i], sent[i]))
        first = requests[0]
        if not isinstance(first, Sum | Max):
            return list(requests)
        values = mesh.LaidOutTensor([request.value for request in requests])
        kind = "SUM" if isinstance(first, Sum) else "MAX"
        replies = mesh.allreduce(values, _split_axes(mesh, first.dims), kind).tensor_list


@functools.cache
def _as_one_kernel(function: Callable[..., Steps]) -> Callable[..., Any]:
    def alone(*slices: tf.Tensor, **settings: Any) -> Any:
        steps = function(*slices, **settings)
        result = _advance(steps, None)
        while isinstance(result, Sum | Max):
            result = _advance(steps, result.value)
        return result

    alone.__name__ = function.__name__
    return kernel(alone)
