"""The fused operations that a transformer is made of. Each stays right under any legal layout."""

# ruff: noqa: F401
from gptmesh.mesh.dimensions import alias
from gptmesh.mesh.random import Dropout
from gptmesh.mesh.recompute import Branch, recompute, reversible
from gptmesh.mesh.relay import relay
from gptmesh.ops.activations import activation
from gptmesh.ops.attention import (
    Attended,
    attend_to_learned_keys,
    attention,
    for_each_query_head,
    number_documents,
)
from gptmesh.ops.cache import cached_attention, extend_cache
from gptmesh.ops.convolution import convolve, convolve_from
from gptmesh.ops.custom import cached_custom_attention, custom_attention, custom_layer, custom_loss
from gptmesh.ops.delta_rule import DeltaHeads, DeltaWeights, delta_rule, delta_rule_from
from gptmesh.ops.dense import dense, project
from gptmesh.ops.distillation import Distilling, ReverseKL, distillation_loss
from gptmesh.ops.embedding import divide, lookup
from gptmesh.ops.experts import experts, route
from gptmesh.ops.functions import compute, over_sequences, sums_and_factors
from gptmesh.ops.heads import (
    Angles,
    angles,
    as_heads,
    from_heads,
    heads_first,
    join_heads,
    rotate,
    split_heads,
)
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
from gptmesh.ops.scores import token_scores
from gptmesh.ops.sequences import split_sequences, whole_sequences
from gptmesh.ops.shapes import ones, unstack
from gptmesh.ops.token_rows import changed_table, one_hot
from gptmesh.runtime import sizes
