"""Whether collectives, fused operations and split layouts give the right numbers."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gptmesh.cluster.gpus import count_gpus
from gptmesh.cluster.job import ONE_PROCESS, Job
from gptmesh.config import Config
from gptmesh.doctor import base
from gptmesh.doctor.base import Finding, new_session, of_all_processes
from gptmesh.doctor.cases import CASES, Case, run_case
from gptmesh.mesh.native import kernels_name
from gptmesh.mesh.placement import PlacementMesh
from gptmesh.mesh.session import make_mesh
from gptmesh.mesh.variables import VariableStore
from gptmesh.mesh.xla import without_xla
from gptmesh.model.initial import InitialWeights
from gptmesh.optim.optimizer import starting_values
from gptmesh.runtime import tf
from gptmesh.steps.binding import bind_weights
from gptmesh.steps.rows import Rows
from gptmesh.steps.train import train_step

# As shares of a result's largest element. TF32, which keeps 10 bits, fails the first.
TOLERANCES = {"float32": 5e-5, "bfloat16": 4e-2}
_PROCESSOR = "/device:CPU:0"
_STEP_TOLERANCE = 1e-4
_STEPS, _N_VOCAB = 3, 101
_MODEL = {
    **{"n_layer": 1, "n_head": 2, "head_dim": 8, "n_embd": 32, "n_ctx": 16, "n_vocab": _N_VOCAB},
    **{"train_batch_size": 2, "init_std": 0.2, "res_dropout": 0.1, "no_bias": True},
    # A large epsilon keeps Adam from magnifying the rounding of a gradient near zero.
    **{"lr": 0.01, "warmup_steps": 0, "epsilon": 1e-3, "weight_decay": 0.1, "log_grads": True},
}


def check_collectives(job: Job) -> Finding:
    if job.size == 1:
        return base.ALONE
    # Small whole numbers, so that bfloat16 holds them and every sum in float32 is exact.
    sent = np.random.default_rng(0).integers(-99, 99, (job.size, job.size, 257)).astype(np.float32)
    total, own_rows = sent.sum(0), sent[:, 0]
    tensors, expected = {}, {}
    with base.new_group(job, range(job.size)) as (group, session):
        for dtype in (tf.float32, tf.bfloat16):
            x = tf.cast(sent[job.rank], dtype)
            for name, tensor, right in (
                ("all-reduce", group.reduce(x), total.astype(dtype.as_numpy_dtype)),
                ("all-reduce to the maximum", group.reduce(x, "MAX"), sent.max(0)),
                ("all-gather", group.concat(x[:1], 0), own_rows),
                ("reduce-scatter", group.reduce_scatter(x), total[job.rank]),
            ):
                tensors[name, dtype], expected[name, dtype] = tf.cast(tensor, tf.float32), right
        results = session.run(list(tensors.values()))
    problems = []
    for ((name, dtype), right), found in zip(expected.items(), results, strict=True):
        if not np.array_equal(found, right.astype(np.float32)):
            parts = {"all-gather": list(own_rows), "reduce-scatter": list(total)}.get(name, [])
            shuffled = all(any(np.array_equal(x, y) for y in parts) for x in np.atleast_2d(found))
            fault = "its parts in the wrong order" if shuffled else "wrong numbers"
            problems.append(f"{name} in {dtype.name} gives {fault}")
    return Finding(
        f"all-reduce, all-gather and reduce-scatter are exact and in order on {job.size} processes",
        of_all_processes(job, problems),
        "Give all processes the same list of addresses, and the same TensorFlow and gptmesh.",
    )


def check_operations(job: Job) -> Finding:
    comparisons: dict[str, Callable[[PlacementMesh], str | None]] = {
        f"{name} in {precision}": functools.partial(_compare, case, precision)
        for name, case in CASES.items()
        for precision in TOLERANCES
    }
    comparisons["training with clipping and AdamW"] = _compare_steps
    problems = []
    for mesh in base.own_devices():
        for name, compare in comparisons.items():
            try:
                problem = compare(mesh)
            except tf.errors.OpError as error:
                problem = f"does not run ({base.cause_of(error)})"
            if problem:
                problems.append(f"{name} on {mesh.devices[0].removeprefix('/device:')}: {problem}")
    problems = of_all_processes(job, problems)
    names = job.gather("the kernels", kernels_name())
    if others := [rank for rank, name in enumerate(names) if name != names[0]]:
        problems.append(
            f"the kernels are {names[0]} in process 0 but {names[others[0]]} in "
            f"{base.name_processes(job, others)}, so replicas would drift apart"
        )
    return Finding(
        f"{len(CASES)} with their gradients, and AdamW, agree with TensorFlow on the processor",
        problems,
        "On a processor, set GPTMESH_KERNELS in every process to one that `gptmesh info` lists. "
        "On a GPU, check the driver and CUDA libraries, and try another GPU.",
    )


def _compare(case: Case, precision: str, mesh: PlacementMesh) -> str | None:
    """The reference is plain TensorFlow on the processor, in float32, from the same inputs."""
    plain = PlacementMesh({"all": 1}, {}, [_PROCESSOR])
    with new_session() as session:
        with tf.device(mesh.devices[0]):
            tensors = run_case(case, mesh, precision, tf.as_dtype(precision))
        with tf.device(_PROCESSOR), without_xla():
            reference = run_case(case, plain, precision, tf.float32)
        found, expected = session.run([tensors, reference])
    return _first_difference(found, expected, TOLERANCES[precision])


def _compare_steps(mesh: PlacementMesh) -> str | None:
    config, plain = _small_model(1), PlacementMesh({"all": 1}, {}, [_PROCESSOR])
    with new_session() as session:
        found = _take_steps(config, mesh, session)
    with new_session() as session, without_xla():
        expected = _take_steps(config, plain, session)
    return _first_difference(found, expected, _STEP_TOLERANCE)


def check_layouts(job: Job) -> Finding:
    """Training that is split over all the job's devices, against the same on one."""
    count = job.server.mesh_size if job.server else count_gpus() or 2
    if count == 1:
        return Finding("there is one GPU, and nothing to split over", skipped=True)
    # Only what is split grows with the devices, so one device holds the model on any cluster.
    by_rows, by_heads = {"train_batch_size": count}, {"n_head": count, "n_inner": 64 * count}
    data: dict[str, object] = {"layout": "batch:all"}
    tensor: dict[str, object] = {"layout": "heads:all,intermediate_expanded:all,vocab:all"}
    problems = []
    for model, layouts in (
        (by_rows, {"data parallelism": data, "FSDP": data | {"split_weights": True}}),
        (by_heads, {"tensor parallelism": tensor}),
    ):
        expected = _train(_small_model(1, **model), ONE_PROCESS)
        for name, layout in layouts.items():
            found = _train(_small_model(count, **model, **layout), job)
            if problem := _first_difference(found, expected, _STEP_TOLERANCE):
                problems.append(f"{name}: {problem}")
    return Finding(
        f"data parallelism, FSDP and tensor parallelism on {count} devices train as one does",
        of_all_processes(job, problems),
        "Fix any other failed check first. If there is none, do not train with this layout here.",
    )


def _train(config: Config, job: Job) -> dict[str, float]:
    with new_session(job, config.n_devices) as session:
        return _take_steps(config, make_mesh(config, config.layout_rules, job), session)


def _small_model(n_devices: int, **keys: object) -> Config:
    return Config.from_dict(_MODEL | keys | {"mesh_shape": f"all:{n_devices}"})


def _take_steps(
    config: Config, mesh: PlacementMesh, session: tf.compat.v1.Session
) -> dict[str, float]:
    """Each step's loss, and the norm of each weight's gradient."""
    shape = config.train_batch_size, config.n_ctx + 1
    ids = np.random.default_rng(0).integers(0, _N_VOCAB, shape, np.int32)
    own = ids[mesh.own_rows(config.train_batch_size)]
    with tf.device(mesh.devices[0] if mesh.size == 1 else None):
        store = VariableStore.of_default_graph()
        rows = Rows(tf.constant(own[:, :-1]), tf.constant(own[:, 1:]))
        step, metrics = train_step(bind_weights(config, store, mesh), store, rows)
        tf.compat.v1.train.get_global_step().load(0, session)
    start = starting_values(config, InitialWeights(config), 0, training=True)
    store.load(session, store.variables, start)
    names = ["loss", *(name for name in metrics if name.startswith("grad_norm/"))]
    steps = [session.run([step, metrics])[1] for _ in range(_STEPS)]
    return {f"{name} at step {n}": x[name] for n, x in enumerate(steps, 1) for name in names}


def _first_difference(
    found: Mapping[str, Any], expected: Mapping[str, Any], tolerance: float
) -> str | None:
    """The first array that is off by over `tolerance` times its largest expected element."""
    for name in found:
        ours, right = (np.asarray(x[name], np.float64) for x in (found, expected))
        if ours.shape != right.shape:
            return f"{name} has the shape {ours.shape}, not {right.shape}"
        if not (np.isfinite(ours).all() and np.isfinite(right).all()):
            return f"{name} is not finite"
        if (error := np.abs(ours - right).max() / (np.abs(right).max() or 1)) > tolerance:
            return f"{name} is off by {error:.1e} (allowed: {tolerance:.0e})"
    return None
