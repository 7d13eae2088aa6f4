"""PyTorch, with fused attention, fused AdamW and clipping over all tensors at once."""

from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch.nn import functional

from benchmarks import contender, inputs
from benchmarks.contender import Clock, Shape

Weights = dict[str, torch.Tensor]
Loss = Callable[[Weights, torch.Tensor, torch.Tensor, Shape], torch.Tensor]
BatchLoss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def mean_loss(
    weights: Weights, tokens: torch.Tensor, labels: torch.Tensor, shape: Shape
) -> torch.Tensor:
    def norm(x: torch.Tensor, name: str) -> torch.Tensor:
        gain, bias = weights[f"{name}/g"], weights[f"{name}/b"]
        return functional.layer_norm(x, gain.shape, gain, bias, contender.NORM_EPSILON)

    def dense(x: torch.Tensor, name: str) -> torch.Tensor:
        return functional.linear(x, weights[f"{name}/kernel"], weights[f"{name}/bias"])

    def attention(x: torch.Tensor, name: str) -> torch.Tensor:
        q, k, v = (
            part.unflatten(-1, (shape.n_head, -1)).transpose(1, 2)
            for part in dense(x, f"{name}/qkv").chunk(3, dim=-1)
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return dense(mixed.transpose(1, 2).flatten(2), f"{name}/o")

    def mlp(x: torch.Tensor, name: str) -> torch.Tensor:
        hidden = functional.gelu(dense(x, f"{name}/c_fc"), approximate="tanh")
        return dense(hidden, f"{name}/c_proj")

    x = functional.embedding(tokens, weights["wte"]) + weights["wpe"]
    for index in range(shape.n_layer):
        x = x + attention(norm(x, f"h{index}/norm_1"), f"h{index}/attn")
        x = x + mlp(norm(x, f"h{index}/norm_2"), f"h{index}/mlp")
    logits = functional.linear(norm(x, "ln_f"), weights["wte"])
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def train(
    shape: Shape, folder: Path, clock: Clock, precision: str = "float32", loss_of: Loss = mean_loss
) -> None:
    weights = _load_weights(folder)
    tensors = list(weights.values())
    fit(tensors, lambda x, y: loss_of(weights, x, y, shape), shape, folder, clock, precision)


def fit(
    tensors: list[torch.Tensor],
    loss_of: BatchLoss,
    shape: Shape,
    folder: Path,
    clock: Clock,
    precision: str,
) -> None:
    optimizer = torch.optim.AdamW(
        [
            {"params": [tensor for tensor in tensors if tensor.ndim > 1]},
            {"params": [tensor for tensor in tensors if tensor.ndim == 1], "weight_decay": 0.0},
        ],
        lr=shape.learning_rate,
        betas=contender.BETAS,
        eps=contender.EPSILON,
        weight_decay=contender.WEIGHT_DECAY,
        fused=True,
    )
    for tokens, labels in _batches(folder):
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            loss = loss_of(tokens, labels)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(tensors, contender.CLIP_NORM, foreach=True)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        if not clock.step(loss.item()):
            return


def score(shape: Shape, folder: Path, clock: Clock, loss_of: Loss = mean_loss) -> None:
    weights = _load_weights(folder)
    with torch.inference_mode():
        for tokens, labels in _batches(folder):
            if not clock.step(loss_of(weights, tokens, labels, shape).item()):
                return


def _load_weights(folder: Path) -> Weights:
    weights = {}
    for name, array in inputs.peer_weights(folder):
        tensor = torch.from_numpy(array.T if name.endswith("/kernel") else array)
        # A copy has `nn.Linear`'s order and the alignment of PyTorch's own allocator.
        weights[name] = torch.nn.Parameter(tensor.clone(memory_format=torch.contiguous_format))
    return weights


def _batches(folder: Path) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    for tokens, labels in inputs.batches(folder):
        yield torch.from_numpy(tokens).long(), torch.from_numpy(labels).long()
