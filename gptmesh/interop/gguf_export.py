"""Writes a model as one file that llama.cpp runs. What is a family's own is in its `Gguf`."""

import contextlib
import logging
import math
from collections.abc import Mapping
from typing import Any

import gguf
import numpy as np

from gptmesh.config import Config
from gptmesh.config.messages import show
from gptmesh.errors import InputError
from gptmesh.families.family import Family
from gptmesh.families.llama_cpp import WINDOW, Gguf
from gptmesh.interop.gguf_metadata import add_sampling, note_long_rope, rope, rope_limits, sizes
from gptmesh.interop.gguf_tensors import TYPES, GgufTensor, dtype_of, encoded, gguf_tensors
from gptmesh.interop.gguf_tokenizer import add_tokenizer
from gptmesh.interop.hf_export import check_hf_export
from gptmesh.model.weights import Weights
from gptmesh.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def export_gguf(
    config: Config,
    weights: Weights,
    tokenizer: Tokenizer,
    path: str,
    dtype: str,
    steps: Mapping[str, int | None],
) -> None:
    """Adapters must be merged into `weights`."""
    family, theirs = check_hf_export(config, tokenizer, weights)
    support = _support(family, theirs)
    theirs = _as_computed(support, theirs)
    writer = gguf.GGUFWriter(path, support.architecture)
    file_type = "ALL_F32" if dtype == "float32" else f"MOSTLY_{TYPES[dtype].name}"
    writer.add_file_type(gguf.LlamaFileType[file_type])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for name, step in steps.items():
        if step is not None:
            writer.add_uint32(f"gptmesh.{name}", step)
    of_rope, factors = rope(support, theirs)
    note_long_rope(config)
    for key, value in {**sizes(theirs), **of_rope, **support.metadata(theirs)}.items():
        _add(writer, f"{support.architecture}.{key}", value)
    add_sampling(writer, tokenizer.settings.generation_config or {}, theirs.n_ctx)
    assert theirs.n_vocab is not None
    add_tokenizer(writer, tokenizer, theirs.n_vocab, support.printed_tokens)
    tensors = gguf_tensors(config, weights, family, support, theirs)
    with contextlib.closing(writer):
        _write(writer, tensors | {name: GgufTensor.of(x) for name, x in factors.items()}, dtype)


def _support(family: Family, theirs: Config) -> Gguf:
    """Refuses a model that llama.cpp would compute differently."""
    if (support := family.gguf) is None:
        raise InputError(
            f"{theirs.source}: is a {family.model_type} model, and that family does not say how "
            "llama.cpp runs it. Export it as hf."
        )
    for key, holds, fact in (*support.limits, *rope_limits(support)):
        if not holds(theirs):
            raise InputError(
                f'{theirs.source}: "{key}" is {show(theirs.to_dict()[key])}, but in a '
                f"{family.model_type} model llama.cpp {fact}. Export it as hf."
            )
    return support


def _as_computed(support: Gguf, theirs: Config) -> Config:
    """With llama.cpp's scale of the scores, and a context within which it is right."""
    changes = {"scale_attention": True, "attention_scale": None, **support.folded(theirs)}
    window = theirs.local_attention_radius
    is_ignored = "local" in theirs.layer_attention and WINDOW not in support.metadata(theirs)
    if is_ignored and window < theirs.n_ctx:
        logger.warning(
            "llama.cpp ignores this model's sliding window, so the file's context is %d tokens, "
            "not %d. Do not run it with a longer one.",
            *(window, theirs.n_ctx),
        )
        changes["n_ctx"] = window
    return theirs.replace(**changes)


def _add(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    if type(value) is int:  # The library would make it signed, which llama.cpp refuses.
        writer.add_uint32(key, value)
    else:
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


def _write(writer: gguf.GGUFWriter, tensors: Mapping[str, GgufTensor], dtype: str) -> None:
    dtypes = {name: dtype_of(name, tensor.shape, dtype) for name, tensor in tensors.items()}
    for name, (shape, _) in tensors.items():
        kind = TYPES[dtypes[name]]
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    # The library writes a tensor only whole.
    assert writer.fout
    [file] = writer.fout
    writer.write_padding(file, file.tell())
    for name, tensor in tensors.items():
        for band in tensor.bands():
            file.write(encoded(name, band, dtypes[name]).view(np.uint8).data)
        writer.write_padding(file, file.tell())
