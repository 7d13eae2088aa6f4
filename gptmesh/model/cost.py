"""What a training step costs, from the config alone."""

import collections
import math

from gptmesh.config import Config
from gptmesh.model.weights import WeightSpec, block_name, sublayers, weight_specs

EXPERTS_PER_TOKEN = 2


def flops_per_token(config: Config) -> float:
    """The useful arithmetic of training: none that is recomputed, masked or for frozen weights."""
    assert config.n_vocab is not None
    total: float = (4 if config.lora_rank else 6) * config.n_vocab * config.n_embd
    for block in blocks(config):
        for kind, matrices in block:
            total += sum((6 if m.trainable else 4) * _used_by_a_token(m) for m in matrices)
            total += 12 * config.n_embd * keys_seen(config, kind)
    return total


Block = tuple[tuple[str, tuple[WeightSpec, ...]], ...]


def blocks(config: Config) -> list[Block]:
    """Each block's branches: their kind, and the matrices that tokens are multiplied by."""
    matrices = collections.defaultdict(list)
    for name, spec in weight_specs(config).items():
        if spec.output_axes or name.endswith(("/router", "/lora_a", "/lora_b")):
            matrices[tuple(name.split("/")[:2])].append(spec)
    return [
        tuple(
            (part.kind, tuple(matrices[block_name(config, index), part.name]))
            for part in sublayers(config, index)
        )
        for index in range(config.n_layer)
    ]


def _used_by_a_token(matrix: WeightSpec) -> int:
    return math.prod(EXPERTS_PER_TOKEN if name == "experts" else size for name, size in matrix.dims)


def keys_seen(config: Config, kind: str) -> float:
    """By the average query of a branch. Linear attention's state costs as much as a few keys."""
    if kind not in ("global", "local"):
        return config.head_width if kind == "linear" else 0
    n_ctx = config.n_ctx
    radius = min(config.local_attention_radius, n_ctx) if kind == "local" else n_ctx
    behind = radius - radius**2 / (2 * n_ctx)
    return behind * (2 if config.mlm_training else 1) + config.num_mem_kv


def count_microbatches(config: Config) -> int:
    """The fewest equal parts of a replica's rows that keep to `tokens_per_mb_per_replica`."""
    rows = config.train_batch_size // config.shards("batch")
    most_rows = max(1, (config.tokens_per_mb_per_replica or rows * config.n_ctx) // config.n_ctx)
    return rows // max(n for n in divisors(rows) if n <= most_rows)


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
