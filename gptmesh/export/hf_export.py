"""Writes a model as a folder that transformers loads, one tensor at a time."""

import json

import numpy as np

from gptmesh import storage
from gptmesh.config import Config
from gptmesh.data import Tokenizer
from gptmesh.errors import InputError
from gptmesh.export.hf_architectures import GPT_NEO, Architecture
from gptmesh.export.hf_choice import choose_architecture, has_query_bias
from gptmesh.export.hf_config import query_factor, to_hf_config
from gptmesh.export.hf_tensors import hf_tensors
from gptmesh.export.safetensors_files import write_tensors
from gptmesh.model.weights import Weights, weight_shapes, whole

SHARD_BYTES = 512 * 2**20


def export_hf(
    config: Config,
    weights: Weights,
    tokenizer: Tokenizer,
    output: str,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Writes a new folder, whole or not at all. Adapters must be merged into `weights`."""
    storage.require_empty(output)
    architecture = check_hf_export(config, tokenizer, weights)
    hf_config = to_hf_config(architecture, config, tokenizer.eos_id)
    tensors, our_shapes = hf_tensors(architecture, config, hf_config), weight_shapes(config)

    def adapt(name: str) -> np.ndarray:
        """The value that makes their architecture compute what ours does."""
        array = weights.read(name, whole(our_shapes[name]))  # The context may have been shortened.
        if name.endswith("/attn/o/bias") and _loses_biases(architecture, config):
            # Attention weights sum to one, so a value bias passes straight to the output. A key
            # bias moves all of a query's scores alike, and so changes nothing.
            attention = name.removesuffix("/o/bias")
            value_bias = weights.read(f"{attention}/v/bias")
            return array + np.tensordot(value_bias, weights.read(f"{attention}/o/kernel"), axes=2)
        factor = query_factor(architecture, config, name)
        return array if factor == 1 else array * np.float32(factor)

    def make(name: str) -> np.ndarray:
        tensor = tensors[name]
        if tensor.parts[0] not in our_shapes:  # A bias that only their architecture has.
            return np.zeros(tensor.shape, np.float32)
        return tensor.join([adapt(part) for part in tensor.parts])

    with storage.filling(output):
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        write_tensors(output, shapes, make, shard_bytes)
        _write_tokenizer(output, tokenizer, config.n_ctx)
        # Last, because nothing loads the folder without it: a killed export is plainly unfinished.
        storage.write_json(storage.join(output, "config.json"), hf_config)


def check_hf_export(
    config: Config, tokenizer: Tokenizer, weights: Weights | None = None
) -> Architecture:
    """The architecture that will hold the model. Without `weights`, any weights must fit."""
    assert config.n_vocab is not None
    if tokenizer.n_vocab > config.n_vocab:
        raise InputError(
            f'{config.source}: "n_vocab" is {config.n_vocab}, but the tokenizer has '
            f"{tokenizer.n_vocab} ids. Use the tokenizer that the model was trained with."
        )
    architecture = choose_architecture(config)
    query_biases = [name for name in weight_shapes(config) if name.endswith("/q/bias")]
    if _loses_biases(architecture, config) and (
        weights is None or any(weights.read(name).any() for name in query_biases)
    ):
        raise InputError(
            f'{config.source}: "qkv_bias" with local attention cannot be exported to Hugging '
            "Face, whose GPT-Neo has no query bias. Train with qkv_bias=false, or export a "
            "SavedModel."
        )
    return architecture


def _loses_biases(architecture: Architecture, config: Config) -> bool:
    return architecture is GPT_NEO and has_query_bias(config)


def _write_tokenizer(output: str, tokenizer: Tokenizer, n_ctx: int) -> None:
    description = json.loads(tokenizer.to_json())
    # transformers would add a template's special tokens to each text, and gptmesh never does.
    if (description.get("post_processor") or {}).get("type") != "ByteLevel":
        description["post_processor"] = None
    storage.write_json(storage.join(output, "tokenizer.json"), description)
    settings = {
        # GPT-2's own class would rebuild the tokenizer with GPT-2's way of splitting text.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": tokenizer.eos_token,
        "eos_token": tokenizer.eos_token,
        "model_max_length": n_ctx,
        "clean_up_tokenization_spaces": False,
        # Not `token_type_ids`: GPT-2 and GPT-Neo would add their embeddings to the input.
        "model_input_names": ["input_ids", "attention_mask"],
    }
    storage.write_json(storage.join(output, "tokenizer_config.json"), settings)
