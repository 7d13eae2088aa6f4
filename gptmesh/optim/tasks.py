"""Running a function once for each distinct slice of many tensors, in few compiled calls.

The function takes the step's numbers, then its arguments' slices, then its settings by keyword.
It gives new values for its last arguments. Where such an argument is a variable, the value is
written to it, and the result is only something to wait for.
"""

import collections
import inspect
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from gptmesh.mesh.fused import Sum
from gptmesh.mesh.pending import finish_sums, partial_sum, split_axes
from gptmesh.mesh.placement import PlacementMesh
from gptmesh.mesh.variables import Split
from gptmesh.mesh.xla import compiled
from gptmesh.runtime import tf

PerDevice = list[Any]  # A tensor or a variable for each of this process's devices.
# A function that needs sums over other slices yields each `Sum`, and then its results.
Steps = Generator[Sum | list[tf.Tensor], tf.Tensor, None]


class Step(NamedTuple):
    """The numbers that change from step to step, and whether this update is to be made."""

    numbers: tf.Tensor
    apply: tf.Tensor


class Task(NamedTuple):
    split: Split
    arguments: Sequence[PerDevice]
    settings: Mapping[str, Hashable]
    call: Hashable  # Tasks with the same value here are compiled into one call per device.


def run_tasks(
    mesh: PlacementMesh,
    function: Callable[..., Any],
    step: Step,
    tasks: Sequence[Task],
    native: Callable[..., list[tf.Tensor]] | None = None,
) -> list[list[PerDevice]]:
    """Each task's results. `native` takes the kernels first, and writes to variables itself."""
    calls, stepwise, results = collections.defaultdict(list), {}, {}
    for number, task in enumerate(tasks):
        for index, place in enumerate(task.split.slices):
            slices = [argument[place.owner] for argument in task.arguments]
            if native and mesh.kernels:
                with tf.device(place.device):
                    results[number, index] = native(mesh.kernels, step, *slices, **task.settings)
            elif inspect.isgeneratorfunction(function) and split_axes(mesh, task.split.dims):
                stepwise[number, index] = slices
            else:
                calls[task.call, place.owner, place.device].append(((number, index), slices))
    results |= _run_in_lockstep(mesh, function, step, tasks, stepwise)
    for (*_, device), members in calls.items():
        keys, arguments = zip(*members, strict=True)
        settings = tuple(tuple(tasks[number].settings.items()) for number, _ in keys)
        with tf.device(device):
            token, found = _update(step, arguments, function=function, settings=settings)
        for key, values in zip(keys, found, strict=True):
            results[key] = [token if value is None else value for value in values]
    return [
        [task.split.spread(values) for values in zip(*slices, strict=True)]
        for number, task in enumerate(tasks)
        for slices in [[results[number, index] for index in range(len(task.split.slices))]]
    ]


@compiled
def _update(
    step: Step,
    members: Sequence[Sequence[Any]],
    *,
    function: Callable[..., Any],
    settings: tuple[tuple[tuple[str, Hashable], ...], ...],
) -> tuple[tf.Tensor, list[list[tf.Tensor | None]]]:
    results, writes = [], []
    for arguments, own_settings in zip(members, settings, strict=True):
        values = function(step, *map(tf.convert_to_tensor, arguments), **dict(own_settings))
        if inspect.isgenerator(values):
            steps, values = values, next(values)
            while isinstance(values, Sum):
                values = steps.send(values.value)
        kept = _write(arguments, values)
        writes += [x for x in kept if isinstance(x, tf.Operation)]
        results.append([None if isinstance(x, tf.Operation) else x for x in kept])
    with tf.control_dependencies(writes):
        return tf.identity(step.apply), results


def _write(arguments: Sequence[Any], values: Sequence[tf.Tensor]) -> list[Any]:
    with tf.control_dependencies(values):
        return [
            old.assign(new, read_value=False) if isinstance(old, tf.Variable) else new
            for old, new in zip(arguments[-len(values) :], values, strict=True)
        ]


def _run_in_lockstep(
    mesh: PlacementMesh,
    function: Callable[..., Steps],
    step: Step,
    tasks: Sequence[Task],
    members: Mapping[tuple[int, int], Sequence[Any]],
) -> dict[tuple[int, int], list[Any]]:
    """Runs each slice's generator to its next sum, makes all those sums together, and goes on."""
    running = {}
    results: dict[tuple[int, int], list[Any]] = {}
    replies: dict[int, PerDevice] = {}
    while len(results) < len(members):
        requests = collections.defaultdict(list)
        for (number, index), arguments in members.items():
            if (key := (number, index)) in results:
                continue
            place = tasks[number].split.slices[index]
            with tf.device(place.device):
                if key not in running:
                    tensors = map(tf.convert_to_tensor, arguments)
                    running[key] = function(step, *tensors, **tasks[number].settings)
                reply = replies[number][place.owner] if number in replies else None
                request = running[key].send(reply)
                if isinstance(request, Sum):
                    requests[number].append(request)
                else:
                    results[key] = _write(arguments, request)
        pending = {}
        for number, sums in requests.items():
            values = tasks[number].split.spread([request.value for request in sums])
            pending[number] = partial_sum(mesh, values, split_axes(mesh, sums[0].dims))
        replies = finish_sums(mesh, pending)
    return results
