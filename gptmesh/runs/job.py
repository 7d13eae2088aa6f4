"""Joining the job's other processes, on a mesh that suits their number."""

import dataclasses
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from gptmesh.cluster.job import ONE_PROCESS, Job, can_share, join
from gptmesh.cluster.members import find_cluster
from gptmesh.config import (
    Config,
    ConfigValues,
    is_run_folder,
    load_config,
    parse_overrides,
    read_config_values,
)
from gptmesh.config.layout import parse_mesh_shape
from gptmesh.errors import InputError
from gptmesh.mesh.native import kernels_name
from gptmesh.plan.mesh_choice import Auto, can_drive
from gptmesh.runs.checkpoint import Checkpoint
from gptmesh.runs.sources import Step, StoredModel, is_ours, open_model
from gptmesh.waiting import waiting


def join_to_train(given: ConfigValues, auto: Auto | None) -> tuple[Job, ConfigValues]:
    """Joins the job. The mesh stored in a run folder is dropped if it does not suit the job."""
    if find_cluster().is_evaluator:
        raise InputError(
            'TF_CONFIG: this task is an "evaluator", which does not train. '
            "Run `gptmesh eval MODEL --watch` in it."
        )
    if given.checkpoint:
        raise InputError(
            f"{given.model_path}: a run goes on from its newest checkpoint, so give its folder. "
            'To train from another one, start a new run with that as "init_from".'
        )
    if auto:
        given = given.for_planning(keep_mesh=auto == "layout")
    axes = parse_mesh_shape(given.values.get("mesh_shape"), given.source)
    is_stored = given.is_run_folder and "mesh_shape" not in given.overridden
    if is_stored and not _suits(axes, find_cluster().size):
        dropped = dict.fromkeys(
            {"mesh_shape", "layout", "tokens_per_mb_per_replica"} - given.overridden
        )
        given, axes = dataclasses.replace(given, values=given.values | dropped), {}
    return join_on({} if auto == "mesh" else axes), given


def join_on(axes: Mapping[str, int]) -> Job:
    if find_cluster().size == 1:
        return ONE_PROCESS
    with waiting("Waiting for the job's other processes"):
        return join(axes)


def has_devices_for(config: Config, job: Job) -> bool:
    """Whether the job can run that mesh. Its number of devices was fixed when it joined."""
    same_size = not job.server or job.server.mesh_size == config.n_devices
    return same_size and _suits(config.mesh_axes, job.size)


def _suits(axes: Mapping[str, int], processes: int) -> bool:
    return can_share(axes, processes) and can_drive(math.prod(axes.values()) // processes)


def join_and_open(model: str, overrides: Sequence[str], step: Step) -> tuple[Job, StoredModel]:
    """`open_model` in every process. With no mesh given, a run's own is used if it suits them."""
    processes = find_cluster().size
    if processes == 1:
        return ONE_PROCESS, open_model(model, overrides, step, job=ONE_PROCESS)
    chosen, own = parse_overrides(overrides), {}
    if is_ours(model):
        given = read_config_values(model, overrides)
        chosen = given.chosen
        if "mesh_shape" not in chosen and is_run_folder(given.model_path):
            trained = load_config(given.model_path)
            if can_share(trained.mesh_axes, processes):
                own = {"mesh_shape": trained.mesh_shape, "layout": trained.layout}
    job = join_on(parse_mesh_shape((chosen | own).get("mesh_shape"), model))
    stored = open_model(model, overrides, step, job=job)
    config = stored.config.replace(**own)
    if config.mesh_shape is None:
        assert job.server is not None
        size = job.server.mesh_size  # The training batch plays no part here, but must divide.
        config = config.replace(mesh_shape=f"all:{size}", layout="batch:all", train_batch_size=size)
    job.require_same("the model", described(config) | {"the step": stored.snapshot.step})
    require_same_weights(stored, job)
    return job, dataclasses.replace(stored, config=config)


def require_same_weights(stored: StoredModel | None, job: Job) -> None:
    """One path may lead to different copies of a model on different machines."""
    if job.size == 1:
        return
    weights, tokenizer = (stored.snapshot.weights, stored.tokenizer) if stored else (None, None)
    identity: float | None = None
    if isinstance(weights, Checkpoint):
        identity = weights.saved_at
    elif weights is not None:
        with waiting("Comparing the processes' weights"):
            checksums = [zlib.crc32(weights.read(name).tobytes()) for name in weights.shapes]
        identity = zlib.crc32(repr(checksums).encode())
    fingerprint = tokenizer.fingerprint if tokenizer else None
    job.require_same(
        "the weights", {"the weights that they read": identity, "their tokenizer": fingerprint}
    )


def described(config: Config) -> dict[str, Any]:
    """What all of a job's processes must agree on."""
    # Different kernels round differently, so replicas would diverge.
    kernels = kernels_name(config.precision)
    keys = {f'"{key}"': value for key, value in config.to_dict().items()}
    return keys | {"their kernels, which GPTMESH_KERNELS chooses": kernels}
