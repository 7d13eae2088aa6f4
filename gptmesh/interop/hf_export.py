"""Writes a model as a folder that transformers loads, one tensor at a time."""

import logging
import re
from collections.abc import Callable, Iterable

import numpy as np

from gptmesh import storage
from gptmesh.config import Config
from gptmesh.errors import InputError
from gptmesh.families.family import Family
from gptmesh.interop.hf_config import (
    choose_family,
    loses_qkv_bias,
    to_hf_config,
    with_other_settings,
)
from gptmesh.interop.hf_tensors import Part, hf_tensors, value_change
from gptmesh.interop.hf_towers import Towers
from gptmesh.interop.safetensors_files import OutputTensor, write_tensors
from gptmesh.mesh.regions import in_bands
from gptmesh.model.new_rows import ALL_TABLES
from gptmesh.model.weights import Weights, weight_shapes, whole
from gptmesh.tokenizer import Tokenizer
from gptmesh.tokenizer.hf_files import write_hf_tokenizer

logger = logging.getLogger(__name__)

SHARD_BYTES = 512 * 2**20


def export_hf(
    config: Config, weights: Weights, tokenizer: Tokenizer, output: str, dtype: str = "float32"
) -> Family:
    """Adapters must be merged into `weights`. Gives the family that it chose."""
    family, theirs = check_hf_export(config, tokenizer, weights)
    towers = Towers.of(config, tokenizer, family)
    warn_of_long_rope(config)
    settings = to_hf_config(family, theirs, exported=config)
    settings["torch_dtype"] = dtype  # The name in transformers 4, which 5 reads too.
    settings = with_other_settings(family, settings, tokenizer.settings.model_config or {})
    storage.make_dirs(output)
    bands = tensor_maker(config, weights, family, theirs)
    tensors = {
        name: OutputTensor.of(name, tensor.shape, dtype, bands)
        for name, tensor in hf_tensors(family, theirs).items()
    }
    write_tensors(output, towers.beside(tensors) if towers else tensors, SHARD_BYTES)
    token_ids = write_hf_tokenizer(output, tokenizer, family, theirs.n_ctx, has_config=True)
    if towers:
        towers.write_processor(output)
        settings = towers.around(settings, token_ids)
    storage.write_json(storage.join(output, "config.json"), settings | token_ids)
    return family


def warn_of_long_rope(config: Config) -> None:
    if config.uses_long_rope and config.rotary_scaling:
        logger.warning(
            "This model takes LongRoPE's long factors for every input, and transformers only for "
            'those over %d tokens. To agree on shorter ones, train with "n_ctx" at most that.',
            config.rotary_scaling.original_max_position_embeddings,
        )


def exported_context(config: Config, tokenizer: Tokenizer) -> int:
    """Fine-tuning a rotary model at a short context does not take the longer one away."""
    return max(config.n_ctx, tokenizer.settings.context if config.rotary_emb else 0)


def tensor_maker(
    config: Config, weights: Weights, family: Family, theirs: Config
) -> Callable[[str], Iterable[np.ndarray]]:
    """Makes each of their tensors from our weights when it is asked for, as bands of rows.

    Only a table has several. One may be half of the model, so it is never held whole.
    """
    tensors, our_shapes = hf_tensors(family, theirs), weight_shapes(config)

    def adapt(part: Part) -> np.ndarray:
        """The value that makes their model compute what ours does."""
        name = re.sub(r"^h\d+/", "h0/", part.weight) if config.share_parameters else part.weight
        if name in our_shapes:
            region = whole(our_shapes[name])  # The context may have been shortened.
            if part.expert is not None:
                region = (slice(part.expert, part.expert + 1), *region[1:])
            array = weights.read(name, region)
        else:  # A bias that only their family has.
            array = np.zeros(part.shape, np.float32)
        if name.endswith("/attn/o/bias") and loses_qkv_bias(config, theirs):
            # Attention weights sum to one, so a value bias passes straight to the output. A key
            # bias moves all of a query's scores alike, and so changes nothing.
            attention = name.removesuffix("/o/bias")
            value_bias = weights.read(f"{attention}/v/bias")
            return array + np.tensordot(value_bias, weights.read(f"{attention}/o/kernel"), axes=2)
        factor, offset = value_change(family, config, theirs, name)
        if (factor, offset) == (1, 0):
            return array
        return array * np.float32(factor) - np.float32(offset)

    def bands(name: str) -> Iterable[np.ndarray]:
        tensor = tensors[name]
        if (weight := tensor.parts[0].weight) in (*ALL_TABLES, "wpe"):
            return (weights.read(weight, band) for band in in_bands(whole(tensor.shape)))
        return [tensor.join([adapt(part) for part in tensor.parts])]

    return bands


def check_hf_export(
    config: Config, tokenizer: Tokenizer, weights: Weights | None = None
) -> tuple[Family, Config]:
    """What `choose_family` gives. Without `weights`, any weights must fit."""
    assert config.n_vocab is not None
    if tokenizer.n_vocab > config.n_vocab:
        raise InputError(
            f'{config.source}: "n_vocab" is {config.n_vocab}, but the tokenizer has '
            f"{tokenizer.n_vocab} ids. Use the tokenizer that the model was trained with."
        )
    family, theirs = choose_family(config, exported_context(config, tokenizer))
    query_biases = [name for name in weight_shapes(config) if name.endswith("/q/bias")]
    if loses_qkv_bias(config, theirs) and (
        weights is None or any(weights.read(name).any() for name in query_biases)
    ):
        raise InputError(
            f'{config.source}: "qkv_bias" with local attention cannot be exported to Hugging '
            f"Face, whose {family.model_type} has no query bias. Train with qkv_bias=false, or "
            "export a SavedModel."
        )
    return family, theirs
