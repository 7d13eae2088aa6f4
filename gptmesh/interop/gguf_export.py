"""Writes a model as one file that llama.cpp runs, a tensor at a time."""

import contextlib
import dataclasses
import json
import logging
import math
from collections.abc import Mapping
from typing import Any, NoReturn

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from gptmesh.config import Config
from gptmesh.config.messages import show
from gptmesh.config.value_types import RotaryScaling
from gptmesh.errors import InputError
from gptmesh.families import families
from gptmesh.families.llama_cpp import Gguf
from gptmesh.interop.gguf_tokenizer import add_tokenizer
from gptmesh.interop.hf_export import check_hf_export, exported_context, tensor_maker
from gptmesh.interop.hf_tensors import hf_tensors
from gptmesh.interop.safetensors_files import narrowed
from gptmesh.kernels.rounding import to_integers, to_nibbles
from gptmesh.model.layers.positions import Rotary
from gptmesh.model.weights import Weights
from gptmesh.sampling.options import other_settings, valid_defaults
from gptmesh.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_TYPES = {
    "float32": (Type.F32, gguf.LlamaFileType.ALL_F32),
    "bfloat16": (Type.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    "float16": (Type.F16, gguf.LlamaFileType.MOSTLY_F16),
    "q8_0": (Type.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
    "q4_0": (Type.Q4_0, gguf.LlamaFileType.MOSTLY_Q4_0),
}
_TABLES = ("token_embd.weight", "output.weight")
# Our sampling options, and llama.cpp's names for them.
_RENAMED = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "repetition_penalty": "penalty_repeat",
}
# Settings that llama.cpp's converter copies by name, with their types.
_COPIED: dict[str, type] = {
    **dict.fromkeys(("min_p", "xtc_probability", "xtc_threshold", "penalty_repeat"), float),
    **{"mirostat": int, "mirostat_tau": float, "mirostat_eta": float},
    **{"penalty_last_n": int, "sequence": str},
}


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
    if (support := family.gguf) is None:
        written = [name for name, other in families().items() if other.gguf]
        raise InputError(
            f"{config.source}: is a {family.model_type} model, and GGUF files are written only "
            f"for {', '.join(written)}. Export it as hf."
        )
    if theirs.meaning("activation_function") != support.activation:
        _refuse(theirs, "activation_function")
    if not (support.has_biases or theirs.no_bias):
        _refuse(theirs, "no_bias")
    architecture = gguf.MODEL_ARCH[support.architecture]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_file_type(_TYPES[dtype][1])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for name, step in steps.items():
        if step is not None:
            writer.add_uint32(f"gptmesh.{name}", step)
    _add_sizes(writer, theirs)
    context = exported_context(config, tokenizer)
    _add_context(writer, support, theirs, context)
    _add_sampling(writer, tokenizer.settings.generation_config or {}, context)
    extra = _add_rope(writer, support, theirs)
    assert theirs.n_vocab is not None
    add_tokenizer(writer, tokenizer, theirs.n_vocab)

    # llama.cpp adds no offset to a norm's gain. The queries make up for its scale of the scores.
    family = dataclasses.replace(family, gain_offset=0.0)
    theirs = theirs.replace(attention_scale=support.score_scale(theirs))
    tensors, make = hf_tensors(family, theirs), tensor_maker(config, weights, family, theirs)
    names = gguf.get_tensor_name_map(architecture, theirs.n_layer)

    def read(name: str) -> np.ndarray:
        if name in extra:
            return extra[name]
        if support.interleaves_rope and name.split(".")[-2] in ("q_proj", "k_proj"):
            return _interleave_halves(make(name), theirs.head_width)
        return make(name)

    shapes = {name: tensor.shape for name, tensor in (tensors | extra).items()}
    dtypes = {}
    for name, shape in shapes.items():
        their_name = name if name in extra else names.get_name(name, (".weight", ".bias"))
        assert their_name
        dtypes[name] = _dtype_of(their_name, shape, dtype)
        kind = _TYPES[dtypes[name]][0]
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
        writer.add_tensor_info(their_name, shape, np.dtype(np.float32), size, raw_dtype=kind)
    with contextlib.closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, own in dtypes.items():
            if own == "q4_0":
                writer.write_tensor_data(_as_q4_0(name, read(name)))
            elif own == "q8_0":
                writer.write_tensor_data(gguf.quantize(np.ascontiguousarray(read(name)), Type.Q8_0))
            else:
                writer.write_tensor_data(narrowed(name, read(name), own))


def _as_q4_0(name: str, matrix: np.ndarray) -> np.ndarray:
    """Its blocks are those of `weight_dtype` int4, whose search is closer than llama.cpp's rule."""
    values, scales = to_integers(matrix, "int4", np.dtype(np.float16))
    if not np.isfinite(scales).all():
        raise InputError(
            f'"{name}" holds {np.abs(matrix).max():.3g}, which is too large for q4_0. '
            "Export it as bfloat16 or float32."
        )
    parts = scales.astype("<f2")[..., None], to_nibbles(values + 8)
    return np.concatenate([x.view(np.uint8) for x in parts], -1).reshape(len(matrix), -1)


def _dtype_of(name: str, shape: tuple[int, ...], dtype: str) -> str:
    """Vectors stay exact, token tables keep 8 bits, and a row must be whole blocks."""
    if len(shape) == 1:
        return "float32"
    if dtype == "q4_0" and name in _TABLES:
        dtype = "q8_0"
    block = gguf.GGML_QUANT_SIZES[_TYPES[dtype][0]][0]
    return "float16" if shape[-1] % block else dtype


def _interleave_halves(values: np.ndarray, head_width: int) -> np.ndarray:
    halves = values.reshape(-1, 2, head_width // 2, *values.shape[1:])
    return halves.swapaxes(1, 2).reshape(values.shape)


def _refuse(config: Config, key: str) -> NoReturn:
    raise InputError(
        f'{config.source}: "{key}" is {show(config.to_dict()[key])}, which llama.cpp would '
        f"compute differently in a {config.family} model. Export it as hf."
    )


def _add_sizes(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_block_count(config.n_layer)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(config.meaning("n_inner"))
    writer.add_head_count(config.n_head)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_width)
    writer.add_value_length(config.head_width)
    writer.add_layer_norm_rms_eps(config.meaning("norm_epsilon"))
    if config.logit_soft_cap:
        writer.add_final_logit_softcapping(config.logit_soft_cap)


def _add_context(writer: gguf.GGUFWriter, support: Gguf, config: Config, context: int) -> None:
    """Where llama.cpp has no local layers, it is right only up to the window's length."""
    is_local, window = [x == "local" for x in config.layer_attention], config.local_attention_radius
    if any(is_local) and support.has_local_layers:
        layers = range(1, config.n_layer + 1)
        period = (*is_local, False).index(False) + 1
        if is_local != [layer % period > 0 for layer in layers]:
            _refuse(config, "attention_types")
        writer.add_sliding_window(window)
        writer.add_sliding_window_pattern(period)
        writer.add_rope_freq_base_swa(config.rotary_base_local or config.rotary_base)
    elif any(is_local) and window < context:
        logger.warning(
            "llama.cpp ignores this model's sliding window, so the file's context is %d tokens, "
            "not %d. Do not run it with a longer one.",
            *(window, context),
        )
        context = window
    writer.add_context_length(context)


def _add_rope(writer: gguf.GGUFWriter, support: Gguf, config: Config) -> dict[str, np.ndarray]:
    """Gives the tensors that the scaling needs."""
    writer.add_rope_dimension_count(config.head_width)
    writer.add_rope_freq_base(config.rotary_base)
    scaling = config.rotary_scaling
    if scaling is None:
        return {}
    if scaling.rope_type not in support.scalings:
        _refuse(config, "rotary_scaling")
    if scaling.rope_type == "llama3":
        plain, scaled = (
            Rotary("", config.head_width, config.rotary_base, x).frequencies()
            for x in (None, scaling)
        )
        return {"rope_freqs.weight": plain / scaled}
    if scaling.rope_type == "yarn":
        original = scaling.original_max_position_embeddings
        if scaling != RotaryScaling("yarn", scaling.factor, original) or scaling.factor < 1:
            _refuse(config, "rotary_scaling")  # llama.cpp reads no other setting of YaRN.
        assert original is not None
        writer.add_rope_scaling_orig_ctx_len(original)
    writer.add_rope_scaling_type(gguf.RopeScalingType(scaling.rope_type))
    writer.add_rope_scaling_factor(scaling.factor)
    return {}


def _add_sampling(writer: gguf.GGUFWriter, generation: Mapping[str, Any], context: int) -> None:
    """The sampling defaults in generation_config.json."""
    defaults, left_out = valid_defaults(generation)
    values = {theirs: defaults[ours] for ours, theirs in _RENAMED.items() if ours in defaults}
    if values.get("penalty_repeat", 1) != 1:
        values["penalty_last_n"] = context  # Or it would look at the last 64 tokens alone.
    for name, kind in _COPIED.items():
        if _is_of_kind(generation.get(name), kind):
            values[name] = generation[name]
        elif generation.get(name) is not None:
            left_out.append(name)
    for name, value in values.items():
        getattr(writer, f"add_sampling_{name}")(value)
    left_out += [name for name in other_settings(generation) if name not in _COPIED]
    if names := ", ".join(map(json.dumps, left_out)):
        logger.warning("The file cannot hold the %s of generation_config.json.", names)


def _is_of_kind(value: Any, kind: type) -> bool:
    if kind is str:
        return isinstance(value, str) and bool(value)
    return type(value) in (int, kind) and abs(value) < 2**31
