"""Fitting a run to its devices: joining the job on a mesh, and the config that a plan is for."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gptmesh.cluster.job import ONE_PROCESS, Job, can_share, join
from gptmesh.cluster.members import find_cluster
from gptmesh.config import (
    Config,
    ConfigValues,
    is_run_folder,
    load_config,
    parse_overrides,
    read_config_values,
    read_json_object,
    resolve,
)
from gptmesh.config.layout import parse_mesh_shape
from gptmesh.config.schema import KEYS, Sources
from gptmesh.errors import InputError, option
from gptmesh.kernels.packing import fits_bfloat16
from gptmesh.mesh.native import kernels_name
from gptmesh.model.weights import Weights, checksum, weight_specs, whole, without_adapters
from gptmesh.objectives import needs_second_model
from gptmesh.plan.mesh_choice import Auto, can_drive
from gptmesh.plan.search import PLANNED_KEYS
from gptmesh.runs.checkpoint import Checkpoint, DamagedCheckpoint
from gptmesh.runs.checkpoints import Checkpoints
from gptmesh.runs.reference import kept_reference
from gptmesh.runs.sources import Step, StoredModel, is_ours, open_model
from gptmesh.waiting import waiting

logger = logging.getLogger(__name__)

_BYTE_VOCABULARY, _GPT2_VOCABULARY = 257, 50257


def join_to_train(
    given: ConfigValues, auto: Auto | None, new: bool = False
) -> tuple[Job, ConfigValues]:
    """Joins the job, and gives the keys with any mesh that the run keeps."""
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
    size = find_cluster().size

    def suits(axes: Mapping[str, int]) -> bool:
        return can_share(axes, size) and can_drive(math.prod(axes.values()) // size)

    given = _with_mesh(given, auto, new, suits)
    return join_on({} if auto == "mesh" else given.mesh_axes), given


def _with_mesh(
    given: ConfigValues, auto: Auto | None, new: bool, suits: Callable[[Mapping[str, int]], bool]
) -> ConfigValues:
    """A run keeps its mesh, and so its bits, if no other is given and it suits the devices."""
    if auto:
        given = _without(given.for_planning(keep_mesh=auto == "layout"), "pipeline_interleave")
    if "mesh_shape" in given.chosen:
        return given
    if given.is_run_folder:
        dropped = "mesh_shape", "layout", "pipeline_interleave", "tokens_per_mb_per_replica"
        return given if suits(given.mesh_axes) else _without(given, *dropped)
    last = None if new or auto == "mesh" else Checkpoints(given.model_path).newest()
    if last and last.step and suits((stored := last.config).mesh_axes):
        return given.with_values({key: getattr(stored, key) for key in PLANNED_KEYS} | given.values)
    return given


def _without(given: ConfigValues, *keys: str) -> ConfigValues:
    """With those keys at their defaults, unless an override set them."""
    return given.with_values({x: KEYS[x].default for x in keys if x not in given.overridden})


def prepare_in_job(job: Job, prepare: Callable[[bool], None], resumes: bool) -> None:
    """The chief prepares the files, and the other ranks check theirs against the result.

    `prepare` is told whether it may replace what was prepared from other files.
    """
    differs = False
    with waiting("Checking the text" if resumes else "Preparing the text"):
        job.from_chief("the text", lambda: prepare(not resumes))
        if not job.is_chief:
            try:
                prepare(False)
            except InputError:
                differs = True
    if job.anyone(differs):
        raise InputError(f"the processes differ in their data. Give all the same {option('data')}.")


def join_on(axes: Mapping[str, int]) -> Job:
    if find_cluster().size == 1:
        return ONE_PROCESS
    with waiting("Waiting for the job's other processes"):
        return join(axes)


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
            identity = checksum(weights, weights.shapes)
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


def config_to_plan(given: ConfigValues) -> Config:
    init_from = None if given.is_run_folder else given.values.get("init_from")
    source, narrow = _described(init_from) if init_from else (None, False)
    config = resolve(given, vars(source) if source else {}, "fine-tune")
    if given.is_run_folder:
        config = config.replace(sources=sources_of_run(config))
    else:
        teacher = _described(config.teacher) if config.teacher else ()
        config = config.replace(sources=Sources(narrow, *teacher))
    if "train_epochs" not in given.chosen:  # A run has stored the steps that its epochs come to.
        config = config.replace(train_epochs=None)
    if config.n_vocab is not None:
        return config
    by_character = not config.datasets and config.tokenizer in ("bytes", "chars")
    n_vocab, whose = (_BYTE_VOCABULARY, "bytes") if by_character else (_GPT2_VOCABULARY, "GPT-2")
    logger.warning(
        '"n_vocab" is left to the data, so this plan assumes %d, as for %s. '
        "Add --set n_vocab=N for another size.",
        *(n_vocab, whose),
    )
    return config.replace(n_vocab=n_vocab, eos_id=None)


def sources_of_run(config: Config) -> Sources:
    """From the run's own copies, since the models that it started from may be gone."""
    kept = kept_reference(config.model_path).newest() if needs_second_model(config) else None
    # Without a teacher, the second model is a copy of the weights that the run started from.
    start = kept if kept and not config.teacher else Checkpoints(config.model_path).newest()
    narrow = bool(start and matrices_fit_bfloat16(start.config, start))
    if kept and config.teacher:
        return Sources(narrow, kept.config, matrices_fit_bfloat16(kept.config, kept))
    return Sources(narrow)


def matrices_fit_bfloat16(config: Config, weights: Weights) -> bool:
    """Reads only the smallest matrix, since a model is stored in one type."""
    specs = weight_specs(without_adapters(config))
    name = min((x for x in specs if specs[x].packable), key=lambda x: specs[x].size)
    with contextlib.suppress(DamagedCheckpoint):
        values = weights.read(name, whole(specs[name].shape))
        return fits_bfloat16(np.ascontiguousarray(values, np.float32))
    return False


def _described(model: str) -> tuple[Config, bool]:
    """A model's config, and whether its matrices fit bfloat16, which merged adapters do not."""
    if is_ours(model):
        folder = read_config_values(model).model_path
        config, stored = load_config(folder), Checkpoints(folder).newest()
        narrow = stored and not config.lora_rank and matrices_fit_bfloat16(config, stored)
        return config, bool(narrow)
    from gptmesh.families.multimodal import text_settings
    from gptmesh.interop.hf_config import from_hf_config
    from gptmesh.interop.hf_source import ModelSource

    base = (source := ModelSource(model)).base()
    settings = read_json_object(base.config_path)
    both = text_settings(settings, base.config_path) | settings
    narrow = base is source and both.get("dtype", both.get("torch_dtype")) == "bfloat16"
    return from_hf_config(settings, base.config_path)[1], narrow
