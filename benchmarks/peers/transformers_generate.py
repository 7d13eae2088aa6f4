"""Greedy decoding with transformers' `generate` and its key-value cache."""

from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.contender import DECODE_MODEL, NEW_TOKENS, Generate


def decoder(batch: int, folder: Path) -> Generate:
    model = transformers.AutoModelForCausalLM.from_pretrained(DECODE_MODEL).float().eval()
    model.generation_config.eos_token_id = None

    def generate(prompts: np.ndarray) -> np.ndarray:
        tokens = torch.from_numpy(prompts).long()
        with torch.inference_mode():
            whole = model.generate(
                tokens,
                attention_mask=torch.ones_like(tokens),
                max_new_tokens=NEW_TOKENS,
                do_sample=False,
            )
        return whole[:, prompts.shape[1] :].numpy()

    return generate
