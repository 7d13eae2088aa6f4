"""The fused operations that a transformer is made of. Each stays right under any legal layout."""

from gptmesh.mesh.ops.attention import attention, split_heads
from gptmesh.mesh.ops.cache import cached_attention, fill_cache, last_position
from gptmesh.mesh.ops.dense import dense, project
from gptmesh.mesh.ops.embedding import lookup
from gptmesh.mesh.ops.loss import cross_entropy
from gptmesh.mesh.ops.norm import layer_norm
from gptmesh.mesh.ops.pointwise import activate, add_branch, drop
from gptmesh.mesh.ops.scores import token_scores

__all__ = [
    "activate",
    "add_branch",
    "attention",
    "cached_attention",
    "cross_entropy",
    "dense",
    "drop",
    "fill_cache",
    "last_position",
    "layer_norm",
    "lookup",
    "project",
    "split_heads",
    "token_scores",
]
