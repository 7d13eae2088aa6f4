"""GPT-Neo: GPT-2 with local layers, unscaled scores and no bias on q, k and v."""

import dataclasses

from gptmesh.config import Config
from gptmesh.config.messages import show
from gptmesh.config.schema import check_keys
from gptmesh.families import conversions, gpt2
from gptmesh.families.family import Conversion, HfConfig, Values

_KINDS = {"global", "local"}


def _read_layers(theirs: HfConfig, ours: Values) -> Values:
    found = check_keys({"attention_types": theirs.raw("attention_types")}, theirs.source)
    kinds = list(
        Config.from_dict(found | {"n_layer": ours["n_layer"]}, theirs.source).layer_attention
    )
    if found["attention_types"] is None or not _KINDS.issuperset(kinds):
        theirs.refuse("attention_types", "global and local layers")
    if theirs.raw("attention_layers") not in (None, kinds):  # transformers would go by this one.
        theirs.refuse("attention_layers", show(kinds))
    return found


def _write_layers(config: Config) -> Values:
    patterns = _KINDS.issuperset(config.layer_attention) and config.to_dict()["attention_types"]
    return {"attention_types": patterns or [[["global"], config.n_layer]]}


FAMILY = gpt2.FAMILY.derive(
    "gpt_neo",
    "GPTNeoForCausalLM",
    defaults={
        "num_layers": 24,
        "num_heads": 16,
        "hidden_size": 2048,
        "max_position_embeddings": 2048,
        "attention_types": [[["global", "local"], 12]],
        "window_size": 256,
    },
    keys={
        "n_layer": "num_layers",
        "n_head": "num_heads",
        "n_embd": "hidden_size",
        "n_inner": "intermediate_size",
        "n_ctx": "max_position_embeddings",
        "local_attention_radius": "window_size",
        "scale_attention": None,
    },
    fixed={"scale_attention": False, "qkv_bias": False},
    conversions=(
        conversions.activation("activation_function"),
        Conversion(_read_layers, _write_layers),
        conversions.dropouts(
            embed_dropout="embed_dropout",
            attn_dropout="attention_dropout",
            res_dropout="resid_dropout",
        ),
    ),
    names={
        "attn/q": "attn.attention.q_proj",
        "attn/k": "attn.attention.k_proj",
        "attn/v": "attn.attention.v_proj",
        "attn/o": "attn.attention.out_proj",
    },
    inputs_first=False,
    folds_qkv_bias=True,
    tokenizer=gpt2.FAMILY.tokenizer,
    # llama.cpp has no GPT-Neo, but its GPT-2 computes the same up to the window's length.
    gguf=dataclasses.replace(gpt2.GGUF, folded=lambda _: {"qkv_bias": True}),
)
