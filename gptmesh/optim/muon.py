"""Muon: each matrix moves along its Nesterov momentum, made nearly orthogonal."""

import collections
import functools
import math
from collections.abc import Mapping, Sequence

from gptmesh.config import Config
from gptmesh.kernels.operation import Kernels, like, numbered
from gptmesh.mesh.placement import PlacementMesh, cut, join
from gptmesh.mesh.xla import compiled
from gptmesh.optim.parameter import Parameter, PerDevice, Step, Tensors, map_slices
from gptmesh.optim.slots import matrix_axes, matrix_shape
from gptmesh.runtime import tf

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_SMALLEST_NORM = 1e-7


def _nesterov(step: Step, gradient: tf.Tensor, m: tf.Tensor, *, beta: float) -> list[tf.Tensor]:
    gradient *= (1 - beta) * step.numbers[0]
    m = tf.where(step.apply, beta * m + gradient, m)
    return [beta * m + gradient, m]


def _native_nesterov(
    kernels: Kernels, step: Step, gradient: tf.Tensor, m: tf.Tensor | tf.Variable, *, beta: float
) -> list[tf.Tensor]:
    results = [like(x) for x in (gradient, m) if not isinstance(x, tf.Variable)]
    found = kernels.run(
        "nesterov", {"gradient": gradient, **step._asdict(), "m": m}, results, beta=beta
    )
    return [found[0], found[-1]]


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


def _native_orthogonalize(
    kernels: Kernels, tensors: Sequence[tf.Tensor], *, shapes: Sequence[tuple[int, ...]], steps: int
) -> list[tf.Tensor]:
    settings = dict(zip("abc", _NEWTON_SCHULZ, strict=True)) | {"smallest_norm": _SMALLEST_NORM}
    settings |= {"steps": steps, "int16": kernels.int16}
    found: dict[tuple[int, ...], list[tf.Tensor]] = {}
    for rows, columns in dict.fromkeys(shapes):
        own = [x for x, shape in zip(tensors, shapes, strict=True) if shape == (rows, columns)]
        results = list(map(like, own))
        found[rows, columns] = kernels.run(
            "orthogonalize", numbered(own), results, rows=rows, columns=columns, **settings
        )
    return [found[shape].pop(0) for shape in shapes]


def _transposed_if(x: tf.Tensor, transpose: bool) -> tf.Tensor:
    return tf.linalg.matrix_transpose(x) if transpose else x


def _descend(
    step: Step, direction: tf.Tensor, weight: tf.Tensor, *, scale: float, decay: float
) -> list[tf.Tensor]:
    change = step.numbers[1] * (scale * direction + decay * weight)
    return [tf.where(step.apply, weight - change, weight)]


def _native_descend(
    kernels: Kernels,
    step: Step,
    direction: tf.Tensor,
    weight: tf.Tensor | tf.Variable,
    **settings: float,
) -> list[tf.Tensor]:
    inputs = {"direction": direction, **step._asdict(), "weight": weight}
    results = [like(x) for x in (step.apply, weight) if not isinstance(x, tf.Variable)]
    return kernels.run("descend", inputs, results, **settings)[-1:]


def update(config: Config, mesh: PlacementMesh, step: Step, arguments: Tensors) -> Tensors:
    def of_descent(parameter: Parameter) -> dict[str, float]:
        inputs, outputs = matrix_shape(parameter.spec)
        return {"scale": math.sqrt(max(1, outputs / inputs)), "decay": parameter.decay}

    own, beta = {p: [g, m] for p, (g, _, m) in arguments.items()}, {"beta": config.muon_momentum}
    momenta = map_slices(
        mesh, _nesterov, step, own, lambda _: beta, _native_nesterov, by_block=False
    )
    directions = _directions(config, mesh, {p: ahead for p, (ahead, _) in momenta.items()})
    own = {p: [directions[p], weight] for p, (_, weight, _) in arguments.items()}
    weights = map_slices(mesh, _descend, step, own, of_descent, _native_descend, by_block=False)
    return {p: [*weights[p], m] for p, (_, m) in momenta.items()}


def _directions(
    config: Config, mesh: PlacementMesh, ahead: Mapping[Parameter, PerDevice]
) -> dict[Parameter, PerDevice]:
    """All-gathers each split matrix, orthogonalizes it on one device, and splits it again."""
    batches, wholes, split_along = collections.defaultdict(list), {}, {}
    for parameter, x in ahead.items():
        names, matrix = [dim.name for dim in parameter.split.dims], matrix_axes(parameter.spec)
        axes, sides = matrix.rows + matrix.columns, sorted(matrix_shape(parameter.spec))
        split_along[parameter] = [(i, names[i]) for i in axes if mesh.shards(names[i]) > 1]
        for axis, name in split_along[parameter]:
            x = join(mesh, x, axis, name, parameter.spec.shape[axis])
        wholes[parameter] = parameter.split.joined(axes)
        for location in wholes[parameter].slices:
            batches[tuple(sides), location.device].append((parameter, location, x[location.owner]))
    found, kernels = {}, mesh.kernels
    orthogonalize = functools.partial(_native_orthogonalize, kernels) if kernels else _orthogonalize
    for (_, device), members in batches.items():
        parameters, locations, tensors = zip(*members, strict=True)
        shapes = tuple(matrix_shape(p.spec) for p in parameters)
        with tf.device(device):
            results = orthogonalize(tensors, shapes=shapes, steps=config.muon_steps)
        for parameter, location, x in zip(parameters, locations, results, strict=True):
            found[parameter, location.owner] = x
    directions = {}
    for parameter, whole in wholes.items():
        x = whole.spread([found[parameter, location.owner] for location in whole.slices])
        for axis, name in split_along[parameter]:
            x = cut(mesh, x, axis, name)
        directions[parameter] = x
    return directions
