"""Small random models, ours and transformers', for the converters' tests."""

import json

import numpy as np
import torch
import transformers

from gptmesh.config import Config
from gptmesh.errors import InputError
from gptmesh.interop.hf_import import open_hf_model
from gptmesh.interop.hf_source import ModelSource
from gptmesh.model.weights import LazyWeights, weight_shapes
from gptmesh.tokenizer import load_tokenizer
from tests.reference_model import reference_logits

TOKENS = np.random.default_rng(0).integers(0, 257, (2, 12))
LOCAL = {"attention_types": [[["global", "local"], 1]], "local_attention_radius": 4}
LLAMA = {
    "rotary_emb": True,
    "rms_norm": True,
    "mlp_glu": True,
    "no_bias": True,
    "activation_function": "silu",
    "n_head": 4,
    "n_kv_head": 2,
    "n_inner": 40,
}


def tiny_config(**changes):
    return Config(n_layer=2, n_head=2, n_embd=32, n_ctx=12, n_vocab=257).replace(**changes)


def random_arrays(config):
    """Large enough, gains and biases included, for any slip to show in the logits."""
    rng = np.random.default_rng(1)
    shapes = weight_shapes(config)
    return {name: rng.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}


def as_weights(arrays):
    return LazyWeights({name: array.shape for name, array in arrays.items()}, arrays.__getitem__)


def our_logits(config, weights, tokens=TOKENS):
    tensors = {name: torch.from_numpy(weights.read(name)) for name in weight_shapes(config)}
    return reference_logits(config, tensors, tokens).numpy()


def their_logits(model, tokens=TOKENS):
    with torch.no_grad():
        return model.float().eval()(torch.from_numpy(tokens)).logits.numpy()


def their_model(architecture, **settings):
    shape = {
        "vocab_size": 257,
        "hidden_size": 32,
        "num_attention_heads": 2,
        "num_hidden_layers": 2,
        "max_position_embeddings": 12,
        "bos_token_id": 256,
        "eos_token_id": 256,
    }
    if architecture == "gpt_neo":
        shape |= {"attention_types": LOCAL["attention_types"], "window_size": 4, "num_layers": 2}
    if architecture in ("llama", "qwen3"):
        shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
        shape |= {"intermediate_size": 40}
    config = transformers.AutoConfig.for_model(architecture, **shape | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(2)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.3, generator=generator)
    return model


def save_their_model(model, folder, **options):
    model.save_pretrained(folder, **options)
    (folder / "tokenizer.json").write_text(load_tokenizer("bytes").to_json(), encoding="utf-8")
    return str(folder)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def refusal(function, *arguments):
    """The one-line message with which a call is refused."""
    try:
        function(*arguments)
    except InputError as error:
        assert "\n" not in str(error)
        return str(error)
    raise AssertionError("the call was not refused")


def open_pretrained(name):
    return open_hf_model(ModelSource(name))
