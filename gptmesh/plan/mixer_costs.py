"""What DeltaNet and the gated convolution cost besides their matrices, for `layer_costs.py`.

Each device runs whole sequences of its own heads, and again for the backward pass.
"""

import math

from gptmesh.model.layers.linear import Linear
from gptmesh.model.mixers.conv import Convolution, GatedConvolution
from gptmesh.model.mixers.deltanet import DeltaNet, DeltaRule
from gptmesh.plan.cost import FLOAT, Cost, Slices, Work

_CHUNK, _NATIVE_CHUNK = 64, 32  # Those of ops/delta_rule.py and kernels/c/delta.h.


def delta_rule_flops(layer: DeltaRule) -> int:
    """A token reads the state twice and writes it once. The backward pass is twice that."""
    return 18 * math.prod(size for _, size in layer.matrices)


def projections_cost(layer: DeltaNet | GatedConvolution, on: Slices) -> Cost:
    """Keeps what its first matmuls give, on whole sequences, and what its last one takes."""
    linears = [x for x in layer.children() if isinstance(x, Linear) and x is not layer.out]
    whole = on.rows * on.n_ctx * on.itemsize
    given = [whole * on.elements(linear.kernel.outputs) for linear in linears]
    taken = whole * on.elements(layer.out.kernel.inputs)
    gathers = sum((on.all_gather(size, "sequence") for size in given), Work())
    kept = sum(given) + taken / on.shards("sequence")
    return Cost(kept, sum(given) + taken, gathers, on.all_gather(taken, "sequence"))


def convolution_cost(layer: Convolution, on: Slices) -> Cost:
    """Its result is not kept, but made again."""
    size = on.rows * on.n_ctx * on.elements(layer.taps.spec.dims[1:])
    once = Work(streamed=2 * size * on.itemsize)
    return Cost(0, size * FLOAT, once, once * 2.5 + Work(streamed=2 * size * FLOAT))


def delta_rule_cost(layer: DeltaRule, on: Slices) -> Cost:
    (_, heads), (_, keys), (_, values) = layer.matrices
    chunk = _NATIVE_CHUNK if on.hardware.is_cpu else _CHUNK
    count = on.rows * on.size("heads", heads) * -(-on.n_ctx // chunk) * chunk
    inputs = count * 2 * (keys + values) * on.itemsize
    if on.hardware.is_cpu:
        # Its scratch is q, k and v, made again, and a head's state for each chunk.
        forward = Work(count * (6 * keys * values + chunk * (4 * keys + 3 * values)), inputs)
        flops = count * (20 * keys * values + chunk * (12 * keys + 11 * values))
        states = on.n_ctx / chunk * keys * values * FLOAT
        return Cost(
            0, inputs + count * values * on.itemsize + states, forward, Work(flops, 2.5 * inputs)
        )
    between_chunks = 2 * keys * (keys + 3 * values + keys * values / chunk)
    inner = count * (6 * chunk + 6 * keys + 5 * values + keys * (keys + 2 * values) / chunk) * FLOAT
    run = Work(count * (between_chunks + chunk * (6 * keys + 4 * values)), 2 * inner)
    return Cost(0, inputs + 2 * inner, run, run * 3 + Work(count * 2 * chunk**2))
