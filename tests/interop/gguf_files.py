"""Small random models, and their GGUF files."""

import copy

import gptmesh
from tests.families.checks import their_model
from tests.interop.tiny_models import save_their_model

PROMPT = "Once upon a time, in 1859"
SHAPE = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}


def saved(folder, family="llama", tokenizer=None, **settings):
    settings = copy.deepcopy(settings)  # transformers writes into them.
    model = their_model(family, **SHAPE | {"max_position_embeddings": 128} | settings)
    save_their_model(model, folder / "source")
    if tokenizer:
        tokenizer.save(str(folder / "source/tokenizer.json"))
    return model


def exported(folder, dtype="float32"):
    gptmesh.export_model(folder / "source", folder / f"{dtype}.gguf", "gguf", dtype=dtype)
    return folder / f"{dtype}.gguf"
