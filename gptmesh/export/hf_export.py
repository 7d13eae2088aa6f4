"""Writes a model as a folder that transformers loads, as GPT-2 or as GPT-Neo."""

import json

import numpy as np

from gptmesh import storage
from gptmesh.config import Config
from gptmesh.data import Tokenizer
from gptmesh.errors import InputError
from gptmesh.export.hf_config import query_divisor, to_hf_config
from gptmesh.export.hf_tensors import Architecture, hf_tensors
from gptmesh.export.safetensors_files import write_tensors
from gptmesh.model.weights import Weights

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
    architecture = choose_architecture(config)
    _refuse_inexpressible(architecture, config, weights, tokenizer)
    tensors = hf_tensors(architecture, config)

    def make(name: str) -> np.ndarray:
        parts = tensors[name].parts
        return tensors[name].join([_adapt(part, architecture, config, weights) for part in parts])

    with storage.filling(output):
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        write_tensors(output, shapes, make, shard_bytes)
        _write_tokenizer(output, tokenizer, config.n_ctx)
        # Last, because nothing loads the folder without it: a killed export is plainly unfinished.
        hf_config = to_hf_config(architecture, config, tokenizer.eos_id)
        storage.write_json(storage.join(output, "config.json"), hf_config)


def choose_architecture(config: Config) -> Architecture:
    """GPT-2 has no local attention; GPT-Neo has no q, k or v bias."""
    has_local = "local" in config.layer_attention
    if config.qkv_bias:
        return "gpt_neo" if has_local and config.local_attention_radius < config.n_ctx else "gpt2"
    return "gpt_neo" if has_local or not config.scale_attention else "gpt2"


def _refuse_inexpressible(
    architecture: Architecture, config: Config, weights: Weights, tokenizer: Tokenizer
) -> None:
    assert config.n_vocab is not None
    if tokenizer.n_vocab > config.n_vocab:
        raise InputError(
            f'{config.source}: "n_vocab" is {config.n_vocab}, but the tokenizer has '
            f"{tokenizer.n_vocab} ids. Use the tokenizer that the model was trained with."
        )
    query_biases = (weights.read(f"h{index}/attn/q/bias") for index in range(config.n_layer))
    if architecture == "gpt_neo" and config.qkv_bias and any(bias.any() for bias in query_biases):
        raise query_bias_error(config)


def query_bias_error(config: Config) -> InputError:
    return InputError(
        f'{config.source}: "qkv_bias" with local attention cannot be exported to Hugging '
        "Face, whose GPT-Neo has no query bias. Train with qkv_bias=false, or export a "
        "SavedModel."
    )


def _adapt(name: str, architecture: Architecture, config: Config, weights: Weights) -> np.ndarray:
    """The value that makes their architecture compute what ours does."""
    if not config.qkv_bias and name.endswith(("/q/bias", "/k/bias", "/v/bias")):
        return np.zeros(config.n_embd, np.float32)
    array = weights.read(name)
    if name.endswith("/attn/q/kernel"):
        return array / query_divisor(architecture, config)
    if name.endswith("/attn/o/bias") and architecture == "gpt_neo" and config.qkv_bias:
        # Attention weights sum to one, so a value bias passes straight to the output. A key
        # bias moves all of a query's scores alike, and so changes nothing.
        attention = name.removesuffix("/o/bias")
        value_bias = weights.read(f"{attention}/v/bias")
        return array + np.tensordot(value_bias, weights.read(f"{attention}/o/kernel"), axes=2)
    return array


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
        # Not `token_type_ids`: both models would add their embeddings to the input.
        "model_input_names": ["input_ids", "attention_mask"],
    }
    storage.write_json(storage.join(output, "tokenizer_config.json"), settings)
