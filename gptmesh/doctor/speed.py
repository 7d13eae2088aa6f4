"""Timing an operation at a size that suits the hardware, and the FLOP/s of matmuls."""

import functools
import time
from collections.abc import Callable, Sequence

from gptmesh import ops
from gptmesh.cluster.job import Job
from gptmesh.doctor.devices import own_devices, own_session
from gptmesh.doctor.findings import Finding
from gptmesh.mesh.placement import PlacementMesh
from gptmesh.mesh.program import Program, slices_of
from gptmesh.plan import units
from gptmesh.runtime import tf

LONG_ENOUGH_SECONDS = 0.05  # For the cost of starting an operation not to count.
_REPEATS = 5
_SIDES = [2**power for power in range(9, 15)]


def fastest_rate(
    job: Job,
    session: tf.compat.v1.Session,
    build: Callable[[int], tuple[tf.Tensor, float]],
    sizes: Sequence[int],
) -> float:
    """Work a second. `build(size)` gives a result and its work, and grows until it takes long.

    All processes run at the same moments, since in training too they share memory and links.
    """
    rates = []
    for size in sizes:
        earlier = len(tf.compat.v1.global_variables())
        result, work = build(size)
        session.run([x.initializer for x in tf.compat.v1.global_variables()[earlier:]])
        # Fetching an element waits for a GPU, without the time to copy the whole result.
        with tf.device(result.device):
            element = tf.reshape(result, [-1])[0]
        seconds = []
        for _ in range(_REPEATS):
            job.anyone(False)
            start = time.perf_counter()
            session.run(element)
            seconds.append(time.perf_counter() - start)
        rates.append(work / min(seconds))
        if job.anyone(min(seconds) > LONG_ENOUGH_SECONDS):
            break
    return rates[-1]


def measure_products(job: Job) -> Finding:
    """The slowest device's rate counts, since the others wait for it at every step."""
    flags, speeds = {}, []
    for flag, dtype in (("--flops", tf.float32), ("--half-flops", tf.bfloat16)):
        own = []
        for mesh in own_devices():
            with own_session() as session:
                product = functools.partial(_matmul, mesh, dtype)
                own.append(fastest_rate(job, session, product, _SIDES))
        flags[flag] = min(job.gather("the speeds", min(own)))
        speeds.append(f"{units.decimal(flags[flag], 'FLOP/s')} in {dtype.name}")
    return Finding(f"a device sustains {' and '.join(speeds)}", plan_flags=flags)


def _matmul(mesh: PlacementMesh, dtype: tf.DType, side: int) -> tuple[tf.Tensor, float]:
    program = Program(mesh)

    def matrix(dtype: tf.DType, *names: str) -> tf.Tensor:
        # Random values, since a GPU multiplies constant ones with less power, and so faster.
        with tf.device(mesh.devices[0]):
            values = tf.Variable(tf.cast(tf.random.stateless_normal([side, side], [0, 0]), dtype))
            return program.take(values.value(), [(name, side) for name in names])

    product = ops.dense(matrix(dtype, "batch", "embd"), matrix(tf.float32, "embd", "hidden"))
    return slices_of(program.lower(), product)[0], 2.0 * side**3
