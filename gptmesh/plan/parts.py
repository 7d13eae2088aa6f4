"""What each part of the model keeps, computes and sends, for one microbatch on one device.

This follows the operations in `mesh/ops`: change the two together.
"""

import dataclasses
from collections.abc import Sequence

from gptmesh.model.cost import EXPERTS_PER_TOKEN, keys_seen
from gptmesh.model.weights import WeightSpec
from gptmesh.plan.work import FLOAT, Slices, Work, all_gather, all_reduce, total

_LOSS_CHUNK, _LOSS_TILE = 512, 4096
_LINEAR_CHUNK = 64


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
    inner = _BRANCHES[kind](on, kind)
    inner += _products(on, [matrix for matrix in matrices if matrix.dims[0][0] != "experts"])
    passes = Work(streamed=2 * on.stream + on.branch)
    return norm(on) + inner + Part(on.stream if on.config.rezero else 0, 0, passes, passes)


def norm(on: Slices) -> Part:
    """Its result is made again for the backward pass."""
    statistics = {"layer_norm": 2, "rezero": 0}.get(on.config.norm_kind, 1)
    once = Work(streamed=on.stream + on.branch)
    once += all_reduce(on.tokens, on.shards("embd")) * statistics
    return Part(on.stream, 3 * on.stream, once, once * 2)


def _products(on: Slices, matrices: Sequence[WeightSpec]) -> Part:
    """A split of a product's inputs costs a sum going forward, and of its outputs going back."""
    forward, backward, input_gradients = Work(), Work(), {}
    for matrix in matrices:
        n_in = len(matrix.dims) - (matrix.output_axes or 1)
        ins, outs, size = matrix.dims[:n_in], matrix.dims[n_in:], on.elements(matrix.dims)
        product = Work(flops=2 * on.tokens * size, streamed=size * FLOAT)
        forward += product + all_reduce(on.tokens * on.elements(outs), on.pieces(ins))
        backward += product * (2 if matrix.trainable else 1)
        # Products of one input add up their gradients before they send them.
        pieces = on.pieces(outs)
        input_gradients[ins, pieces] = all_reduce(on.tokens * on.elements(ins), pieces)
    return Part(0, 0, forward, backward + total(input_gradients.values()))


def _mlp(on: Slices, kind: str) -> Part:
    """Keeps what goes into the activation, and makes what comes out again."""
    hidden = on.tokens * on.size("intermediate_expanded", on.config.mlp_width) * on.itemsize
    kept = hidden * (2 if kind == "gated" else 1)
    once = Work(streamed=2 * (kept + hidden))
    return Part(kept, kept + hidden + 2 * on.stream, once, once * 2.5)


def _experts(on: Slices, _: str) -> Part:
    """If tokens are routed evenly. The backward pass runs the experts again."""
    settings, width = on.config.moe_params, on.config.n_embd
    experts, embd = on.shards("experts"), on.shards("embd")
    rows, x = on.tokens * EXPERTS_PER_TOKEN / experts, on.tokens * width
    weights = 2 * settings.moe_num_experts // experts * width * settings.moe_hidden_size
    inner = rows * (settings.moe_hidden_size + width) * FLOAT
    run = Work(flops=4 * rows * width * settings.moe_hidden_size, streamed=4 * inner)
    run += Work(streamed=weights * FLOAT)
    sums = all_reduce(x / embd, experts) + all_gather(x, embd)
    gates = on.tokens * settings.moe_num_experts
    routing = all_gather(gates * on.shards("sequence"), on.shards("sequence"))
    forward = run + sums + routing + all_gather(weights / 2, embd) * 2
    backward = run * 3 + sums + routing + all_gather(gates, experts)
    kept = x * on.itemsize + (2 * gates + weights * (embd > 1)) * FLOAT
    return Part(kept, 3 * inner + weights * FLOAT, forward, backward)


def _heads(on: Slices) -> tuple[int, int, Part]:
    """The elements of a device's queries and of its keys, and what any attention does with them."""
    config, features = on.config, on.shards("features_per_head")
    q, k = (
        on.tokens * on.size("heads", heads) * config.head_width
        for heads in (config.n_head, config.kv_heads)
    )
    passes = Work(streamed=2 * (q + 2 * k) * on.itemsize) + all_gather(q, features)
    kept = (q + (q + k) * config.qk_norm + q * bool(config.num_mem_kv)) * on.itemsize
    return q, k, Part(kept, 0, passes + all_gather(k, features) * 2, passes)


def _softmax_attention(on: Slices, kind: str) -> Part:
    config, sequence, memory = on.config, on.shards("sequence"), on.shards("memory_length")
    q, own_k, common = _heads(on)
    k, queries, keys = own_k * sequence / memory, q / config.head_width, config.n_ctx / memory
    block = min(256, max(config.n_ctx // 8, 64), on.tokens // on.rows)
    # Where a split slice lies is known only at run time, so no masked block is skipped.
    seen = min(keys, keys_seen(config, kind) + block / 2) if sequence * memory == 1 else keys
    product, passes = Work(flops=2 * q * seen), Work(streamed=2 * queries * seen * FLOAT)
    forward = product * 2 + passes + all_gather(own_k * sequence, sequence) * 2
    forward += all_reduce(q, memory) + all_reduce(queries, memory) * 2
    backward = product * 5 + passes * 2 + all_reduce(q, memory)
    backward += (all_reduce(k, sequence) + all_gather(k * memory, memory)) * 2
    scores = on.rows * on.size("heads", config.n_head) * block * keys * FLOAT
    scratch = 2 * (q + 2 * k) * on.itemsize + 3 * scores + on.stream
    return common + Part((q + 2 * k) * on.itemsize, scratch, forward, backward)


def _linear_attention(on: Slices, _: str) -> Part:
    """Every device runs the whole sequence, and runs it again for the backward pass."""
    sequence, width = on.shards("sequence"), on.config.head_width
    own_q, own_k, common = _heads(on)
    q, k = own_q * sequence, own_k * sequence
    inner = q * (6 + (_LINEAR_CHUNK + width**2 / _LINEAR_CHUNK) / width) * FLOAT
    run = Work(flops=4 * q * (_LINEAR_CHUNK + width), streamed=2 * inner)
    forward = run + all_gather(q, sequence) + all_gather(k, sequence) * 2
    backward = run * 3 + all_gather(q, sequence)
    return common + Part((q + 2 * k) * on.itemsize, 2 * inner, forward, backward)


_BRANCHES = {
    "global": _softmax_attention,
    "local": _softmax_attention,
    "linear": _linear_attention,
    "plain": _mlp,
    "gated": _mlp,
    "experts": _experts,
}


def embedding(on: Slices) -> Part:
    lookup, size = Work(streamed=3 * on.stream), on.tokens * on.embd
    sums = all_reduce(size, on.shards("vocab"))
    if on.config.position_kind == "learned":
        sums += all_reduce(size, on.shards("embed_sequence"))
    return Part(0, 0, lookup + sums, lookup)


def loss(on: Slices) -> Part:
    """It goes by chunks of tokens, and makes its gradients in the same pass."""
    chunks, tiles = -(-on.tokens // _LOSS_CHUNK), -(-on.vocab // _LOSS_TILE)
    logits, table = on.tokens * on.vocab, on.vocab * on.embd * FLOAT
    products = 2 if on.config.lora_rank else 3
    work = Work(
        flops=products * 2 * logits * on.embd,
        streamed=6 * logits * on.itemsize + products * table * chunks,
    )
    by_chunk = all_reduce(logits / chunks / tiles, on.shards("embd")) * tiles
    by_chunk += all_reduce(1.5 * on.tokens / chunks, on.shards("vocab")) * 2
    work += by_chunk * chunks + all_reduce(on.tokens * on.embd, on.shards("vocab"))
    # The table's gradient is made in tiles, which are joined once the logits are gone.
    largest = max(logits / chunks * on.itemsize, 0 if on.config.lora_rank else table)
    return Part(0, largest + 3 * on.branch, work)
