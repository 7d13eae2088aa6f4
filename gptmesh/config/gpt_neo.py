"""Where a config means something else to GPT-Neo than it does here."""

# For keys that its config leaves out, the values under which gptmesh computes what it does.
NEO_DEFAULTS = {
    "bias_correction": False,
    "scale_attention": False,
    "qkv_bias": False,
    "lr_decay": "none",
}
