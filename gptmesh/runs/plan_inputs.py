"""The config that a plan is for, completed without reading the data or loading a model."""

import contextlib
import logging
import math
from typing import Literal

import numpy as np

from gptmesh.config import (
    Config,
    ConfigValues,
    is_run_folder,
    load_config,
    read_config_values,
    read_json_object,
    resolve,
)
from gptmesh.config.layout import parse_mesh_shape
from gptmesh.config.schema import Sources
from gptmesh.kernels.packing import fits_bfloat16
from gptmesh.model.weights import Weights, weight_specs, whole, without_adapters
from gptmesh.objectives import needs_second_model
from gptmesh.plan.mesh_choice import gpus_worth_using
from gptmesh.runs.checkpoint import Checkpoint, DamagedCheckpoint
from gptmesh.runs.checkpoints import Checkpoints
from gptmesh.runs.reference import kept_reference
from gptmesh.runs.sources import is_ours

logger = logging.getLogger(__name__)

_BYTE_VOCABULARY, _GPT2_VOCABULARY = 257, 50257


def config_to_plan(given: ConfigValues, warn: bool = True) -> Config:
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
    if warn:
        logger.warning(
            '"n_vocab" is left to the data, so this plan assumes %d, as for %s. '
            "Add --set n_vocab=N for another size.",
            *(n_vocab, whose),
        )
    return config.replace(n_vocab=n_vocab, eos_id=None)


def gpus_to_start_on(
    given: ConfigValues, visible: int, auto: Literal["layout", "mesh"] | None, new: bool
) -> int:
    """How many, from the config alone. It exceeds `visible` if a mesh that was asked for does."""
    if auto:
        given = given.for_planning(keep_mesh=auto == "layout")
    shape, folder = given.values.get("mesh_shape"), given.model_path
    is_stored = "mesh_shape" not in given.chosen
    if "mesh_shape" not in given.values and not new and is_run_folder(folder):
        shape, is_stored = load_config(folder).mesh_shape, True
    count = math.prod(parse_mesh_shape(shape, given.source).values())
    if shape is None or auto == "mesh" or (is_stored and count > visible):
        return gpus_worth_using(config_to_plan(given, warn=False), visible)
    if count < visible:
        logger.info('Using %d of %d GPUs, as the mesh is "%s".', count, visible, shape)
    return count


def sources_of_run(config: Config) -> Sources:
    """From the run's own copies, since the models that it started from may be gone."""
    kept = _newest(kept_reference(config.model_path)) if needs_second_model(config) else None
    # Without a teacher, the second model is a copy of the weights that the run started from.
    start = kept if kept and not config.teacher else _newest(Checkpoints(config.model_path))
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


def _newest(checkpoints: Checkpoints) -> Checkpoint | None:
    return next(checkpoints.readable(), None)


def _described(model: str) -> tuple[Config, bool]:
    """A model's config, and whether its matrices fit bfloat16, which merged adapters do not."""
    if is_ours(model):
        folder = read_config_values(model).model_path
        config, stored = load_config(folder), _newest(Checkpoints(folder))
        narrow = stored and not config.lora_rank and matrices_fit_bfloat16(config, stored)
        return config, bool(narrow)
    from gptmesh.interop.hf_config import from_hf_config
    from gptmesh.interop.hf_source import ModelSource

    base = (source := ModelSource(model)).base()
    settings = read_json_object(base.config_path)
    narrow = base is source and settings.get("dtype", settings.get("torch_dtype")) == "bfloat16"
    return from_hf_config(settings, base.config_path)[1], narrow
