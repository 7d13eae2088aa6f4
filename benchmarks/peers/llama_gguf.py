"""SmolLM2 as a float32 GGUF file, written with no help from gptmesh."""

import json
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16.
import numpy as np
import safetensors.numpy

from benchmarks import pretrained


def write(model: str, path: Path) -> None:
    config = json.loads(pretrained.path(model, "config.json").read_text("utf-8"))
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    _add_tokenizer(writer, model, config["eos_token_id"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotated = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    tensors = safetensors.numpy.load_file(pretrained.path(model, "model.safetensors"))
    for name, tensor in tensors.items():
        layer = name.removesuffix(".weight")
        if n_head := rotated.get(layer.rpartition(".")[2]):
            tensor = _interleave_halves(tensor, n_head)
        writer.add_tensor(f"{names[layer]}.weight", tensor.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _interleave_halves(matrix: np.ndarray, n_head: int) -> np.ndarray:
    """llama.cpp rotates neighbouring features, where transformers pairs the halves of a head."""
    halves = matrix.reshape(n_head, 2, -1, matrix.shape[1])
    return halves.transpose(0, 2, 1, 3).reshape(matrix.shape)


def _add_tokenizer(writer: gguf.GGUFWriter, model: str, eos_id: int) -> None:
    pairs = json.loads(pretrained.path(model, "tokenizer.json").read_text("utf-8"))["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(pairs["vocab"], key=pairs["vocab"].get))
    writer.add_token_merges(pairs["merges"])
    writer.add_eos_token_id(eos_id)
