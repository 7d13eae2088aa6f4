"""Fine-tuning with transformers, and with PEFT for adapters, in the PyTorch peer's loop."""

from pathlib import Path

import torch
import transformers
from torch.nn import functional

from benchmarks import inputs
from benchmarks.contender import Clock, Shape
from benchmarks.peers import torch_eager

_OUR_LAYERS = {
    "self_attn.q_proj": "attn/q",
    "self_attn.k_proj": "attn/k",
    "self_attn.v_proj": "attn/v",
    "self_attn.o_proj": "attn/o",
    "mlp.gate_proj": "mlp/c_gate",
    "mlp.up_proj": "mlp/c_fc",
    "mlp.down_proj": "mlp/c_proj",
}


def train(shape: Shape, folder: Path, clock: Clock, precision: str = "float32") -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        shape.init_from, dtype=torch.float32, attn_implementation="sdpa"
    )
    if shape.lora_rank:
        model = _with_adapters(model, shape.lora_rank, folder)
    model.train()

    def mean_loss(tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        logits = model(input_ids=tokens, use_cache=False).logits
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    trained = [tensor for tensor in model.parameters() if tensor.requires_grad]
    torch_eager.fit(trained, mean_loss, shape, folder, clock, precision)


def _with_adapters(model: torch.nn.Module, rank: int, folder: Path) -> torch.nn.Module:
    import peft  # Here, so that training all weights does not wait for it.

    # An alpha of the rank is gptmesh's default: a scale of one.
    settings = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=list(_OUR_LAYERS))
    blocks, adapted = model.model.layers, peft.get_peft_model(model, settings)
    initial = inputs.adapter_inputs(folder)
    with torch.no_grad():
        for index, block in enumerate(blocks):
            for theirs, ours in _OUR_LAYERS.items():
                matrix = torch.from_numpy(initial[f"h{index}/{ours}/lora_a"])
                block.get_submodule(theirs).lora_A["default"].weight.copy_(matrix.T)
    return adapted
