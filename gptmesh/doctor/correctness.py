"""Whether collectives, fused operations and split layouts give the right numbers."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gptmesh.cluster.engine import on_xla
from gptmesh.cluster.job import Job
from gptmesh.config import Config
from gptmesh.doctor import base
from gptmesh.doctor.base import DRIVER_ADVICE, FAILURES, Finding, cause_of, of_all_processes
from gptmesh.doctor.cases import CASES, build_case
from gptmesh.doctor.rigs import (
    AxisGroup,
    Rig,
    count_devices,
    open_group,
    open_rig,
    own_devices,
    own_rig,
    plain_rig,
)
from gptmesh.kernels.library import TENSORFLOW
from gptmesh.mesh.native import kernels_name, register_kernels
from gptmesh.mesh.simd import SimdMesh
from gptmesh.mesh.tiling import divisors
from gptmesh.model.initial import InitialWeights
from gptmesh.optim.optimizer import starting_values
from gptmesh.runtime import tf
from gptmesh.steps import attention_check
from gptmesh.steps.binding import bind_weights
from gptmesh.steps.rows import Rows
from gptmesh.steps.train import train_step

Results = dict[str, np.ndarray]

# As shares of a result's largest element. TF32, which keeps 10 bits, fails the first.
TOLERANCES = {"float32": 5e-5, "bfloat16": 4e-2}
_INT16_TOLERANCE, _STEP_TOLERANCE = 1e-3, 1e-4
# Between them, these have every order of a matmul's operands.
_INT16_CASES = ("matmul", "attention", "cross-entropy")
_STEPS, _N_VOCAB = 3, 101
_MODEL = {
    **{"n_head": 2, "head_dim": 8, "n_embd": 32, "n_ctx": 16, "n_vocab": _N_VOCAB},
    **{"train_batch_size": 2, "init_std": 0.2, "res_dropout": 0.1, "no_bias": True},
    # A large epsilon keeps Adam from magnifying the rounding of a gradient near zero.
    **{"lr": 0.01, "warmup_steps": 0, "epsilon": 1e-3, "weight_decay": 0.1, "log_grads": True},
}
_ATTENTION_SHAPES = [
    attention_check.Shape(1024, 8, 2, 64, causal=True, window=None, precision="bfloat16"),
    attention_check.Shape(1024, 4, 4, 128, causal=True, window=256, precision="bfloat16"),
]


def check_collectives(job: Job) -> Finding:
    if job.size == 1 and not on_xla():
        return base.ALONE
    if (count := count_devices(job)) == 1:
        return base.ONE_DEVICE

    def sent_by(member: int) -> np.ndarray:
        """Small whole numbers, so that bfloat16 holds them and every sum in float32 is exact."""
        return np.random.default_rng(member).integers(-99, 99, (count, 257)).astype(np.float32)

    def build() -> dict[str, tf.Tensor]:
        tensors = {}
        for dtype in TOLERANCES:
            x = tf.cast(rig.hold(sent_by), dtype)
            tensors[f"all-reduce in {dtype}"] = group.reduce(x)
            tensors[f"all-reduce to the maximum in {dtype}"] = group.reduce(x, "MAX")
            tensors[f"all-gather in {dtype}"] = group.concat(x[:1], 0)
            tensors[f"reduce-scatter in {dtype}"] = group.reduce_scatter(x)
            if isinstance(group, AxisGroup):
                ring = [(n, (n + 1) % count) for n in range(count)]
                chain = [(n, n - 1) for n in range(1, count)]  # The last device must get zeros.
                tensors[f"permute in {dtype}"] = group.permute(x[0], ring)
                tensors[f"partial permute in {dtype}"] = group.permute(x[0], chain)
        return tensors

    with open_group(job) as (rig, group):
        by_member = zip(rig.members, rig.evaluate(build), strict=True)
    sent = np.stack([sent_by(member) for member in range(count)])
    total, largest, first_rows, problems = sent.sum(0), sent.max(0), sent[:, 0], []
    from_next = [*first_rows[1:], np.zeros_like(first_rows[0])]
    for member, results in by_member:
        for label, found in results.items():
            name, _, dtype = label.rpartition(" in ")
            right, parts = {
                "all-reduce": (total.astype(tf.as_dtype(dtype).as_numpy_dtype), ()),
                "all-reduce to the maximum": (largest, ()),
                "all-gather": (first_rows, first_rows),
                "reduce-scatter": (total[member], total),
                "permute": (first_rows[member - 1], first_rows),
                "partial permute": (from_next[member], first_rows),
            }[name]
            if not np.array_equal(found, right):
                rows = np.atleast_2d(found)
                shuffled = all(any(np.array_equal(x, y) for y in parts) for x in rows)
                fault = "its parts in the wrong order" if shuffled else "wrong numbers"
                problems.append(f"{label} gives {fault}")
    members, runtime = ("devices", "JAX") if on_xla() else ("processes", "TensorFlow")
    names = ["all-reduce", "all-gather", "reduce-scatter", *["permute"] * on_xla()]
    return Finding(
        f"{_listed(names)} are exact and in order on {count} {members}",
        of_all_processes(job, problems),
        f"Give all processes the same list of addresses, and the same {runtime} and gptmesh."
        if job.size > 1
        else DRIVER_ADVICE,
    )


def check_operations(job: Job) -> Finding:
    problems = [x for precision in TOLERANCES for x in _compare_cases(list(CASES), precision)]
    if register_kernels() != TENSORFLOW:
        problems += _compare_cases([name for name in CASES if name in _INT16_CASES], "int16")
    training, config = "training with clipping and AdamW", _small_model({})
    try:
        problems += _compare(
            lambda rig, _: [{training: x} for x in _take_steps(rig, config)], _STEP_TOLERANCE
        )
    except FAILURES as error:
        problems.append(f"{training} does not run ({cause_of(error)})")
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
        DRIVER_ADVICE
        if on_xla()
        else "Set GPTMESH_KERNELS in every process to one that `gptmesh info` lists.",
    )


def _compare_cases(names: list[str], precision: str) -> list[str]:
    """They are one program, which compiles sooner. If it fails, its halves are tried."""

    def compute(rig: Rig, is_reference: bool) -> list[dict[str, Results]]:
        dtype = tf.float32 if is_reference or precision == "int16" else tf.as_dtype(precision)

        def build() -> dict[str, dict[str, tf.Tensor]]:
            return {
                f"{x} in {precision}": build_case(CASES[x], rig, precision, dtype) for x in names
            }

        return rig.evaluate(build)

    try:
        return _compare(compute, TOLERANCES.get(precision, _INT16_TOLERANCE), precision)
    except FAILURES as error:
        if not (half := len(names) // 2):
            return [f"{names[0]} in {precision} does not run ({cause_of(error)})"]
    return _compare_cases(names[:half], precision) + _compare_cases(names[half:], precision)


def _compare(
    compute: Callable[[Rig, bool], list[dict[str, Results]]],
    tolerance: float,
    precision: str = "float32",
) -> list[str]:
    """`compute(rig, is_reference)` gives each device's results, by what they are results of."""
    with own_rig(precision) as rig:
        by_device = compute(rig, False)
    with plain_rig() as rig:
        [expected] = compute(rig, True)
    return [
        f"{name} on {device}: {problem}"
        for device, found in zip(own_devices(), by_device, strict=True)
        for name in found
        if (problem := _first_difference(found[name], expected[name], tolerance))
    ]


def check_attention(job: Job) -> Finding:
    """Training makes the same comparison on its own shapes, and avoids cuDNN if it fails."""
    problems, refusals = [], []
    with own_rig() as rig:
        assert isinstance(rig.mesh, SimdMesh)
        for shape in _ATTENTION_SHAPES:
            try:
                error = float(attention_check.comparison(rig.mesh, shape)())
            except FAILURES as refusal:
                refusals.append(f"cuDNN's does not run ({cause_of(refusal)})")
                continue
            if error > attention_check.TOLERANCE:
                problems.append(
                    f"with heads of {shape.width}, cuDNN's is off by {error:.1e} "
                    f"(allowed: {attention_check.TOLERANCE:.0e})"
                )
    problems = of_all_processes(job, problems)
    if refusals := of_all_processes(job, refusals):  # GPUs before Ampere have none.
        return Finding(
            f"{refusals[0]}, so training uses a slower one", problems, DRIVER_ADVICE, True
        )
    return Finding("cuDNN's agrees with ours, with its gradients", problems, DRIVER_ADVICE)


def check_layouts(job: Job) -> Finding:
    """Training that is split over all the job's devices, against the same on one."""
    if (count := count_devices(job)) == 1:
        return base.ONE_DEVICE
    # Only what is split grows with the devices, so one device holds the model on any cluster.
    by_rows, by_heads = {"train_batch_size": count}, {"n_head": count, "n_inner": 64 * count}
    mesh: dict[str, object] = {"mesh_shape": f"all:{count}"}
    data = mesh | {"layout": "batch:all"}
    tensor = mesh | {"layout": "heads:all,intermediate_expanded:all,vocab:all"}
    of_rows = {"data parallelism": data, "FSDP": data | {"split_weights": True}}
    of_heads = {"tensor parallelism": tensor}
    if on_xla():
        # Three stages tell forward from backward, and each one more lengthens the compilation.
        stages = next(n for n in divisors(count) if n >= min(3, count))
        by_rows = {"n_layer": stages, "train_batch_size": 2 * count}  # Two rounds of microbatches.
        # The stages' axis is the first, so the streams cross between nodes.
        of_rows["a pipeline"] = {
            "mesh_shape": f"stages:{stages},replicas:{count // stages}",
            "layout": "layers:stages,batch:replicas",
        }
    problems = []
    for model, layouts in ((by_rows, of_rows), (by_heads, of_heads)):
        with open_rig(config := _small_model(model)) as rig:
            [expected] = _take_steps(rig, config)
        for name, layout in layouts.items():
            with open_rig(config := _small_model(model | layout), job) as rig:
                found = [
                    _first_difference(x, expected, _STEP_TOLERANCE)
                    for x in _take_steps(rig, config)
                ]
            problems += [f"{name}: {problem}" for problem in found if problem][:1]
    return Finding(
        f"{_listed([*of_rows, *of_heads])} on {count} devices train as one does",
        of_all_processes(job, problems),
        "Fix any other failed check first. If there is none, do not train with this layout here.",
    )


def _listed(names: list[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}"


def _small_model(keys: Mapping[str, object]) -> Config:
    n_layer = 2 if on_xla() else 1  # That engine loops over equal layers.
    return Config.from_dict({**_MODEL, "n_layer": n_layer, "mesh_shape": "all:1", **keys})


def _take_steps(rig: Rig, config: Config) -> list[Results]:
    """For each member: each step's loss, and the norm of each weight's gradient."""
    batch = config.train_batch_size
    ids = np.random.default_rng(0).integers(0, _N_VOCAB, (batch, config.n_ctx + 1), np.int32)
    own = ids[rig.mesh.own_rows(batch)]

    def build(ids: tf.Tensor, step: tf.Tensor) -> dict[str, tf.Tensor]:
        model = bind_weights(config, rig.store, rig.mesh)
        return train_step(model, rig.store, Rows(ids[:, :-1], ids[:, 1:]), step)

    rig.prepare(build, own, np.int64(0), by_rows=batch)
    start = starting_values(config, InitialWeights(config), 0, training=True)
    rig.store.load(rig.session, rig.store.variables, start)
    found: list[Results] = [{} for _ in rig.members]
    for step in range(_STEPS):
        rig.run(own, np.int64(step))
        for kept, metrics in zip(found, rig.results(), strict=True):
            names = ["loss", *(name for name in metrics if name.startswith("grad_norm/"))]
            kept |= {f"{name} at step {step + 1}": metrics[name] for name in names}
    return found


def _first_difference(
    found: Mapping[str, Any], expected: Mapping[str, Any], tolerance: float
) -> str | None:
    """The first array that is off by over `tolerance` times its largest expected element."""
    for name in expected:
        ours, right = (np.asarray(x[name], np.float64) for x in (found, expected))
        if ours.shape != right.shape:
            return f"{name} has the shape {ours.shape}, not {right.shape}"
        if not (np.isfinite(ours).all() and np.isfinite(right).all()):
            return f"{name} is not finite"
        if (error := np.abs(ours - right).max() / (np.abs(right).max() or 1)) > tolerance:
            return f"{name} is off by {error:.1e} (allowed: {tolerance:.0e})"
    return None
