"""The fused operations that a transformer is made of. Each stays right under any legal layout."""

from gptmesh.mesh.recompute import Branch, recompute, reversible
from gptmesh.mesh.shim import mtf
from gptmesh.ops.activations import activation
from gptmesh.ops.attention import Attended, attend_to_memory, attention, number_documents
from gptmesh.ops.cache import (
    Cache,
    Ring,
    cached_attention,
    cached_linear_attention,
    fill_cache,
    last_position,
)
from gptmesh.ops.custom import cached_custom_attention, custom_attention, custom_layer, custom_loss
from gptmesh.ops.dense import dense, project
from gptmesh.ops.distillation import Distilling, distillation_loss
from gptmesh.ops.embedding import divide, lookup
from gptmesh.ops.experts import experts, route
from gptmesh.ops.heads import Angles, angles, as_heads, from_heads, join_heads, rotate, split_heads
from gptmesh.ops.linear_attention import linear_attention
from gptmesh.ops.logits import CrossEntropy, Entmax, Head
from gptmesh.ops.loss import Loss, training_loss
from gptmesh.ops.norm import norm
from gptmesh.ops.pointwise import (
    NativeActivation,
    activate,
    add_bias,
    amplify,
    cast,
    drop,
    gate,
    scale,
)
from gptmesh.ops.preferences import compare_pairs, pair_starts, preferences
from gptmesh.ops.scores import token_scores
from gptmesh.ops.token_rows import changed_table, one_hot

gradients = mtf.gradients

__all__ = [
    "Angles",
    "Attended",
    "Branch",
    "Cache",
    "CrossEntropy",
    "Distilling",
    "Entmax",
    "Head",
    "Loss",
    "NativeActivation",
    "Ring",
    "activate",
    "activation",
    "add_bias",
    "amplify",
    "angles",
    "as_heads",
    "attend_to_memory",
    "attention",
    "cached_attention",
    "cached_custom_attention",
    "cached_linear_attention",
    "cast",
    "changed_table",
    "compare_pairs",
    "custom_attention",
    "custom_layer",
    "custom_loss",
    "dense",
    "distillation_loss",
    "divide",
    "drop",
    "experts",
    "fill_cache",
    "from_heads",
    "gate",
    "gradients",
    "join_heads",
    "last_position",
    "linear_attention",
    "lookup",
    "norm",
    "number_documents",
    "one_hot",
    "pair_starts",
    "preferences",
    "project",
    "recompute",
    "reversible",
    "rotate",
    "route",
    "scale",
    "split_heads",
    "token_scores",
    "training_loss",
]
