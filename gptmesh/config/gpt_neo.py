"""Where a config means something else to GPT-Neo than it does here."""

# The keys that GPT-Neo lacks, with the values under which gptmesh computes what it does.
NEO_DEFAULTS = {"bias_correction": False, "scale_attention": False, "qkv_bias": False}
