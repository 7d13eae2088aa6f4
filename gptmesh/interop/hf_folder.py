"""Which tensors of a model's files are which, and that they are those that its config needs."""

import re
from typing import NamedTuple

import numpy as np

from gptmesh.config import Config
from gptmesh.config.messages import show
from gptmesh.errors import InputError
from gptmesh.families.family import Family
from gptmesh.families.multimodal import MULTIMODAL, TEXT_CONFIG, TEXT_PREFIXES
from gptmesh.interop.hf_source import ModelSource
from gptmesh.interop.hf_tensors import hf_tensors, is_unused
from gptmesh.interop.safetensors_files import (
    FLOAT_TYPES,
    INDEX_FILE,
    SINGLE_FILE,
    TensorFiles,
    shard_names,
)
from gptmesh.mesh.regions import in_bands
from gptmesh.model.weights import whole

# Older files store each layer's causal mask, or its rotary frequencies, beside its weights.
_CONSTANT = re.compile(r".*\.((attn|attention)\.(masked_)?bias|rotary_emb\.inv_freq)")
_HEADS = ("lm_head.weight", "language_model.lm_head.weight")


class Folder(NamedTuple):
    files: TensorFiles
    names: dict[str, str]  # For each of `hf_tensors`, its name in the files.
    others: list[str]  # The tensors that are not of the text model, or that it does not use.


def open_folder(source: ModelSource, family: Family, theirs: Config) -> Folder:
    return match_tensors(TensorFiles(_weight_files(source)), family, theirs, source.name)


def match_tensors(files: TensorFiles, family: Family, theirs: Config, model: str) -> Folder:
    tensors = hf_tensors(family, theirs)
    advice = "Use the config.json and the weights of one and the same model."
    embedding, head = next(iter(tensors)), f"{family.head}.weight"
    # A tied matrix may be stored under either of its names, or under both.
    allowed = {head: tensors[embedding], **tensors}
    stored: dict[str, str] = {}
    others = []
    for found in sorted(name for name in files.shapes if not _CONSTANT.fullmatch(name)):
        name = head if found in (head, *_HEADS) else usual_name(family, found)
        is_of_text = found.startswith((*TEXT_PREFIXES, f"{family.prefix}{family.block}."))
        is_of_tower = theirs.family in MULTIMODAL and name not in allowed and not is_of_text
        if is_of_tower or any(is_unused(family, theirs, x) for x in (name, found)):
            others.append(found)
            continue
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
        if lacking == [head]:
            where = (
                f'config.json and its "{TEXT_CONFIG}"'
                if theirs.family in MULTIMODAL
                else "config.json"
            )
            advice = f'If it is the token embedding, set "tie_word_embeddings" to true in {where}.'
        raise InputError(f'{model}: its weights lack "{lacking[0]}". {advice}')
    return Folder(files, stored, others)


def usual_name(family: Family, name: str) -> str:
    """As the family's own files have it. A model saved without its head has no prefix."""
    prefix = next((x for x in (*TEXT_PREFIXES, family.prefix) if name.startswith(x)), "")
    for in_files, in_modules in family.module_names.items():
        name = name.replace(in_modules, in_files)
    return family.prefix + name.removeprefix(prefix)


def _weight_files(source: ModelSource) -> list[str]:
    if single := source.fetch(SINGLE_FILE):
        return [single]
    if not (index := source.fetch(INDEX_FILE)):
        advice = "Pickles (pytorch_model.bin) are never loaded: convert them to safetensors."
        raise source.missing(SINGLE_FILE, advice)
    advice = "Its index names that file: fetch the model again."
    return [source.require(name, advice) for name in shard_names(index)]
