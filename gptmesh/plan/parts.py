"""What each part of the model keeps, computes and sends, for one microbatch on one device.

This follows the operations in `mesh/ops`: change the two together.
"""

import dataclasses
from collections.abc import Sequence

from gptmesh.model.cost import EXPERTS_PER_TOKEN, keys_seen
from gptmesh.model.weights import NamedShape, WeightSpec
from gptmesh.plan.work import FLOAT, Slices, Work, all_gather, all_reduce, total

_LOGITS_AT_ONCE = 2**22
_QUERIES_AT_ONCE = 256


@dataclasses.dataclass(frozen=True)
class Part:
    kept: float = 0  # Bytes, from the forward pass to the backward one.
    scratch: float = 0  # Bytes, while its own backward pass runs.
    forward: Work = dataclasses.field(default_factory=Work)
    backward: Work = dataclasses.field(default_factory=Work)

    def __add__(self, other: "Part") -> "Part":
        """One after the other."""
        return Part(
            self.kept + other.kept,
            max(self.scratch, other.scratch),
            self.forward + other.forward,
            self.backward + other.backward,
        )


def branch(on: Slices, kind: str, matrices: Sequence[WeightSpec]) -> Part:
    """A norm, then attention or an MLP, then the addition to the stream."""
    inner = _BRANCHES[kind](on, kind) + _products(on, matrices)
    gained = on.branch if on.config.rezero else 0
    passes = Work(streamed=2 * on.stream + on.branch)
    return norm(on) + inner + Part(gained, 0, passes, passes)


def norm(on: Slices) -> Part:
    """Its result is made again for the backward pass."""
    statistics = {"layer_norm": 2, "rezero": 0}.get(on.config.norm_kind, 1)
    once = Work(streamed=on.stream + on.branch)
    once += all_reduce(on.tokens * FLOAT, on.shards("embd")) * statistics
    return Part(on.stream, 3 * on.stream, once, once * 2)


def _sides(matrix: WeightSpec) -> tuple[NamedShape, NamedShape]:
    dims = tuple(dim for dim in matrix.dims if dim[0] != "experts")
    n_in = len(dims) - (matrix.output_axes or 1)
    return dims[:n_in], dims[n_in:]


def _products(on: Slices, matrices: Sequence[WeightSpec]) -> Part:
    """A split of a product's inputs costs a sum going forward, and of its outputs going back."""
    forward, backward, input_gradients = Work(), Work(), {}
    for matrix in matrices:
        ins, outs = _sides(matrix)
        rows = _expert_rows(on) if matrix.dims[0][0] == "experts" else on.tokens
        product = Work(
            flops=2 * rows * on.elements(ins + outs), streamed=on.elements(matrix.dims) * FLOAT
        )
        forward += product + all_reduce(rows * on.elements(outs) * on.itemsize, on.pieces(ins))
        backward += product * (2 if matrix.trainable else 1)
        # Products of one input add up their gradients before they send them.
        size = rows * on.elements(ins) * on.itemsize
        input_gradients[ins, on.pieces(outs)] = all_reduce(size, on.pieces(outs))
    return Part(0, 0, forward, backward + total(input_gradients.values()))


def _hidden_layer(on: Slices, size: float, gated: bool) -> Part:
    """Keeps what goes into the activation, and makes what comes out again."""
    kept = size * (2 if gated else 1)
    once = Work(streamed=2 * (kept + size))
    return Part(kept, kept + size + 2 * on.stream, once, once * 2.5)


def _mlp(on: Slices, _: str) -> Part:
    width = on.size("intermediate_expanded", on.config.mlp_width)
    return _hidden_layer(on, on.tokens * width * on.itemsize, on.config.mlp_glu)


def _expert_rows(on: Slices) -> float:
    """If tokens are routed evenly."""
    return on.tokens * EXPERTS_PER_TOKEN / on.shards("experts")


def _experts(on: Slices, _: str) -> Part:
    hidden = _expert_rows(on) * on.config.moe_params.moe_hidden_size * on.itemsize
    routed = _expert_rows(on) * on.embd * on.itemsize
    combined = all_reduce(on.branch, on.shards("experts")) + Work(streamed=4 * routed)
    return _hidden_layer(on, hidden, gated=False) + Part(2 * routed, 0, combined, combined)


def _attention(on: Slices, kind: str) -> Part:
    config = on.config
    heads = on.size("heads", config.n_head)
    keys = on.size("memory_length", config.n_ctx)
    head_bytes = config.head_width * on.itemsize
    q = on.tokens * heads * head_bytes
    k = on.rows * keys * on.size("heads", config.kv_heads) * head_bytes
    own_k = k * on.shards("memory_length") / on.shards("sequence")
    # Where a split slice lies is known only at run time, so no masked block is skipped.
    skips = kind == "linear" or on.shards("sequence", "memory_length") == 1
    scores = on.tokens * heads * (keys_seen(config, kind) if skips else keys)
    product = Work(flops=2 * scores * config.head_width)
    passes = Work(streamed=2 * scores * FLOAT + 2 * (q + 2 * k))

    features, sequence, memory = map(on.shards, ("features_per_head", "sequence", "memory_length"))
    forward = product * 2 + passes + all_gather(q, features) + all_gather(own_k, features) * 2
    forward += all_gather(own_k * sequence, sequence) * 2
    forward += all_reduce(q * FLOAT / on.itemsize, memory)
    forward += all_reduce(on.tokens * heads * FLOAT, memory) * 2
    backward = product * 5 + passes * 2 + all_gather(q, features) + all_reduce(q, memory)
    backward += (all_reduce(k, sequence) + all_gather(k * memory, memory)) * 2

    block = min(_QUERIES_AT_ONCE, max(config.n_ctx // 8, 64), on.tokens // on.rows)
    block_of_scores = on.rows * heads * block * (config.head_width if kind == "linear" else keys)
    before_norms = q + own_k if config.qk_norm else 0
    scratch = 2 * (q + 2 * k) + 3 * block_of_scores * FLOAT + on.stream
    return Part(2 * q + 2 * k + before_norms, scratch, forward, backward)


_BRANCHES = {
    "global": _attention,
    "local": _attention,
    "linear": _attention,
    "mlp": _mlp,
    "experts": _experts,
}


def embedding(on: Slices) -> Part:
    lookup = Work(streamed=3 * on.stream)
    sums = all_reduce(on.stream, on.shards("vocab"))
    if on.config.position_kind == "learned":
        sums += all_reduce(on.stream, on.shards("embed_sequence"))
    return Part(0, 0, lookup + sums, lookup)


def loss(on: Slices) -> Part:
    """It goes by chunks of tokens, and makes its gradients in the same pass."""
    config = on.config
    assert config.n_vocab is not None
    vocab = on.size("vocab", config.n_vocab)
    chunks = -(-on.tokens // max(256, _LOGITS_AT_ONCE // vocab))
    logits, table = on.tokens * vocab * on.itemsize, vocab * on.embd * FLOAT
    products = 2 if config.lora_rank else 3
    work = Work(
        flops=products * 2 * on.tokens * vocab * on.embd,
        streamed=8 * logits + (products + 2) * table * chunks,
    )
    by_chunk = all_reduce(logits / chunks, on.shards("embd"))
    by_chunk += all_reduce(1.5 * on.tokens / chunks * FLOAT, on.shards("vocab")) * 2
    work += by_chunk * chunks + all_reduce(on.branch, on.shards("vocab"))
    # Each chunk's share of the table's gradient is added to the sum so far.
    share = table if chunks > 1 and not config.lora_rank else 0
    return Part(0, 2 * logits / chunks + share + 3 * on.branch, work)
