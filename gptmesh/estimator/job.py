"""Joining the job's other processes, on a mesh that suits their number."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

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
from gptmesh.estimator.mesh_choice import Auto, can_drive
from gptmesh.estimator.sources import Step, StoredModel, is_ours, open_model
from gptmesh.mesh.native import kernels_name
from gptmesh.mesh.processes import peers
from gptmesh.mesh.processes.cluster import find_cluster
from gptmesh.waiting import waiting


def join_to_train(given: ConfigValues, auto: Auto | None) -> ConfigValues:
    """A run folder's own mesh gives way if the processes cannot share it."""
    if find_cluster().is_evaluator:
        raise InputError(
            'TF_CONFIG: this task is an "evaluator", which does not train. '
            "Run `gptmesh eval MODEL --watch` in it."
        )
    if auto:
        given = given.for_planning(keep_mesh=auto == "layout")
    axes = parse_mesh_shape(given.values.get("mesh_shape"), given.source)
    is_stored = given.is_run_folder and "mesh_shape" not in given.overridden
    if is_stored and not _suits_the_job(axes):
        dropped = dict.fromkeys(
            {"mesh_shape", "layout", "tokens_per_mb_per_replica"} - given.overridden
        )
        given, axes = dataclasses.replace(given, values=given.values | dropped), {}
    _join({} if auto == "mesh" else axes)
    return given


def _join(axes: Mapping[str, int]) -> None:
    if find_cluster().size > 1:
        with waiting("Waiting for the job's other processes"):
            peers.join(axes)


def has_devices_for(config: Config) -> bool:
    """A job's processes fix the number of their devices when they join."""
    server = peers.server()
    return _suits_the_job(config.mesh_axes) and (not server or server.mesh_size == config.n_devices)


def _suits_the_job(axes: Mapping[str, int]) -> bool:
    processes = find_cluster().size
    return peers.can_share(axes, processes) and can_drive(math.prod(axes.values()) // processes)


def open_together(model: str, overrides: Sequence[str], step: Step) -> StoredModel:
    """`open_model` in every process. With no mesh given, a run's own is used if it suits them."""
    processes = find_cluster().size
    if processes == 1:
        return open_model(model, overrides, step)
    chosen, own = parse_overrides(overrides), {}
    if is_ours(model):
        given = read_config_values(model, overrides)
        chosen = chosen if given.is_run_folder else given.values
        if "mesh_shape" not in chosen and is_run_folder(given.model_path):
            trained = load_config(given.model_path)
            if peers.can_share(trained.mesh_axes, processes):
                own = {"mesh_shape": trained.mesh_shape, "layout": trained.layout}
    _join(parse_mesh_shape((chosen | own).get("mesh_shape"), model))
    stored = open_model(model, overrides, step)
    config = stored.config.replace(**own)
    if config.mesh_shape is None:
        server = peers.server()
        assert server is not None
        size = server.mesh_size  # The training batch plays no part here, but must divide.
        config = config.replace(mesh_shape=f"all:{size}", layout="batch:all", train_batch_size=size)
    peers.require_same("the model", described(config) | {"the step": stored.snapshot.step})
    return dataclasses.replace(stored, config=config)


def described(config: Config) -> dict[str, Any]:
    """What all of a job's processes must agree on."""
    kernels = kernels_name(config.precision)  # Each rounds in its own way, so replicas would part.
    keys = {f'"{key}"': value for key, value in config.to_dict().items()}
    return keys | {"their kernels, which GPTMESH_KERNELS chooses": kernels}
