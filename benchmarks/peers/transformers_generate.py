"""Greedy decoding with transformers' `generate` and its key-value cache."""

import numpy as np
import torch
import transformers

from benchmarks.contender import Generate


def decoder(name: str, weight_dtype: str) -> Generate:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=getattr(torch, weight_dtype), attn_implementation="sdpa"
    ).eval()
    model.generation_config.eos_token_id = None

    def generate(prompts: np.ndarray, count: int) -> np.ndarray:
        tokens = torch.from_numpy(prompts).long()
        with torch.inference_mode():
            whole = model.generate(
                tokens,
                attention_mask=torch.ones_like(tokens),
                max_new_tokens=count,
                do_sample=False,
            )
        return whole[:, prompts.shape[1] :].numpy()

    return generate
