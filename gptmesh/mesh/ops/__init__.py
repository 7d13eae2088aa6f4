"""The fused operations that a transformer is made of. Each stays right under any legal layout."""

from gptmesh.mesh.ops.attention import Attended, attend_to_memory, attention
from gptmesh.mesh.ops.cache import (
    Ring,
    cached_attention,
    cached_linear_attention,
    fill_cache,
    last_position,
)
from gptmesh.mesh.ops.dense import dense, project
from gptmesh.mesh.ops.documents import number_documents
from gptmesh.mesh.ops.embedding import lookup
from gptmesh.mesh.ops.experts import experts, route
from gptmesh.mesh.ops.heads import Angles, angles, as_heads, rotate
from gptmesh.mesh.ops.linear_attention import linear_attention
from gptmesh.mesh.ops.loss import training_loss
from gptmesh.mesh.ops.norm import norm
from gptmesh.mesh.ops.objectives import CrossEntropy, Entmax, Head
from gptmesh.mesh.ops.pointwise import (
    NativeActivation,
    activate,
    add_bias,
    amplify,
    cast,
    drop,
    gate,
)
from gptmesh.mesh.ops.scores import token_scores

__all__ = [
    "Angles",
    "Attended",
    "CrossEntropy",
    "Entmax",
    "Head",
    "NativeActivation",
    "Ring",
    "activate",
    "add_bias",
    "amplify",
    "angles",
    "as_heads",
    "attend_to_memory",
    "attention",
    "cached_attention",
    "cached_linear_attention",
    "cast",
    "dense",
    "drop",
    "experts",
    "fill_cache",
    "gate",
    "last_position",
    "linear_attention",
    "lookup",
    "norm",
    "number_documents",
    "project",
    "rotate",
    "route",
    "token_scores",
    "training_loss",
]
