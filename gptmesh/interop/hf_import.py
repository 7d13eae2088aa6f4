"""Reads a model in Hugging Face's format: safetensors only, and no code."""

import collections
import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from gptmesh.config import SHAPE_KEYS, read_json_object
from gptmesh.config.messages import show
from gptmesh.errors import InputError
from gptmesh.interop.hf_config import as_it_was_exported, from_hf_config
from gptmesh.interop.hf_source import ModelSource
from gptmesh.interop.hf_tensors import HfTensor, hf_tensors, value_change
from gptmesh.interop.safetensors_files import (
    FLOAT_TYPES,
    INDEX_FILE,
    SINGLE_FILE,
    TensorFiles,
    shard_names,
)
from gptmesh.mesh.regions import Region, in_bands
from gptmesh.model.new_rows import TABLES
from gptmesh.model.weights import LazyWeights, Weights, weight_shapes, whole
from gptmesh.tokenizer import Tokenizer
from gptmesh.tokenizer.hf_files import Locate, read_hf_tokenizer
from gptmesh.tokenizer.loading import naming

# Older files store each layer's causal mask, or its rotary frequencies, beside its weights.
_CONSTANT = re.compile(r".*\.((attn|attention)\.(masked_)?bias|rotary_emb\.inv_freq)")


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
    tensors, files = hf_tensors(family, theirs), TensorFiles(_weight_files(source))
    stored = _match_tensors(tensors, files, family.prefix, f"{family.head}.weight", source.name)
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
    tables = {table: holders[table][0][2] for table in TABLES if table in holders}
    weights = _WithTables(LazyWeights(weight_shapes(config), load), files, tables)
    return Pretrained(values | {"eos_id": tokenizer.eos_id}, weights, tokenizer)


def _weight_files(source: ModelSource) -> list[str]:
    if single := source.fetch(SINGLE_FILE):
        return [single]
    if not (index := source.fetch(INDEX_FILE)):
        advice = "Pickles (pytorch_model.bin) are never loaded: convert them to safetensors."
        raise source.missing(SINGLE_FILE, advice)
    advice = "Its index names that file: fetch the model again."
    return [source.require(name, advice) for name in shard_names(index)]


def _match_tensors(
    tensors: Mapping[str, HfTensor], files: TensorFiles, prefix: str, head: str, model: str
) -> dict[str, str]:
    """Each tensor's name in the files, once all are known to be there with the right shape."""
    advice = "Use the config.json and the weights of one and the same model."
    embedding = next(iter(tensors))
    # A tied matrix may be stored under either of its names, or under both.
    allowed = {head: tensors[embedding], **tensors}
    stored: dict[str, str] = {}
    for found in sorted(name for name in files.shapes if not _CONSTANT.fullmatch(name)):
        # A model saved without its head has no prefix on its names.
        name = head if found in (head, "lm_head.weight") else prefix + found.removeprefix(prefix)
        if name not in allowed or name in stored:
            raise InputError(
                f"{model}: holds {show(found)}, which its config has no use for. {advice}"
            )
        if (shape := files.shapes[found]) != allowed[name].shape:
            raise InputError(
                f'{model}: "{name}" has the shape {show(shape)}, but its config needs '
                f"{show(allowed[name].shape)}. {advice}"
            )
        if (dtype := files.dtypes[found]) not in FLOAT_TYPES:
            raise InputError(f'{model}: "{name}" is stored as {dtype}. Use an unquantized model.')
        stored[name] = found
    if head in stored and head not in tensors:
        twin = stored.setdefault(embedding, stored[head])
        if twin != stored[head] and not all(
            np.array_equal(files.read(twin, rows), files.read(stored[head], rows))
            for rows, _ in in_bands(whole(files.shapes[twin]))
        ):
            raise InputError(
                f'{model}: "{head}" differs from the token embedding, though its config ties '
                'them. Set "tie_word_embeddings" to false in config.json.'
            )
    if lacking := [name for name in tensors if name not in stored]:
        raise InputError(f'{model}: its weights lack "{lacking[0]}". {advice}')
    return stored
