"""The speed of the links between processes, and of matmuls."""

import functools
import time
from collections.abc import Callable, Sequence

from gptmesh import ops
from gptmesh.cluster.job import Job
from gptmesh.doctor.base import ALONE, Finding, name_processes, new_group, new_session, own_devices
from gptmesh.mesh.placement import PlacementMesh
from gptmesh.mesh.program import Program, slices_of
from gptmesh.plan import units
from gptmesh.runtime import tf

_LONG_ENOUGH_SECONDS = 0.05  # For the cost of starting an operation not to count.
_REPEATS = 5
_SIDES = [2**power for power in range(9, 15)]
_ELEMENTS = [2**power for power in range(16, 27, 2)]  # Of float32: from 256 KiB to 256 MiB.


def _fastest_rate(
    job: Job,
    session: tf.compat.v1.Session,
    build: Callable[[int], tuple[tf.Tensor, float]],
    sizes: Sequence[int],
) -> float:
    """Work a second. `build(size)` gives a result and its work, and grows until it takes long.

    All processes run at the same moments, since in training too they share memory and links.
    """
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
        if job.anyone(min(seconds) > _LONG_ENOUGH_SECONDS):
            break
    return work / min(seconds)


def measure_matmuls(job: Job) -> Finding:
    """The slowest device's rate counts, since the others wait for it at every step."""
    flags, speeds = {}, []
    for flag, dtype in (("--flops", tf.float32), ("--half-flops", tf.bfloat16)):
        own = []
        for mesh in own_devices():
            with new_session() as session:
                matmul = functools.partial(_matmul, mesh, dtype)
                own.append(_fastest_rate(job, session, matmul, _SIDES))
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

    result = ops.dense(matrix(dtype, "batch", "embd"), matrix(tf.float32, "embd", "hidden"))
    return slices_of(program.lower(), result)[0], 2.0 * side**3


def check_links(job: Job, least: float) -> Finding:
    """`least` is the lowest bandwidth that passes, in bytes a second."""
    if job.size == 1:
        return ALONE
    hosts = job.cluster.hosts
    links = {}
    if len(set(hosts)) < job.size:
        neighbours = [rank for rank, host in enumerate(hosts) if host == hosts[job.rank]]
        links["--bandwidth"] = "inside a node", neighbours
    if len(set(hosts)) > 1:
        links["--network-bandwidth"] = "between nodes", list(range(job.size))
    flags, speeds, problems = {}, [], []
    for flag, (where, ranks) in links.items():
        rates = job.gather("the bandwidths", _bus_bandwidth(job, ranks))
        flags[flag] = min(filter(None, rates))  # A process alone on its node sends nothing.
        speeds.append(f"{units.decimal(flags[flag], 'B/s')} {where}")
        if slow := [rank for rank, rate in enumerate(rates) if 0 < rate < least]:
            problems.append(
                f"the bandwidth is {speeds[-1]}, below {units.decimal(least, 'B/s')}, "
                f"in {name_processes(job, slow)}"
            )
    return Finding(
        f"an all-reduce sends {' and '.join(speeds)}",
        problems,
        "Check that the hosts' names lead to the fast network, or lower --min-bandwidth.",
        plan_flags=flags,
    )


def _bus_bandwidth(job: Job, ranks: Sequence[int]) -> float:
    """The bytes that each member sends a second in a ring all-reduce."""
    with new_group(job, ranks) as (group, session):

        def all_reduce(elements: int) -> tuple[tf.Tensor, float]:
            sent = 2 * (len(ranks) - 1) / len(ranks) * 4 * elements
            return group.reduce(tf.Variable(tf.fill([elements], 1.0)).value()), sent

        return _fastest_rate(job, session, all_reduce, _ELEMENTS)
