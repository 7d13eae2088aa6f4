"""Small forms of the families with new layers, in transformers' settings."""

from tests.families.checks import N_VOCAB

_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
GEMMA4 = {
    "num_hidden_layers": 5,
    "layer_types": [_LOCAL, _LOCAL, _GLOBAL, _LOCAL, _GLOBAL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "sliding_window": 5,
    "global_head_dim": 20,
    "hidden_size_per_layer_input": 6,
    "vocab_size_per_layer_input": N_VOCAB,
    "final_logit_softcapping": 3.0,
}
QWEN3_5 = {
    "layer_types": ["linear_attention", _GLOBAL],
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 5,
    "linear_value_head_dim": 7,
}
LFM2 = {"layer_types": ["conv", _GLOBAL], "block_multiple_of": 6}
LFM3 = {"num_hidden_layers": 3, "layer_types": ["conv", _LOCAL, _GLOBAL], "sliding_window": 5}
DESIGNS = {"gemma4_text": GEMMA4, "qwen3_5_text": QWEN3_5, "lfm2": LFM2, "lfm3": LFM3}
