"""Reads a model in Hugging Face's format: safetensors only, and no code."""

import collections
import dataclasses
import logging
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from gptmesh.config import SHAPE_KEYS, read_json_object
from gptmesh.errors import InputError
from gptmesh.families.multimodal import MULTIMODAL
from gptmesh.interop.hf_config import as_it_was_exported, from_hf_config
from gptmesh.interop.hf_folder import open_folder
from gptmesh.interop.hf_source import ModelSource
from gptmesh.interop.hf_tensors import hf_tensors, value_change
from gptmesh.interop.safetensors_files import TensorFiles
from gptmesh.mesh.regions import Region
from gptmesh.model.new_rows import ALL_TABLES
from gptmesh.model.weights import LazyWeights, Weights, weight_shapes, whole
from gptmesh.tokenizer import Tokenizer
from gptmesh.tokenizer.hf_files import Locate, read_hf_tokenizer
from gptmesh.tokenizer.loading import naming

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """`values` has `SHAPE_KEYS`, `family` and `eos_id`, typed as `Config` holds them."""

    values: dict[str, Any]
    weights: Weights
    tokenizer: Tokenizer


class _WithTables:
    """Reads only the wanted rows of the token tables, which are by far the largest tensors."""

    def __init__(self, weights: Weights, files: TensorFiles, tables: Mapping[str, str]) -> None:
        self.shapes, self._weights, self._files = weights.shapes, weights, files
        self._tables = tables

    def read(self, name: str, region: Region | None = None) -> np.ndarray:
        if name not in self._tables:
            return self._weights.read(name, region)
        rows, columns = region or whole(self.shapes[name])
        return np.array(self._files.read(self._tables[name], rows)[:, columns], np.float32)


def open_hf_model(
    source: ModelSource, tokenizer_files: Locate | None = None, grown_vocab: int = 0
) -> Pretrained:
    """Checks the model's config, tokenizer and tensor shapes. Weights are read on demand.

    With adapters that have added tokens, the tokenizer may have up to `grown_vocab` ids.
    """
    settings = read_json_object(source.config_path)
    family, theirs = from_hf_config(settings, source.config_path)
    # The tokenizer comes first, so that a model that we cannot use is not downloaded.
    assert theirs.n_vocab is not None
    n_vocab, locate = max(theirs.n_vocab, grown_vocab), tokenizer_files or source.locate
    with naming(source.name):
        tokenizer = read_hf_tokenizer(locate, n_vocab=n_vocab, n_ctx=theirs.n_ctx)
    if tokenizer.n_vocab > n_vocab:
        raise InputError(
            f"{source.name}: its tokenizer has {tokenizer.n_vocab} ids, but the model only "
            f"{n_vocab}. Use the tokenizer that the model was trained with."
        )
    if tokenizer.n_put_before > 1:
        raise InputError(
            f"{source.name}: its tokenizer puts {tokenizer.n_put_before} tokens before each "
            "text, and gptmesh can put only one. Use another model."
        )
    tensors, folder = hf_tensors(family, theirs), open_folder(source, family, theirs)
    files, stored = folder.files, folder.names
    if theirs.family in MULTIMODAL:
        logger.info("%s: only its text model is read. Images and sound are left out.", source.name)
        where = os.path.abspath(source.name) if source.is_local else source.name
        tokenizer = tokenizer.with_settings(source=where)
    holders = collections.defaultdict(list)  # One tensor for a weight, or one for each expert.
    for name, tensor in tensors.items():
        for part in tensor.parts:
            holders[part.weight].append((tensor, part, stored[name]))
    config = as_it_was_exported(theirs, settings)

    def load(weight: str) -> np.ndarray:
        if weight not in holders:  # A bias that our export folded into another.
            return np.zeros(weight_shapes(config)[weight], np.float32)
        arrays = [tensor.take(part, files.read(name)) for tensor, part, name in holders[weight]]
        array = np.stack(arrays) if len(arrays) > 1 else arrays[0]
        factor, offset = value_change(family, config, theirs, weight)
        if (factor, offset) == (1, 0):
            return array
        return (array.astype(np.float32) + np.float32(offset)) / np.float32(factor)

    # We export absent biases as zeros; training elsewhere may have moved them since.
    if any(load(weight).any() for weight in holders.keys() - weight_shapes(config)):
        config = theirs
    values = {key: getattr(config, key) for key in (*SHAPE_KEYS, "family")}
    if config.uses_long_rope and config.rotary_scaling:
        # transformers takes the short factors up to this length, and we go by `n_ctx`.
        values["n_ctx"] = config.rotary_scaling.original_max_position_embeddings
    tables = {table: holders[table][0][2] for table in ALL_TABLES if table in holders}
    weights = _WithTables(LazyWeights(weight_shapes(config), load), files, tables)
    return Pretrained(values | {"eos_id": tokenizer.eos_id}, weights, tokenizer)
