"""Muon: each matrix moves along its Nesterov momentum, made nearly orthogonal."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gptmesh.config import Config
from gptmesh.mesh.placement import PlacementMesh, cut, join
from gptmesh.mesh.xla import compiled
from gptmesh.optim.parameter import Parameter
from gptmesh.optim.slots import matrix_axes
from gptmesh.optim.tasks import PerDevice, Step, Task, run_tasks
from gptmesh.runtime import tf

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_SMALLEST_NORM = 1e-7


class _Matrix(NamedTuple):
    inputs: int
    outputs: int
    axes: tuple[int, ...]  # The weight's axes that make up one matrix.

    @classmethod
    def of(cls, parameter: Parameter) -> "_Matrix":
        axes, shape = matrix_axes(parameter.spec), parameter.spec.shape
        assert axes is not None
        inputs, outputs = (math.prod(shape[i] for i in side) for side in (axes.rows, axes.columns))
        return cls(inputs, outputs, axes.rows + axes.columns)

    @property
    def sides(self) -> tuple[int, int]:
        return min(self.inputs, self.outputs), max(self.inputs, self.outputs)


def numbers(config: Config, schedule: tf.Tensor, n_updates: tf.Tensor) -> list[tf.Tensor]:
    return [config.muon_lr * schedule]


def _nesterov(step: Step, gradient: tf.Tensor, m: tf.Tensor, *, beta: float) -> list[tf.Tensor]:
    gradient *= (1 - beta) * step.numbers[0]
    m = tf.where(step.apply, beta * m + gradient, m)
    return [beta * m + gradient, m]


@compiled
def _orthogonalize(
    tensors: Sequence[tf.Tensor], *, shapes: tuple[tuple[int, int], ...], steps: int
) -> list[tf.Tensor]:
    """Newton-Schulz on matrices of one shape, stacked, with tall ones transposed."""
    stacks = [tf.reshape(x, [-1, *shape]) for x, shape in zip(tensors, shapes, strict=True)]
    tall = [rows > columns for rows, columns in shapes]
    x = tf.concat(
        [_transposed_if(x, transpose) for x, transpose in zip(stacks, tall, strict=True)], 0
    )
    x /= tf.maximum(tf.sqrt(tf.reduce_sum(tf.square(x), [1, 2], keepdims=True)), _SMALLEST_NORM)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(steps):
        gram = tf.matmul(x, x, transpose_b=True)
        x = tf.matmul(a * tf.eye(x.shape[1]) + b * gram + c * tf.matmul(gram, gram), x)
    results = zip(tf.split(x, [stack.shape[0] for stack in stacks]), tall, tensors, strict=True)
    return [tf.reshape(_transposed_if(x, transpose), like.shape) for x, transpose, like in results]


def _transposed_if(x: tf.Tensor, transpose: bool) -> tf.Tensor:
    return tf.linalg.matrix_transpose(x) if transpose else x


def _descend(
    step: Step, direction: tf.Tensor, weight: tf.Tensor, *, scale: float, decay: float
) -> list[tf.Tensor]:
    change = step.numbers[1] * (scale * direction + decay * weight)
    return [tf.where(step.apply, weight - change, weight)]


def update(
    config: Config, mesh: PlacementMesh, step: Step, arguments: Mapping[Parameter, list[PerDevice]]
) -> list[list[PerDevice]]:
    matrices = {parameter: _Matrix.of(parameter) for parameter in arguments}
    tasks = [
        Task(parameter.split, [gradient, m], {"beta": config.muon_momentum}, call=None)
        for parameter, (gradient, _, m) in arguments.items()
    ]
    ahead, momenta = zip(*run_tasks(mesh, _nesterov, step, tasks), strict=True)
    directions = _directions(config, mesh, matrices, dict(zip(arguments, ahead, strict=True)))
    tasks = []
    for parameter, (_, weight, _) in arguments.items():
        matrix = matrices[parameter]
        scale = math.sqrt(max(1, matrix.outputs / matrix.inputs))
        settings = {"scale": scale, "decay": parameter.decay}
        tasks.append(Task(parameter.split, [directions[parameter], weight], settings, call=None))
    weights = run_tasks(mesh, _descend, step, tasks)
    return [[weight, m] for [weight], m in zip(weights, momenta, strict=True)]


def _directions(
    config: Config,
    mesh: PlacementMesh,
    matrices: Mapping[Parameter, _Matrix],
    ahead: Mapping[Parameter, PerDevice],
) -> dict[Parameter, PerDevice]:
    """All-gathers each split matrix, orthogonalizes it on one device, and splits it again."""
    chains, wholes, split_along = collections.defaultdict(list), {}, {}
    for parameter, matrix in matrices.items():
        names, x = [dim.name for dim in parameter.split.dims], ahead[parameter]
        split_along[parameter] = [(i, names[i]) for i in matrix.axes if mesh.shards(names[i]) > 1]
        for axis, name in split_along[parameter]:
            x = join(mesh, x, axis, name, parameter.spec.shape[axis])
        wholes[parameter] = parameter.split.joined(matrix.axes)
        for location in wholes[parameter].slices:
            chains[matrix.sides, location.device].append((parameter, location, x[location.owner]))
    found = {}
    for (_, device), members in chains.items():
        parameters, locations, tensors = zip(*members, strict=True)
        shapes = tuple((matrices[p].inputs, matrices[p].outputs) for p in parameters)
        with tf.device(device):
            results = _orthogonalize(tensors, shapes=shapes, steps=config.muon_steps)
        for parameter, location, x in zip(parameters, locations, results, strict=True):
            found[parameter, location.owner] = x
    directions = {}
    for parameter, whole in wholes.items():
        x = whole.spread([found[parameter, location.owner] for location in whole.slices])
        for axis, name in split_along[parameter]:
            x = cut(mesh, x, axis, name)
        directions[parameter] = x
    return directions
