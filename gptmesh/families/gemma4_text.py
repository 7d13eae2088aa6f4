"""Gemma 4's E2B and E4B: embeddings for each layer, and keys and values that layers share."""

from gptmesh.config import Config
from gptmesh.families import conversions, gemma3_text
from gptmesh.families.family import Conversion, HfConfig, Parameter, Values
from gptmesh.families.llama_cpp import GELU, NO_BIASES, Gguf, Limit, listed_windows, needs_layers

_COUNTS = {
    "per_layer_embd": "hidden_size_per_layer_input",
    "kv_shared_layers": "num_kv_shared_layers",
}


def _kinds(ours: Values) -> list[str]:
    [[pattern, repeats]] = ours.get("attention_types", [[["global"], ours["n_layer"]]])
    return list(pattern * repeats)


def _global_width(theirs: HfConfig, ours: Values) -> int:
    """transformers saves it as an exception for each global layer."""
    if "per_layer_config" not in theirs.values:
        return int(theirs.get("global_head_dim"))
    listed = theirs.raw("per_layer_config")
    if not listed:
        return int(ours["head_dim"])
    layers = [str(i) for i, kind in enumerate(_kinds(ours)) if kind == "global"]
    if isinstance(listed, dict) and isinstance(first := next(iter(listed.values())), dict):
        alike = {layer: {"head_dim": first.get("head_dim")} for layer in layers}
        if {key.lstrip("0") or "0": value for key, value in listed.items()} == alike:
            return int(theirs.checked("per_layer_config", first["head_dim"], int))
    theirs.refuse("per_layer_config", 'nothing there but one "head_dim" for all global layers')


def _read_layers(theirs: HfConfig, ours: Values) -> Values:
    if _kinds(ours)[-1] != "global":
        theirs.refuse("layer_types", "full attention in the last layer")
    found = {
        key: 0 if theirs.raw(name) in (0, None) else theirs.get(name)
        for key, name in _COUNTS.items()
    }
    if found["per_layer_embd"] and theirs.get("vocab_size_per_layer_input") != ours["n_vocab"]:
        theirs.refuse("vocab_size_per_layer_input", 'its "vocab_size" there')
    if found["kv_shared_layers"] and theirs.get("use_double_wide_mlp"):
        found["n_inner_kv_shared"] = 2 * ours["n_inner"]
    return found | {
        "head_dim_global": _global_width(theirs, ours),
        "logit_soft_cap": theirs.get("final_logit_softcapping", float),
    }


def _write_layers(config: Config) -> Values:
    return {
        **{name: getattr(config, key) for key, name in _COUNTS.items()},
        "vocab_size_per_layer_input": config.n_vocab,
        "use_double_wide_mlp": config.kv_shared_mlp_width != config.mlp_width,
        "global_head_dim": config.global_head_width,
        "final_logit_softcapping": config.logit_soft_cap,
    }


def _gguf_metadata(config: Config) -> Values:
    widths = [config.mlp_width] * (config.n_layer - config.kv_shared_layers)
    of_local = "attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"
    return {
        **listed_windows(config),
        **dict.fromkeys(of_local, config.head_width),
        "feed_forward_length": widths + [config.kv_shared_mlp_width] * config.kv_shared_layers,
        "attention.shared_kv_layers": config.kv_shared_layers,
        "embedding_length_per_layer_input": config.per_layer_embd,
    }


def _shares_from_last_two(config: Config) -> bool:
    own = config.layer_attention[: config.n_layer - config.kv_shared_layers]
    return not config.kv_shared_layers or own[-2:] == ("local", "global")


_SHARED_FROM_LAST_TWO = Limit(
    "kv_shared_layers", _shares_from_last_two, "needs a local and then a global layer before those"
)

FAMILY = gemma3_text.FAMILY.derive(
    "gemma4_text",
    "Gemma4ForCausalLM",
    defaults={
        "num_hidden_layers": 30,
        "vocab_size": 262144,
        "vocab_size_per_layer_input": 262144,
        "hidden_size_per_layer_input": 256,
        "global_head_dim": 512,
        "sliding_window": 512,
        "use_double_wide_mlp": False,
        "rope_parameters": {
            "sliding_attention": {"rope_theta": 1e4},
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": 1e6,
                "partial_rotary_factor": 0.25,
            },
        },
    },
    fixed={"v_norm": True, "attention_scale": 1.0, "block_scales": True},
    conversions=(
        conversions.requiring(
            enable_moe_block=False, attention_k_eq_v=False, use_bidirectional_attention="vision"
        ),
        gemma3_text.ACTIVATION,
        conversions.layer_kinds(
            ("global", "local"), lambda _, i: "local" if i % 6 < 5 else "global"
        ),
        Conversion(_read_layers, _write_layers),
        conversions.rope_by_kind(("proportional",)),
        conversions.biases("attention_bias"),
        conversions.dropouts(attn_dropout="attention_dropout"),
    ),
    names={
        "wte_layers": "embed_tokens_per_layer",
        "ple_in": "per_layer_model_projection",
        "ple_norm": "per_layer_projection_norm",
        "ple/ple_gate": "per_layer_input_gate",
        "ple/ple_out": "per_layer_projection",
        "norm_3_out": "post_per_layer_input_norm",
        "scale": Parameter("layer_scalar"),
    },
    gain_offset=0.0,
    last_resort=True,
    gguf=Gguf(
        "gemma4",
        (GELU, NO_BIASES, needs_layers("global", "local"), _SHARED_FROM_LAST_TWO),
        {
            "wte_layers": "per_layer_token_embd",
            "ple_in": "per_layer_model_proj",
            "ple_norm": "per_layer_proj_norm",
            "ple/ple_gate": "inp_gate",
            "ple/ple_out": "proj",
            "norm_3_out": "post_norm",
            "scale": "layer_output_scale",
        },
        metadata=_gguf_metadata,
        folded=lambda _: {"attention_scale": 1.0},
        scalings=("proportional",),
        printed_tokens=("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
    ),
)
