"""Each fused operation on the device, against plain TensorFlow on the processor."""

import functools
from collections.abc import Callable

from gptmesh.cluster.job import Job
from gptmesh.doctor.cases import CASES, Case, Inputs
from gptmesh.doctor.devices import mesh_of_one, own_devices, own_session
from gptmesh.doctor.findings import (
    Finding,
    cause_of,
    first_difference,
    name_processes,
    of_all_processes,
)
from gptmesh.doctor.steps import STEP_TOLERANCE, small_model, take_steps
from gptmesh.mesh.native import kernels_name
from gptmesh.mesh.placement import PlacementMesh
from gptmesh.mesh.program import Program, slices_of
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.xla import without_xla

# As shares of a result's largest element. TF32, which keeps 10 bits, fails the first.
TOLERANCES = {"float32": 5e-5, "bfloat16": 4e-2}
_PROCESSOR = "/device:CPU:0"


def check_operations(job: Job) -> Finding:
    comparisons: dict[str, Callable[[PlacementMesh], str | None]] = {
        f"{name} in {precision}": functools.partial(_compare, case, precision)
        for name, case in CASES.items()
        for precision in TOLERANCES
    }
    comparisons["training with clipping and AdamW"] = _compare_steps
    problems = []
    for mesh in own_devices():
        for name, compare in comparisons.items():
            try:
                problem = compare(mesh)
            except tf.errors.OpError as error:
                problem = f"does not run ({cause_of(error)})"
            if problem:
                problems.append(f"{name} on {mesh.devices[0].removeprefix('/device:')}: {problem}")
    problems = of_all_processes(job, problems)
    names = job.gather("the kernels", kernels_name())
    if others := [rank for rank, name in enumerate(names) if name != names[0]]:
        problems.append(
            f"the kernels are {names[0]} in process 0 but {names[others[0]]} in "
            f"{name_processes(job, others)}, so replicas would drift apart"
        )
    return Finding(
        f"{len(CASES)} with their gradients, and AdamW, agree with TensorFlow on the processor",
        problems,
        "On a processor, set GPTMESH_KERNELS in every process to one that `gptmesh info` lists. "
        "On a GPU, check the driver and CUDA libraries, and try another GPU.",
    )


def _compare(case: Case, precision: str, mesh: PlacementMesh) -> str | None:
    """The reference is in float32, from the same rounded inputs."""
    with own_session() as session:
        with tf.device(mesh.devices[0]):
            tensors = _results(case, mesh, precision, tf.as_dtype(precision))
        with tf.device(_PROCESSOR), without_xla():
            reference = _results(case, mesh_of_one(_PROCESSOR), precision, tf.float32)
        found, expected = session.run([tensors, reference])
    return first_difference(
        found, {name: expected[name] for name in tensors}, TOLERANCES[precision]
    )


def _compare_steps(mesh: PlacementMesh) -> str | None:
    with own_session() as session:
        found = take_steps(small_model(), mesh, session)
    with own_session() as session, without_xla():
        expected = take_steps(small_model(), mesh_of_one(_PROCESSOR), session)
    return first_difference(found, expected, STEP_TOLERANCE)


def _results(
    case: Case, mesh: PlacementMesh, precision: str, dtype: tf.DType
) -> dict[str, tf.Tensor]:
    program = Program(mesh)
    make = Inputs(program, precision, dtype)
    first, *others = case(make)
    results = {"the result": first} | {f"result {n}": x for n, x in enumerate(others, 2)}
    if make.trained:
        upstream = make.normal(first.shape.dims, first.dtype)
        gradients = mtf.gradients([first], list(make.trained.values()), [upstream])
        results |= zip((f"the gradient of {name}" for name in make.trained), gradients, strict=True)
    lowering = program.lower(kept=list(results.values()))
    return {name: slices_of(lowering, x)[0] for name, x in results.items()}
