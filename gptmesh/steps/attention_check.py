"""Holding cuDNN's attention against our own blocks, on a model's shapes, before it is trained."""

import functools
import logging
from collections.abc import Iterable
from typing import NamedTuple

from gptmesh import ops
from gptmesh.config import Config
from gptmesh.errors import RunError
from gptmesh.mesh.dimensions import indices
from gptmesh.mesh.program import Program, slices_of
from gptmesh.mesh.random import uniform
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.simd import SimdMesh
from gptmesh.mesh.tiling import suits_cudnn
from gptmesh.mesh.tracing import XlaFunction
from gptmesh.mesh.xla import to_float32
from gptmesh.model.decoder import decoder_of
from gptmesh.model.layers.softmax import SoftmaxMixer
from gptmesh.tf_private import xla_optimization_barrier
from gptmesh.waiting import waiting

logger = logging.getLogger(__name__)

TOLERANCE = 4e-2  # As a share of a result's largest element.
# Scores this far apart give most of a query's weight to one key, so one wrongly masked key shows.
_SCORE_DEVIATION = 4.0
_LONGEST = 8192  # Past any window. Our own blocks would need much memory for more.


class Shape(NamedTuple):
    """Of one device's attention."""

    length: int
    n_heads: int
    n_kv_heads: int
    width: int
    causal: bool
    window: int | None
    precision: str


def shapes_for_cudnn(configs: Iterable[Config]) -> list[Shape]:
    found = [
        Shape(
            length=min(config.n_ctx, _LONGEST + (mixer.window or 0)),
            n_heads=mixer.n_heads // config.shards("heads"),
            n_kv_heads=mixer.n_kv_heads // config.shards("heads"),
            width=mixer.width,
            causal=mixer.causal,
            window=mixer.window,
            precision=config.activation_dtype,
        )
        for config in configs
        for _, mixer in decoder_of(config).find(SoftmaxMixer)
        if suits_cudnn(config.activation_dtype, mixer.width, mixer.causal, mixer.window)
    ]
    return list(dict.fromkeys(found))


def cudnn_agrees(mesh: SimdMesh, shapes: Iterable[Shape]) -> bool:
    """The same in every process. If not, it warns."""
    problem = None
    for shape in shapes:
        try:
            with waiting("Checking cuDNN's attention"):
                error = float(comparison(mesh, shape)())
        except (RuntimeError, ValueError, RunError) as refusal:
            problem = f"does not run ({str(refusal).strip().partition(chr(10))[0][:200]})"
        else:
            problem = problem if error <= TOLERANCE else f"is off by {error:.1e}"
        if mesh.job.anyone(problem is not None):
            problem = problem or "fails in another process"
            logger.warning("cuDNN's attention %s, so a slower one is used.", problem)
            return False
    return True


def comparison(mesh: SimdMesh, shape: Shape) -> XlaFunction:
    """A function of nothing that gives the largest error in the output and the gradients."""
    return XlaFunction(mesh, functools.partial(_largest_error, mesh, shape))


def _largest_error(mesh: SimdMesh, shape: Shape) -> tf.Tensor:
    found = _attend(mesh, shape, tf.as_dtype(shape.precision), fused=True)
    errors = [
        tf.reduce_max(tf.abs(x - right)) / tf.reduce_max(tf.abs(right)) + 0 * tf.reduce_sum(x)
        for x, right in zip(found, _attend(mesh, shape, tf.float32, fused=False), strict=True)
    ]
    # A maximum may skip a NaN, which the sums above have carried here.
    error = tf.reduce_max(tf.where(tf.math.is_nan(errors), float("inf"), errors))
    everywhere = mesh.allreduce(mesh.LaidOutTensor([error]), list(range(mesh.ndims)), "MAX")
    return everywhere.tensor_list[0]


def _attend(mesh: SimdMesh, shape: Shape, dtype: tf.DType, fused: bool) -> list[tf.Tensor]:
    program = Program(SimdMesh({"all": 1}, {}, mesh.runtime, mesh.tiling._replace(cudnn=fused)))

    def noise(seed: int, n_heads: int) -> mtf.Tensor:
        """Of deviation 1, and exact in 16 bits."""
        sizes = {"batch": 1, "sequence": shape.length, "heads": n_heads, "width": shape.width}
        # Given a constant, TensorFlow would work out the noise itself, and put it in the program.
        [key] = xla_optimization_barrier([tf.constant(seed)], "key")
        values = (uniform(key, [tf.range(n) for n in sizes.values()]) - 0.5) * 12**0.5
        return program.take(tf.cast(tf.round(values * 32) / 32, dtype), list(sizes.items()))

    counts = shape.n_heads, shape.n_kv_heads, shape.n_kv_heads, shape.n_heads
    q, k, v, dy = (noise(seed, count) for seed, count in enumerate(counts))
    attended = ops.attention(
        q,
        k,
        v,
        indices(program.mesh, q.shape[1]),
        documents=None,
        window=shape.window,
        causal=shape.causal,
        scale=_SCORE_DEVIATION / shape.width**0.5,
        dropout=ops.Dropout(),
    )
    results = [*attended, *mtf.gradients([attended.mixed], [q, k, v], [dy])]
    lowering = program.lower(kept=results)
    return [to_float32(slices_of(lowering, x)[0]) for x in results]
