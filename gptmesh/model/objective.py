"""The loss of one microbatch, and its gradients."""

import dataclasses
from collections.abc import Sequence

from gptmesh.mesh import ops
from gptmesh.mesh.dimensions import indices
from gptmesh.mesh.random import Noise
from gptmesh.mesh.shim import mtf
from gptmesh.model import gpt
from gptmesh.model.attention import OwnSequence
from gptmesh.model.scope import Scope


def forward_and_backward(
    model: Scope,
    names: Sequence[str],
    key: mtf.Tensor,
    loss_scale: mtf.Tensor,
    weight: mtf.Tensor,
    tokens: mtf.Tensor,
    positions: mtf.Tensor,
    labels: mtf.Tensor,
    row_numbers: mtf.Tensor,
) -> list[mtf.Tensor]:
    """The sum of the tokens' losses, then the gradient for each weight in `names`.

    The gradients are of `weight` times that sum, and `loss_scale` times the balancing loss.
    """
    config = model.config
    balance = loss_scale * (config.moe_params.moe_loss_coef / config.train_batch_size)
    model = dataclasses.replace(model, noise=Noise(key, {"batch": row_numbers}), balance=balance)
    keys = OwnSequence.of(tokens, indices(tokens.mesh, tokens.shape[1]), config)

    def forward() -> list[mtf.Tensor]:
        hidden = gpt.hidden(tokens, positions, keys, model)
        return [hidden, gpt.output_table(model, hidden)]

    ends, operations = tokens.graph.capture_operations(forward)
    head = gpt.head(config)
    objective = ops.Entmax(head) if config.entmax_loss else ops.CrossEntropy(head, config.z_loss)
    total, *seeds = ops.training_loss(
        ends[0], ends[1], labels, weight, objective, config.lora_rank > 0
    )
    return [total, *mtf.gradients(ends, [model.weights[name] for name in names], seeds, operations)]
