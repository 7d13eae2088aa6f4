"""The kernels of layers with state agree with float64 and TensorFlow, on every instruction set."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional

from gptmesh import ops
from tests.kernels.harness import Inputs, check, sizes
from tests.kernels.test_arithmetic import cases
from tests.model.mixers.test_deltanet import token_by_token

ROWS = "batch whole_sequence"
WEIGHTS = ("a_log", "dt_bias", "gain")


def with_documents(inputs, batch, length):
    begins = inputs.random.random((batch, length)) < 2 / length
    return inputs.add("documents", ROWS, begins.cumsum(1, np.int32))


def by_example(function, documents, **rows):
    """`function` on each example by itself."""

    def of_row(row):
        ends = np.cumsum([0, *np.unique(documents[row], return_counts=True)[1]])
        parts = (
            {k: x[row, None, a:b] for k, x in rows.items()} for a, b in itertools.pairwise(ends)
        )
        return torch.cat([function(**part) for part in parts], 1)

    return torch.cat(list(map(of_row, range(len(documents)))))


def extent(inputs, is_step, length):
    """For three rows. One of a step starts afresh, in a slot whose last sample left no numbers."""
    if is_step:
        inputs["state"][1] = np.nan
        return inputs.add("positions", ROWS, np.int32([5, 0, 1]))
    return inputs.add("lengths", "batch", np.int32([length, 0, length // 2]))


def convolution_inputs(seed, dtype, batch, length):
    width, n_taps = sizes(seed, 1, most=131)[0] if seed else 1, [1, 4, 3, 2, 64][seed % 5]
    inputs = Inputs(seed, batch=batch, whole_sequence=length, heads=2, f=width, taps=n_taps)
    for name in ["x", "pre", "post"][: 3 if seed % 2 else 1]:
        inputs.add(name, f"{ROWS} heads f", dtype=dtype)
    inputs.add("taps", "taps heads f", std=n_taps**-0.5)
    return inputs.add("bias", "heads f") if seed % 4 > 1 else inputs


def parted(tensors):
    """A convolution's inputs and its weights."""
    groups = ("x", "pre", "post"), ("taps", "bias")
    return [{name: tensors[name] for name in names if name in tensors} for names in groups]


def convolved(silu, x, taps, pre=1, post=1, bias=0, state=None):
    """The result, and all that it saw."""
    seen = torch.cat([0 * taps.expand(len(x), -1, -1, -1) if state is None else state, pre * x], 1)
    y = torch.einsum("bshft,thf->bshf", seen[:, 1:].unfold(1, len(taps), 1), taps) + bias
    return post * (functional.silu(y) if silu else y), seen


@cases(8)
def test_convolutions(seed, dtype):
    batch, length, silu = 1 + seed % 2, sizes(seed + 9, 1, most=193)[0], seed % 3 != 1
    inputs, trainable = convolution_inputs(seed, dtype, batch, length), seed < 6
    trained = list(inputs if trainable else parted(inputs)[0])

    def ours(documents, **rest):
        given = *parted(rest), documents if seed else None
        return [ops.convolve(*given, silu=silu, trainable=trainable)]

    def reference(documents, **rest):
        rows, weights = parted(rest)
        documents = documents * bool(seed)
        return [by_example(lambda **x: convolved(silu, **x, **weights)[0], documents, **rows)]

    check(ours, reference, with_documents(inputs, batch, length), trained, dtype)


@cases(5)
@pytest.mark.parametrize("is_step", [False, True])
def test_convolutions_from_a_state(seed, dtype, is_step):
    length, silu = 1 if is_step else 3 + 5 * seed, seed % 2 == 0
    inputs = convolution_inputs(seed, dtype, 3, length).add("state", "batch taps heads f")

    def ours(state, **rest):
        where = {name: rest[name] for name in ("lengths", "positions") if name in rest}
        return ops.convolve_from(state, *parted(rest), silu=silu, **where)

    def reference(state, lengths=(1, 1, 1), positions=None, **rest):
        y, seen = convolved(silu, **rest, state=state.nan_to_num())
        return [
            y,
            torch.stack([x[n:][: state.shape[1]] for x, n in zip(seen, lengths, strict=True)]),
        ]

    check(ours, reference, extent(inputs, is_step, length), dtype=dtype)


def delta_inputs(seed, dtype, batch, length):
    """The decay is slow, so that what leaks or is lost between chunks shows."""
    width, key_width = (n + 3 for n in sizes(seed, 2)) if seed != 1 else (128, 128)
    counts = {"heads": 2 * (1 + seed % 3), "shared": 2, "f": width, "kf": key_width}
    inputs = Inputs(seed, batch=batch, whole_sequence=length, **counts)
    for names, dims in (("qk", "heads=shared kf"), ("vz", "heads f"), ("ab", "heads")):
        for name in names:
            inputs.add(name, f"{ROWS} {dims}", dtype=dtype)
    inputs.add("a_log", "heads").add("dt_bias", "heads").add("gain", "f")
    inputs["dt_bias"] -= 4
    return inputs


def grouped(tensors):
    return [kind(*map(tensors.get, kind._fields)) for kind in (ops.DeltaHeads, ops.DeltaWeights)]


def check_delta_rule(inputs, dtype="float32", trainable=True):
    def ours(documents=None, **rest):
        return [ops.delta_rule(*grouped(rest), documents, epsilon=1e-3, trainable=trainable)]

    def reference(documents=None, **rest):
        weights = {name: rest.pop(name) for name in WEIGHTS} | {"epsilon": 1e-3}
        documents = np.zeros(rest["a"].shape[:2]) if documents is None else documents
        return [by_example(lambda **x: token_by_token(**x, **weights)[0], documents, **rest)]

    check(ours, reference, inputs, [*"qkvzab", *WEIGHTS * trainable], dtype)


@cases(7)
def test_the_delta_rule(seed, dtype):
    batch, length = 1 + seed % 2, [1, 70, 131, 193, 64, 33, 97][seed]
    inputs = delta_inputs(seed, dtype, batch, length)
    inputs = with_documents(inputs, batch, length) if seed in (2, 3, 5, 6) else inputs
    check_delta_rule(inputs, dtype, trainable=seed != 6)


def test_a_slow_decay_is_exact_after_one_that_would_overflow_a_quotient():
    inputs = delta_inputs(3, "float32", 1, 100)
    inputs["a"][:, ::20] = np.float32([30, 300, 3e4, 3e30, 100])[:, None]
    check_delta_rule(inputs)


def test_one_key_written_again_and_again_at_full_rate_stays_stable():
    inputs = delta_inputs(3, "float32", 1, 130)
    inputs["k"][:] = inputs["k"][:, :1]
    inputs["q"] += inputs["k"]
    inputs["b"] += 6
    inputs["dt_bias"] -= 4
    # Each token overwrites the last, so the decay's gradients add up to little but rounding.
    check_delta_rule(inputs, trainable=False)


@cases(4)
@pytest.mark.parametrize("is_step", [False, True])
def test_the_delta_rule_from_a_state(seed, dtype, is_step):
    length = 1 if is_step else [1, 40, 7, 131][seed]
    inputs = delta_inputs(seed, dtype, 3, length).add("state", "batch heads kf f")

    def ours(state, **rest):
        where = {name: rest[name] for name in ("lengths", "positions") if name in rest}
        return ops.delta_rule_from(state, *grouped(rest), epsilon=1e-3, **where)

    def reference(state, lengths=(1, 1, 1), positions=None, **rest):
        weights = {name: rest.pop(name) for name in WEIGHTS} | {"epsilon": 1e-3}
        y, state = torch.zeros_like(rest["v"]), state.nan_to_num()
        for row, n in filter(lambda pair: pair[1], enumerate(lengths)):
            own = {name: x[row, None, :n] for name, x in rest.items()}
            y[row, :n], state[row] = token_by_token(**own, **weights, state=state[row, None])
        return [y, state]

    check(ours, reference, extent(inputs, is_step, length), dtype=dtype)
