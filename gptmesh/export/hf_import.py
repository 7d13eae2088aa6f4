"""Reads a model in Hugging Face's format: safetensors only, and no code."""

import dataclasses
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from gptmesh.config import SHAPE_KEYS, read_json_object
from gptmesh.config.messages import show
from gptmesh.data import Tokenizer, load_tokenizer
from gptmesh.errors import InputError
from gptmesh.export.hf_config import biases_of, from_hf_config, query_factor
from gptmesh.export.hf_source import ModelSource
from gptmesh.export.hf_tensors import HEAD, HfTensor, body_prefix, hf_tensors
from gptmesh.export.lazy_weights import LazyWeights
from gptmesh.export.safetensors_files import (
    FLOAT_TYPES,
    INDEX_FILE,
    SINGLE_FILE,
    TensorFiles,
    shard_names,
)
from gptmesh.model.weights import Weights, weight_shapes

# Older files store each layer's causal mask, or its rotary frequencies, beside its weights.
_CONSTANT = re.compile(r".*\.(attn\.(attention\.)?(masked_)?bias|rotary_emb\.inv_freq)")


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """`values` has every one of `SHAPE_KEYS` and `eos_id`, typed as `Config` holds them."""

    values: dict[str, Any]
    weights: Weights
    tokenizer: Tokenizer


def open_hf_model(name_or_folder: str) -> Pretrained:
    """Checks the model's config, tokenizer and tensor shapes. Weights are read on demand."""
    source = ModelSource(name_or_folder)
    theirs = read_json_object(source.config_path)
    architecture, config = from_hf_config(theirs, source.config_path)
    # The tokenizer comes first, so that a model that we cannot use is not downloaded.
    tokenizer = _open_tokenizer(source, config.eos_id)
    assert config.n_vocab is not None
    if tokenizer.n_vocab > config.n_vocab:
        raise InputError(
            f"{source.name}: its tokenizer has {tokenizer.n_vocab} ids, but the model only "
            f"{config.n_vocab}. Use the tokenizer that the model was trained with."
        )
    tensors = hf_tensors(architecture, config, theirs)
    files = TensorFiles(_weight_files(source))
    stored_names = _match_tensors(tensors, files, body_prefix(architecture), source.name)
    holders = {part: name for name, tensor in tensors.items() for part in tensor.parts}

    def load(weight: str) -> np.ndarray:
        if weight not in holders:  # Their switches for biases are finer than ours.
            return np.zeros(weight_shapes(config)[weight], np.float32)
        holder = holders[weight]
        array = tensors[holder].take(weight, files.read(stored_names[holder]))
        factor = query_factor(architecture, config, weight)
        return array if factor == 1 else array.astype(np.float32) / np.float32(factor)

    # We export absent biases as zeros; training elsewhere may have moved them since.
    if any(load(weight).any() for weight in holders.keys() - weight_shapes(config)):
        config = config.replace(**biases_of(architecture, theirs))
    values = {key: getattr(config, key) for key in SHAPE_KEYS} | {"eos_id": tokenizer.eos_id}
    return Pretrained(values, LazyWeights(weight_shapes(config), load), tokenizer)


def _open_tokenizer(source: ModelSource, eos_id: int | None) -> Tokenizer:
    fetch = source.fetch
    if not (fetch("tokenizer.json") or (fetch("vocab.json") and fetch("merges.txt"))):
        raise source.missing("tokenizer.json", "Save the model's tokenizer beside its weights.")
    if eos_id is None:
        fetch("tokenizer_config.json")  # It may name the end-of-text token.
    return load_tokenizer(os.path.abspath(source.folder), eos_id=eos_id)


def _weight_files(source: ModelSource) -> list[str]:
    if single := source.fetch(SINGLE_FILE):
        return [single]
    index = source.fetch(INDEX_FILE)
    if index is None:
        raise source.missing(
            SINGLE_FILE,
            "Pickled weights (pytorch_model.bin) are never loaded: convert them to safetensors.",
        )
    paths = []
    for name in shard_names(index):
        path = source.fetch(name)
        if path is None:
            raise source.missing(name, "Its index names that file: fetch the model again.")
        paths.append(path)
    return paths


def _match_tensors(
    tensors: Mapping[str, HfTensor], files: TensorFiles, prefix: str, model: str
) -> dict[str, str]:
    """Each tensor's name in the files, once all are known to be there with the right shape."""
    advice = "Use the config.json and the weights of one and the same model."
    embedding = next(iter(tensors))
    # A tied matrix may be stored under either of its names, or under both.
    allowed = {HEAD: tensors[embedding], **tensors}
    stored: dict[str, str] = {}
    for found in sorted(name for name in files.shapes if not _CONSTANT.fullmatch(name)):
        # A model saved without its head has no prefix on its names.
        name = found if found == HEAD else prefix + found.removeprefix(prefix)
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
    if HEAD in stored and HEAD not in tensors:
        twin = stored.setdefault(embedding, stored[HEAD])
        if twin != HEAD and not np.array_equal(files.read(twin), files.read(HEAD)):
            raise InputError(
                f'{model}: "{HEAD}" differs from the token embedding, though its config ties '
                'them. Set "tie_word_embeddings" to false in config.json.'
            )
    if lacking := [name for name in tensors if name not in stored]:
        raise InputError(f'{model}: its weights lack "{lacking[0]}". {advice}')
    return stored
