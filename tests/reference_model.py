"""The decoder in plain PyTorch, over gptmesh's weight names. It shares no code with the product.

`tests/export/test_hf_import.py` and `test_hf_export.py` hold it to transformers.
"""

import math

import torch

ACTIVATIONS = {
    "gelu": lambda x: x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "gelu_exact": lambda x: x / 2 * (1 + torch.erf(x / math.sqrt(2))),
    "relu": torch.relu,
    "silu": lambda x: x * torch.sigmoid(x),
}


def reference_logits(config, weights: dict[str, torch.Tensor], tokens) -> torch.Tensor:
    """[batch, sequence] ids to [batch, sequence, vocab] logits, in the weights' dtype."""
    tokens = torch.as_tensor(tokens).long()
    length = tokens.shape[1]
    distance = torch.arange(length)[:, None] - torch.arange(length)[None, :]

    def norm(x, name):
        centred = x - x.mean(-1, keepdim=True)
        unit = centred / torch.sqrt(centred.square().mean(-1, keepdim=True) + 1e-5)
        return unit * weights[f"{name}/g"] + weights[f"{name}/b"]

    def project(x, name):
        heads = torch.einsum("bse,ehf->bshf", x, weights[f"{name}/kernel"])
        return heads + weights[f"{name}/bias"] if config.qkv_bias else heads

    def attention(x, name, kind):
        q, k, v = (project(x, f"{name}/{part}") for part in "qkv")
        scores = torch.einsum("bshf,bmhf->bhsm", q, k)
        if config.scale_attention:
            scores = scores / math.sqrt(q.shape[-1])
        reach = config.local_attention_radius if kind == "local" else length
        scores = scores.masked_fill((distance < 0) | (distance >= reach), -math.inf)
        mixed = torch.einsum("bhsm,bmhf->bshf", scores.softmax(-1), v)
        output = torch.einsum("bshf,hfe->bse", mixed, weights[f"{name}/o/kernel"])
        return output + weights[f"{name}/o/bias"]

    def mlp(x, name):
        hidden = x @ weights[f"{name}/c_fc/kernel"] + weights[f"{name}/c_fc/bias"]
        hidden = ACTIVATIONS[config.activation_function](hidden)
        return hidden @ weights[f"{name}/c_proj/kernel"] + weights[f"{name}/c_proj/bias"]

    x = weights["wte"][tokens] + weights["wpe"][:length]
    for index, kind in enumerate(config.layer_attention):
        x = x + attention(norm(x, f"h{index}/norm_1"), f"h{index}/attn", kind)
        x = x + mlp(norm(x, f"h{index}/norm_2"), f"h{index}/mlp")
    return norm(x, "ln_f") @ weights["head" if config.no_weight_tie else "wte"].T
