"""What each kind of layer keeps, computes and sends in training, for one microbatch on one device.

A layer with no entry here costs what its sublayers do. `tests/plan/test_estimate.py` holds these
against the graph that training really builds.
"""

import collections
import dataclasses
import functools

from gptmesh.config import Config
from gptmesh.mesh.tiling import suits_cudnn
from gptmesh.model.decoder import Decoder, decoder_of
from gptmesh.model.layers.attention import Attention, Mixer
from gptmesh.model.layers.base import Layer, WeightSpec
from gptmesh.model.layers.block_embeddings import BlockEmbeddings, EmbeddingGate
from gptmesh.model.layers.blocks import Branch
from gptmesh.model.layers.custom import CustomLayer
from gptmesh.model.layers.linear import Matrix
from gptmesh.model.layers.mlps import Experts, Mlp
from gptmesh.model.layers.norms import Cast, HeadNorm, Norm
from gptmesh.model.layers.positions import Embedding, LearnedPositions
from gptmesh.model.layers.softmax import CachingMixer, CustomMixer, SoftmaxMixer
from gptmesh.model.mixers.conv import Convolution, GatedConvolution
from gptmesh.model.mixers.deltanet import DeltaNet, DeltaRule
from gptmesh.model.objective import Objective
from gptmesh.plan import mixer_costs
from gptmesh.plan.cost import FLOAT, Cost, Slices, Work, names

_CHUNK = 64  # Assumed of a mixer whose state has a fixed size.
_CUDNN_SPEED = 0.6  # Assumed of its attention, as a share of a matmul's.


def flops_per_token(config: Config) -> float:
    """The useful arithmetic of training: none that is recomputed, masked or for frozen weights."""
    decoder = decoder_of(config)
    head = (4 if decoder.has_frozen_table else 6) * decoder.output_table.spec.size
    return head + sum(_own_flops(layer, config.n_ctx) for _, layer in decoder.find(Layer))


def _own_flops(layer: Layer, n_ctx: int) -> float:
    def of_matrix(spec: WeightSpec) -> int:  # One matmul forward, and one or two backward.
        return (6 if spec.trainable else 4) * spec.size

    match layer:
        case Matrix():
            return of_matrix(layer.spec)
        case Experts():
            return sum(of_matrix(x.spec) * layer.top_k // x.spec.shape[0] for x in layer.matrices)
        case CustomLayer():
            return sum(of_matrix(x.spec) for x in layer.weights if x.spec.output_axes)
        case DeltaRule():
            return mixer_costs.delta_rule_flops(layer)
        case Mixer():
            return 12 * layer.n_heads * layer.width * _keys_seen(layer, n_ctx)
    return 0


def _keys_seen(mixer: Mixer, n_ctx: int) -> float:
    """By the average query. A state of a fixed size costs as much as `width` keys."""
    if not isinstance(mixer, SoftmaxMixer):
        return n_ctx / 2 if isinstance(mixer, CachingMixer) else mixer.width
    window = min(mixer.window or n_ctx, n_ctx)
    learned = mixer.learned[0].spec.shape[1] if mixer.learned else 0
    return (window - window**2 / (2 * n_ctx)) * (1 if mixer.causal else 2) + learned


def blocks_cost(decoder: Decoder, on: Slices, recomputes: bool) -> Cost:
    again, whole = recomputes or decoder.reversible, Cost()
    distinct: collections.Counter[Layer] = collections.Counter()
    for run in decoder.runs:
        for index in run.first_pass:
            distinct[decoder.block_kinds[index]] += run.passes
    for block, count in distinct.items():
        one = cost(block, on)
        whole += Cost(
            count * (on.stream if again else one.kept),
            one.scratch + one.kept * again,
            one.forward * count,
            (one.backward + one.forward * again) * count,
        )
    # Reversible blocks keep the last two streams, and carry a gradient for each.
    return dataclasses.replace(whole, kept=4 * on.stream) if decoder.reversible else whole


def ends_costs(decoder: Decoder, on: Slices) -> tuple[Cost, Cost]:
    """Of the layers before the blocks, and of those after them."""

    def of(*layers: Layer | None) -> Cost:
        return sum((cost(layer, on) for layer in layers if layer), Cost())

    return of(decoder.embedding, decoder.block_embeddings), of(decoder.final_norm)


def reference_costs(decoder: Decoder, on: Slices) -> tuple[Cost, Cost, Cost]:
    """Of a second model's embedding, blocks and logits. It has no backward pass to keep for."""
    blocks = blocks_cost(decoder, on, recomputes=True)
    embedding, norm = ends_costs(decoder, on)
    logits = Work(flops=2 * on.tokens * on.vocab * on.embd)
    return (
        Cost(forward=embedding.forward),
        Cost(0, blocks.scratch, blocks.forward),
        Cost(on.branch, 0, norm.forward + logits),
    )


def loss_cost(objective: Objective, decoder: Decoder, on: Slices) -> Cost:
    """The loss goes by chunks of tokens, and makes its gradients in the same pass."""
    scoring = Work(flops=objective.n_scoring_passes * 2 * on.tokens * on.vocab * on.embd)
    if objective.needs_whole_logits:
        spec = decoder.output_table.spec
        logits = min(on.tokens, on.tiling.loss_tokens(spec.shape[0])) * spec.shape[0] * FLOAT
        work = Work(flops=6 * on.tokens * spec.size) + scoring
        work += on.all_gather(spec.size * FLOAT, "vocab", "embd")
        return Cost(0, 4 * logits + 3 * spec.size * FLOAT, work)
    trainable = not decoder.has_frozen_table
    chunks = -(-on.tokens // on.tiling.loss_tokens(on.vocab))
    tiles = -(-on.vocab // on.tiling.loss_ids(on.vocab))
    logits, table, matmuls = on.tokens * on.vocab, on.vocab * on.embd * FLOAT, 2 + trainable
    work = Work(matmuls * 2 * logits * on.embd, 6 * logits * on.itemsize + matmuls * table * chunks)
    by_chunk = on.sum_activations(logits / chunks / tiles, "embd") * tiles
    by_chunk += on.all_reduce(1.5 * on.tokens / chunks * FLOAT, "vocab") * 2
    if objective.config.entmax_loss:  # Three sums for each of Newton's ten steps.
        by_chunk += on.all_reduce(3 * on.tokens / chunks * FLOAT, "vocab") * 10
    work += by_chunk * chunks + on.sum_activations(on.tokens * on.embd, "vocab") + scoring
    # The table's gradient is made in tiles, which are joined once the logits are gone.
    largest = max(logits / chunks * on.itemsize, table * trainable)
    if not on.hardware.is_cpu:  # A chunk's logits and their gradient; the table's cast and its own.
        largest = (2 * logits / chunks + table / FLOAT * (1 + trainable)) * on.itemsize
    largest += table * bool(trainable and decoder.output_table.change)  # The table plus its change.
    return Cost(0, largest + 3 * on.branch, work)


def cost(layer: Layer, on: Slices) -> Cost:
    """With its sublayers."""
    children = () if isinstance(layer, HeadNorm | BlockEmbeddings) else layer.children()
    return sum((cost(child, on) for child in children), _own_cost(layer, on))


@functools.singledispatch
def _own_cost(layer: Layer, on: Slices) -> Cost:
    return Cost()


_own_cost.register(DeltaNet, mixer_costs.projections_cost)
_own_cost.register(GatedConvolution, mixer_costs.projections_cost)
_own_cost.register(Convolution, mixer_costs.convolution_cost)
_own_cost.register(DeltaRule, mixer_costs.delta_rule_cost)


@_own_cost.register
def _embedding(layer: Embedding, on: Slices) -> Cost:
    lookup = Work(streamed=3 * on.stream)
    return Cost(0, 0, lookup + on.all_reduce(on.stream, "vocab"), lookup)


@_own_cost.register
def _block_embeddings(layer: BlockEmbeddings, on: Slices) -> Cost:
    """Keeps its norm's input and its results, whatever the blocks recompute."""
    size = on.tokens * on.elements(layer.projection.kernel.outputs)
    passes = Work(streamed=8 * size * FLOAT)
    lookup = on.all_reduce(size * FLOAT, "vocab")
    own = Cost(2 * size * on.itemsize, 3 * size * FLOAT, passes + lookup, passes)
    return own + cost(layer.projection, on)


@_own_cost.register
def _embedding_gate(layer: EmbeddingGate, on: Slices) -> Cost:
    gates = on.tokens * on.elements(layer.gate.kernel.outputs) * on.itemsize
    return Cost(gates, 0, Work(streamed=3 * gates), Work(streamed=5 * gates))


@_own_cost.register
def _positions(layer: LearnedPositions, on: Slices) -> Cost:
    return Cost(forward=on.all_reduce(on.stream, "embed_sequence"))


@_own_cost.register
def _branch(layer: Branch, on: Slices) -> Cost:
    # Matmuls of one input add up their gradients before they all-reduce them.
    shared = {(m.inputs, on.shards(*names(m.outputs))): m for _, m in layer.body.find(Matrix)}
    sums = Work()
    for matrix in shared.values():
        sums += on.sum_activations(on.tokens * on.elements(matrix.inputs), *names(matrix.outputs))
    passes = Work(streamed=2 * on.stream + on.branch)
    kept = on.stream if layer.gain else 0
    if type(layer.body) not in _own_cost.registry:
        # A new kind of layer is taken to keep what each of its matmuls gives.
        outputs = (on.elements(m.outputs) for _, m in layer.body.find(Matrix))
        kept += on.tokens * sum(outputs) * on.itemsize
    return Cost(kept, 0, passes, passes + sums)


@_own_cost.register
def _matrix(layer: Matrix, on: Slices) -> Cost:
    """Split inputs cost an all-reduce here. `_branch` counts the one for split outputs."""
    size = on.elements(layer.spec.dims)
    matmul = Work(flops=2 * on.tokens * size, streamed=size * FLOAT)
    sums = on.sum_activations(on.tokens * on.elements(layer.outputs), *names(layer.inputs))
    return Cost(0, 0, matmul + sums, matmul * (2 if layer.spec.trainable else 1))


@_own_cost.register(Norm)
@_own_cost.register(Cast)
def _norm(layer: Norm | Cast, on: Slices) -> Cost:
    """The result is not kept, but made again for the backward pass."""
    if isinstance(layer, Cast) and layer.norm:
        return Cost()
    n_statistics = 1 + layer.centred if isinstance(layer, Norm) else 0
    once = Work(streamed=on.stream + on.branch)
    once += on.all_reduce(on.tokens * FLOAT, "embd") * n_statistics
    return Cost(on.stream, 3 * on.stream, once, once * 2)


@_own_cost.register
def _head_norm(layer: HeadNorm, on: Slices) -> Cost:
    sums = on.all_reduce(on.tokens * FLOAT, "heads") * layer.across_heads
    kept = on.tokens * on.size("heads", layer.n_heads) * layer.width * on.itemsize
    return Cost(kept, 0, sums, sums * 2)


@_own_cost.register
def _mlp(layer: Mlp, on: Slices) -> Cost:
    """Keeps what goes into the activation, and makes what comes out again."""
    hidden = on.tokens * on.elements(layer.up.kernel.outputs) * on.itemsize
    kept = hidden * (2 if layer.gate else 1)
    once = Work(streamed=2 * (kept + hidden))
    return Cost(kept, kept + hidden + 2 * on.stream, once, once * 2.5)


@_own_cost.register
def _experts(layer: Experts, on: Slices) -> Cost:
    """If tokens are routed evenly. The backward pass runs the experts again."""
    (count, width, hidden), n_matrices = layer.matrices[0].spec.shape, len(layer.matrices)
    experts, embd_shards, sequence = map(on.shards, ("experts", "embd", "sequence"))
    rows, x, gates = on.tokens * layer.top_k / experts, on.tokens * width, on.tokens * count
    matrix = count // experts * width * hidden
    weights, inner = n_matrices * matrix, rows * ((n_matrices - 1) * hidden + width) * FLOAT
    run = Work(flops=2 * n_matrices * rows * width * hidden, streamed=4 * inner + weights * FLOAT)
    sums = on.sum_activations(x / embd_shards, "experts") + on.all_gather(x * on.itemsize, "embd")
    routing = on.all_gather(gates * sequence * FLOAT, "sequence")
    forward = run + sums + routing + on.all_gather(matrix * FLOAT, "embd") * n_matrices
    backward = run * 3 + sums + routing + on.all_gather(gates * FLOAT, "experts")
    kept = x * on.itemsize + (2 * gates + weights * (embd_shards > 1)) * FLOAT
    return Cost(kept, 3 * inner + weights * FLOAT, forward, backward)


@_own_cost.register
def _custom_layer(layer: CustomLayer, on: Slices) -> Cost:
    """As if each token met each matrix once. The backward pass runs the function again."""
    matrices = [weight.spec for weight in layer.weights if weight.spec.output_axes]
    x = on.tokens * on.config.n_embd
    inner = (x + on.tokens * sum(spec.shape[-1] for spec in matrices)) * FLOAT
    run = Work(flops=2 * on.tokens * sum(spec.size for spec in matrices), streamed=2 * inner)
    gather = on.all_gather(x * on.itemsize, "embd")
    return Cost(x * FLOAT, 2 * inner, run + gather, run * 3 + gather)


def _elements(mixer: Mixer, on: Slices) -> tuple[int, int]:
    """Of a device's queries, and of its keys."""
    q, k = (on.tokens * on.size("heads", n) for n in (mixer.n_heads, mixer.n_kv_heads))
    return q * mixer.width, k * mixer.width


@_own_cost.register
def _attention(layer: Attention, on: Slices) -> Cost:
    q, k = (elements * on.itemsize for elements in _elements(layer.mixer, on))
    k *= layer.kv_source is None
    gates = on.tokens * on.elements(layer.gate.kernel.outputs) * on.itemsize if layer.gate else 0
    passes = Work(streamed=2 * (q + 2 * k + gates)) + on.all_gather(q, "features_per_head")
    return Cost(q + gates, 0, passes + on.all_gather(k, "features_per_head") * 2, passes)


@_own_cost.register
def _softmax(layer: SoftmaxMixer, on: Slices) -> Cost:
    q, own_k = _elements(layer, on)
    sequence, key_shards = on.shards("sequence"), on.shards("memory_length")
    k, queries, keys = own_k * sequence / key_shards, q / layer.width, on.n_ctx / key_shards
    block = min(on.tiling.attention_queries(on.n_ctx), on.tokens // on.rows)
    # Where a split slice lies is known only at run time, so no masked block is skipped.
    is_whole = sequence * key_shards == 1
    seen = min(keys, _keys_seen(layer, on.n_ctx) + block / 2) if is_whole else keys
    rule = on.config.activation_dtype, layer.width, layer.causal, layer.window
    if is_fused := on.tiling.cudnn and suits_cudnn(*rule):
        seen = _keys_seen(layer, on.n_ctx) / _CUDNN_SPEED
    matmul = Work(flops=2 * q * seen)
    passes = Work(streamed=0 if is_fused else 2 * queries * seen * FLOAT)
    forward = matmul * 2 + passes
    forward += on.all_gather(own_k * sequence * on.itemsize, "sequence") * 2
    forward += on.all_reduce(q * FLOAT, "memory_length")
    forward += on.all_reduce(queries * FLOAT, "memory_length") * 2
    backward = matmul * 5 + passes * 2 + on.sum_activations(q, "memory_length")
    backward += on.sum_activations(k, "sequence") * 2
    backward += on.all_gather(k * key_shards * on.itemsize, "memory_length") * 2
    scores = on.rows * on.size("heads", layer.n_heads) * block * keys * FLOAT
    if is_fused:
        scores = 0
    inputs = (q + 2 * k) * on.itemsize
    kept = inputs + q * on.itemsize * bool(layer.learned)
    if layer.cache_owner is not None and is_whole:  # Their owner keeps the keys and values.
        kept -= 2 * k * on.itemsize
    return Cost(kept, 2 * inputs + 3 * scores + on.stream, forward, backward)


@_own_cost.register
def _other_mixer(layer: Mixer, on: Slices) -> Cost:
    """Each device runs the whole sequence, and again for the backward pass."""
    # The arithmetic and the scratch floats, for each element of the queries.
    if isinstance(layer, CustomMixer):  # As if it held the scores of every query for every key.
        flops, floats = 4 * on.n_ctx, 4 + 2 * on.n_ctx / layer.width
    else:
        flops = (6 * _CHUNK + 4 * layer.width) * -(-on.n_ctx // _CHUNK) * _CHUNK // on.n_ctx
        floats = 6 + (_CHUNK + layer.width**2 / _CHUNK) / layer.width
    q, k = (own * on.shards("sequence") for own in _elements(layer, on))
    inner = q * floats * FLOAT
    run = Work(flops=q * flops, streamed=2 * inner)
    gather = on.all_gather(q * on.itemsize, "sequence")
    forward = run + gather + on.all_gather(k * on.itemsize, "sequence") * 2
    return Cost((q + 2 * k) * on.itemsize, 2 * inner, forward, run * 3 + gather)
