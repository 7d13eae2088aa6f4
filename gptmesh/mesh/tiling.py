"""The pieces in which large operations are done. Needs no TensorFlow.

On a processor they fit its cache. On an accelerator each costs several launches, so they are as
large as its memory allows.
"""

import math
from typing import NamedTuple

from gptmesh.config import Config

# Enough tokens for matmuls to run at full speed, and a tile of logits that fits the CPU's cache.
LOSS_CHUNK_TOKENS = 512
LOSS_TILE_IDS = 4096
SCORE_TILE_IDS = 2048

_FLOAT, _GIB = 4, 2**30
_SHARE_FOR_LOGITS = 1 / 32
_SHARE_FOR_WEIGHTS = 2 / 3
_MICROBATCHES_PER_STAGE = 8  # A pipeline is then idle for less than a ninth of the time.
_SCORED_TOKENS = 2**15  # Assumed, as a batch's size is not known when its scoring is built.


class Tiling(NamedTuple):
    memory: int = 0  # The bytes of a device of the `xla` engine; 0 on the other engine.
    cudnn: bool = False  # Whether cuDNN's attention is used where it applies.

    def loss_tokens(self, n_ids: int, least: int = LOSS_CHUNK_TOKENS) -> int:
        """How many tokens' logits are held at once."""
        return max(least, self._most_logits // n_ids)

    def loss_ids(self, n_ids: int) -> int:
        return n_ids if self.memory else LOSS_TILE_IDS

    @property
    def score_ids(self) -> int:
        return max(SCORE_TILE_IDS, self._most_logits // _SCORED_TOKENS)

    def attention_queries(self, length: int) -> int:
        """Smaller blocks skip more of the mask; larger ones multiply faster and compile sooner."""
        most = 1024 if self.memory > 32 * _GIB else 512 if self.memory > 16 * _GIB else 256
        return min(max(length // 8, 64), most)

    def has_room_for_copy(self, weight_bytes: float) -> bool:
        """For one in 16 bits, beside these float32 weights."""
        return 1.5 * weight_bytes <= _SHARE_FOR_WEIGHTS * self.memory

    @property
    def _most_logits(self) -> int:
        return int(self.memory * _SHARE_FOR_LOGITS / _FLOAT)


def has_plain_attention(config: Config) -> bool:
    """Whether each device attends over whole rows of one document, with no dropout or soft cap."""
    is_whole = config.shards("sequence") == config.shards("memory_length") == 1
    return is_whole and not (
        config.mask_documents or config.attn_dropout or config.attention_soft_cap
    )


def suits_cudnn(precision: str, width: int, causal: bool, window: int | None) -> bool:
    """Its attention must also be plain."""
    return precision != "float32" and width % 8 == 0 and width <= 256 and (causal or not window)


def count_microbatches(config: Config) -> int:
    """The fewest equal parts of a replica's rows that keep to `tokens_per_mb_per_replica`."""
    rows = config.train_batch_size // config.shards("batch")
    if config.tokens_per_mb_per_replica:
        most_rows = config.tokens_per_mb_per_replica // config.n_ctx
    elif config.is_on_policy:  # Most rows are empty, and only a whole microbatch can be skipped.
        most_rows = 1
    elif (stages := config.shards("layers")) > 1:
        most_rows = rows // (_MICROBATCHES_PER_STAGE * stages)
    else:
        most_rows = rows
    return rows // max(n for n in divisors(rows) if n <= max(1, most_rows))


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
