"""Each kernel agrees with float64 and with its TensorFlow version, on every instruction set."""

import zlib

import numpy as np
import pytest
import torch
from torch.nn import functional

from gptmesh import ops
from gptmesh.kernels import operation
from gptmesh.mesh.random import Dropout, Noise, dropout_mask
from gptmesh.mesh.shim import tf
from gptmesh.ops.activations import ACTIVATIONS
from gptmesh.optim.parameter import Step
from gptmesh.optim.rules import _adamw, _native_adamw
from tests import reference_model
from tests.kernels.harness import BUILDS, Inputs, assert_close, check, load, run, sizes


def cases(count):
    """Seeds, of which every third is in bfloat16."""
    kinds = [(seed, "bfloat16" if seed % 3 == 2 else "float32") for seed in range(count)]
    return pytest.mark.parametrize(("seed", "dtype"), kinds)


def kept(name, key, shape, rate):
    """Dropout's factors, from the hash that tests/mesh/test_random.py checks."""
    salted = key ^ (zlib.crc32(name.encode()) >> 1)
    mask = run(lambda: dropout_mask([tf.constant(salted), *map(tf.range, shape)], rate))
    return torch.tensor(mask).double()


@cases(12)
def test_products_with_bias_and_residual(seed, dtype):
    rows, inner, outer = sizes(seed, 3, most=1031) if seed else (1, 1, 1)
    inputs = Inputs(seed, batch=1 + seed % 2, sequence=rows, embd=inner, heads=2, width=outer)
    inputs.add("x", "batch sequence embd", dtype=dtype).add("bias", "heads width")
    inputs.add("weight", "embd heads width", std=inner**-0.5)
    inputs.add("residual", "batch sequence heads width")
    check(
        lambda x, weight, bias, residual: [residual + ops.add_bias(ops.dense(x, weight), [bias])],
        lambda x, weight, bias, residual: [residual + torch.tensordot(x, weight, 1) + bias],
        inputs,
        ["x", "weight", "bias"],
        dtype,
    )


@cases(9)
def test_norms(seed, dtype):
    rows, width = sizes(seed, 2, most=389) if seed > 1 else (1, 1)
    centred, biased = seed % 2 == 0, seed % 4 == 0
    inputs = Inputs(seed, batch=2, sequence=rows, embd=width).add("x", "batch sequence embd")
    inputs.add("gain", "embd")
    inputs["x"] += 3
    if biased:
        inputs.add("bias", "embd")

    def ours(x, gain, **bias):
        settings = {"centred": centred, "epsilon": 0.01, "dtype": tf.as_dtype(dtype)}
        return [ops.norm(x, gain, list(bias.values()), **settings)]

    def reference(x, gain, bias=None):
        if centred:
            return [functional.layer_norm(x, [width], gain, bias, 0.01)]
        return [functional.rms_norm(x, [width], gain, 0.01)]

    check(ours, reference, inputs, list(inputs), dtype)


@pytest.mark.parametrize("name", operation.ACTIVATIONS)
@pytest.mark.parametrize("form", range(4))
def test_activations(name, form):
    seed, gated, biased = form + 4 * operation.ACTIVATIONS.index(name), form & 1, form & 2
    dtype = "bfloat16" if seed % 5 == 0 else "float32"
    rows, width = sizes(seed, 2, most=389)
    inputs = Inputs(seed, sequence=rows, hidden=width)
    for part in ["x", "linear"][: 1 + gated]:
        inputs.add(part, "sequence hidden", dtype=dtype, std=4)
        if biased:
            inputs.add(f"{part}_bias", "hidden")

    def ours(x, linear=None, x_bias=None, linear_bias=None):
        biases = [bias for bias in (linear_bias, x_bias) if bias]
        if gated:
            return [ops.gate(linear, x, biases, ACTIVATIONS[name])]
        return [ops.activate(x, biases, ACTIVATIONS[name])]

    def reference(x, linear=1, x_bias=0, linear_bias=0):
        return [reference_model.ACTIVATIONS[name](x + x_bias) * (linear + linear_bias)]

    check(ours, reference, inputs, list(inputs), dtype)


@pytest.mark.parametrize("name", operation.ACTIVATIONS)
def test_activations_are_right_far_from_zero_and_keep_a_nan(name):
    x = np.array([-1e9, -200, -88, -20, 0, 1e-30, 20, 88, 200, 1e9, np.nan], np.float32)
    exact = torch.tensor(x[:-1], dtype=torch.float64, requires_grad=True)
    expected = reference_model.ACTIVATIONS[name](exact)
    expected.sum().backward()

    def both(kernels):
        inputs, results = {"x": tf.constant(x)}, [(tf.float32, x.shape)]
        kind = operation.ACTIVATIONS.index(name)
        pulled = inputs | {"dy": tf.ones(x.shape)}
        forward = kernels.run("activate", inputs, results, kind=kind)
        return forward + kernels.run("activate_gradient", pulled, results, kind=kind)

    for y, slope in run(lambda: [both(load(build)) for build in BUILDS]):
        np.testing.assert_allclose(y[:-1], expected.detach(), rtol=1e-6, atol=1e-7)
        np.testing.assert_allclose(slope[:-1], exact.grad, rtol=1e-6, atol=1e-6)
        assert np.isnan(y[-1])


@cases(6)
def test_rotary_positions(seed, dtype):
    length, heads, pairs = sizes(seed, 3) if seed else (1, 1, 1)
    features = 2 * pairs + seed % 2 * 19
    inputs = Inputs(seed, batch=2, sequence=length, heads=heads, features=features, pairs=pairs)
    inputs.add("x", "batch sequence heads features", dtype=dtype)
    inputs.add("cos", "batch sequence pairs").add("sin", "batch sequence pairs")

    def reference(x, cos, sin):
        turned = (
            torch.complex(*x[..., : 2 * pairs].chunk(2, -1)) * torch.complex(cos, sin)[:, :, None]
        )
        return [torch.cat([turned.real, turned.imag, x[..., 2 * pairs :]], -1)]

    check(
        lambda x, cos, sin: [ops.rotate(x, ops.Angles(cos, sin))], reference, inputs, ["x"], dtype
    )


@pytest.mark.parametrize("seed", range(4))
def test_lookups_and_dropout(seed):
    length, width, n_vocab = sizes(seed, 3, most=193) if seed else (1, 1, 1)
    inputs = Inputs(seed, batch=3, sequence=length, embd=width, vocab=n_vocab)
    inputs.add("table", "vocab embd").add("key", "", np.int32(seed))
    inputs.add("ids", "batch sequence", inputs.random.integers(0, n_vocab, 3 * length, np.int32))
    mask = kept("drop", seed, (3, length, width), 0.3)

    def ours(table, ids, key):
        x = ops.lookup(table, ids)
        return [ops.drop(x, Dropout(Noise(key, {}), ["drop"], 0.3), 0.5) + ops.lookup(table, ids)]

    check(ours, lambda table, ids, key: [table[ids] * (mask / 2 + 1)], inputs, ["table"])


def attend(q, k, v, visible, scale, mask=1):
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = (torch.einsum("bqhf,bkhf->bhqk", q, k) * scale).masked_fill(~visible, -torch.inf)
    return [torch.einsum("bhqk,bkhf->bqhf", scores.softmax(-1) * mask, v), scores.logsumexp(-1)]


def check_attention(seed, dtype, batch, length, key_heads, group, features):
    random = np.random.default_rng([seed, 1])
    window = int(random.integers(1, length + 2)) if seed % 2 else None
    causal, by_document, rate = seed % 5 != 3, seed % 4 > 1, 0.25 * (seed % 7 in (1, 4, 6))
    heads, scale = key_heads * group, features**-0.5
    inputs = Inputs(seed, batch=batch, sequence=length, heads=heads, shared=key_heads, f=features)
    inputs.add("q", "batch sequence heads f", dtype=dtype, std=2 if dtype == "float32" else 1)
    for name in "kv":
        inputs.add(name, "batch sequence heads=shared f", dtype=dtype)
    begins = random.random((batch, length)) < 4 / length
    inputs.add("documents", "batch sequence", begins.cumsum(1, np.int32))
    inputs.add("places", "sequence", np.arange(length, dtype=np.int32)).add("key", "", np.int32(7))

    def ours(q, k, v, documents, places, key):
        settings = {"window": window, "causal": causal, "scale": scale}
        dropout, documents = (
            Dropout(Noise(key, {}), ["w"], rate),
            documents if by_document else None,
        )
        return ops.attention(q, k, v, places, documents=documents, dropout=dropout, **settings)

    def reference(q, k, v, documents, places, key):
        distance = places[:, None] - places
        visible = (distance.abs() < (window or length)) & ((distance >= 0) | (not causal))
        if by_document:
            visible = visible & (documents[:, None, :, None] == documents[:, None, None])
        mask = kept("w", 7, (batch, heads, length, length), rate) if rate else 1
        return attend(q, k, v, visible, scale, mask)

    check(ours, reference, inputs, ["q", "k", "v"], dtype, least_scale=1)


@cases(20)
def test_attention(seed, dtype):
    length, features = (sizes(seed, 1, most=389)[0], sizes(seed + 99, 1, most=131)[0])
    length, features = (1, 1) if seed == 0 else (length, features)
    check_attention(seed, dtype, 1 + seed % 2, length, *sizes(seed, 2, most=3), features)


@pytest.mark.parametrize(
    ("seed", "dtype"),
    [(0, "float32"), (11, "float32"), pytest.param(2, "bfloat16", marks=pytest.mark.slow)],
)
def test_attention_over_a_long_context(seed, dtype):
    check_attention(seed, dtype, batch=1, length=2053, key_heads=1, group=1 + seed % 2, features=13)


@cases(6)
def test_attention_to_keys_that_later_documents_read(seed, dtype):
    length, window = (389, 193, 769)[seed % 3], 200 if seed == 3 else None
    inputs = Inputs(seed, batch=2, sequence=length, heads=2, f=13)
    for name in "qkv":
        inputs.add(name, "batch sequence heads f", dtype=dtype)
    # Runs of keys are read further on, so that a band sees some blocks, and parts of others.
    documents, runs = (inputs.random.random((2, 2, length)) < 0.02).cumsum(-1, np.int32)
    further = inputs.random.choice(np.int32([0, 0, 0, 1, 3, 99]), length)[runs]
    inputs.add("documents", "batch sequence", documents)
    inputs.add("last_readers", "batch sequence", documents + further)
    inputs.add("places", "sequence", np.arange(length, dtype=np.int32))

    def ours(q, k, v, places, **numbers):
        settings = {"window": window, "causal": True, "scale": 0.3, "dropout": Dropout()}
        return ops.attention(q, k, v, places, **numbers, **settings)

    def reference(q, k, v, places, documents, last_readers):
        distance = places[:, None] - places
        is_read = documents[:, None, :, None] <= last_readers[:, None, None]
        return attend(q, k, v, is_read & (distance >= 0) & (distance < (window or length)), 0.3)

    check(ours, reference, inputs, ["q", "k", "v"], dtype, least_scale=1)


@cases(9)
def test_attention_to_a_cache(seed, dtype):
    capacity, features = sizes(seed, 2, most=131) if seed else (1, 1)
    capacity, group, window = 2053 if seed == 1 else capacity, 1 + seed, 9 * seed * (seed % 3 > 1)
    inputs = Inputs(seed, batch=3, one=1, heads=2 * group, shared=2, cached=capacity, f=features)
    inputs.add("q", "batch one heads f", dtype=dtype)
    for new, cache in (("k", "keys"), ("v", "values")):
        inputs.add(new, "batch one heads=shared f", dtype=dtype)
        inputs.add(cache, "batch heads=shared cached f", dtype=dtype)
    inputs.add("positions", "batch one", np.int32([0, capacity // 2, capacity - 1]))

    def ours(q, k, v, keys, values, positions):
        attended, cache = ops.cached_attention([q, k, v], [keys, values], positions, window, 0.3)
        return [*attended, *cache]

    def reference(q, k, v, keys, values, positions):
        for row, at in enumerate(positions[:, 0].long()):
            keys[row, :, at], values[row, :, at] = k[row, 0], v[row, 0]
        distance = (positions - torch.arange(capacity))[:, None, None]
        visible = (distance >= 0) & (distance < (window or capacity))
        return [
            *attend(q, keys.transpose(1, 2), values.transpose(1, 2), visible, 0.3),
            keys,
            values,
        ]

    check(ours, reference, inputs, dtype=dtype)


def language(seed, dtype):
    length, width, n_vocab = sizes(seed, 3, most=1031) if seed else (1, 1, 1)
    n_vocab = 5003 if seed == 1 else n_vocab
    inputs = Inputs(seed, batch=2, sequence=length, embd=width, vocab=n_vocab + seed % 3)
    inputs.add("hidden", "batch sequence embd", dtype=dtype)
    inputs.add("table", "vocab embd", std=2 * width**-0.5)
    labels = inputs.random.integers(0, n_vocab, 2 * length, np.int32)
    labels[1::3] = -1
    return inputs.add("labels", "batch sequence", labels), n_vocab


@cases(7)
def test_the_reverse_kl(seed, dtype):
    inputs, n_vocab = language(seed, dtype)
    n_shared, caps = n_vocab - n_vocab // 4 * (seed % 2), [None, 3.0, None, 2.0][seed % 3 :]
    inputs.add("teacher", "batch sequence embd", dtype=dtype).add("weight", "", np.float32(0.7))
    inputs.add("teacher_table", "vocab embd", std=inputs["table"].shape[1] ** -0.5)
    rule = ops.ReverseKL.over_shared_ids(ops.Head(n_vocab, caps[0]), ops.Head(n_shared, caps[1]))

    def ours(hidden, table, teacher, teacher_table, labels, weight):
        models = (hidden, table), (teacher, teacher_table)
        return ops.distillation_loss(*models, labels, weight, rule, None)

    def reference(hidden, table, teacher, teacher_table, labels, weight):
        leaves = hidden.requires_grad_(), table.requires_grad_()
        p, q = (
            (cap * (x / cap).tanh() if cap else x)[..., :n_shared].log_softmax(-1)
            for x, cap in zip([hidden @ table.T, teacher @ teacher_table.T], caps, strict=False)
        )
        total = (p.exp() * (p - q))[(labels >= 0) & (labels < n_shared)].sum()
        return [total, *torch.autograd.grad(weight * total, leaves)]

    check(ours, reference, inputs, dtype=dtype)


@cases(7)
def test_the_loss(seed, dtype):
    (inputs, n_vocab), z_loss = language(seed, dtype), 0.01 * (seed % 2)
    criterion = ops.CrossEntropy(ops.Head(n_vocab), z_loss)

    def reference(hidden, table, labels, weight):
        leaves = hidden.requires_grad_(), table.requires_grad_()
        logits, scored = (hidden @ table[:n_vocab].T)[labels >= 0], labels[labels >= 0]
        total = functional.cross_entropy(logits, scored, reduction="sum")
        penalty = z_loss * logits.logsumexp(-1).square().sum()
        return [total, *torch.autograd.grad(weight * (total + penalty), leaves)]

    inputs.add("weight", "", np.float32(0.7))
    check(lambda **x: ops.training_loss(**x, criterion=criterion), reference, inputs, dtype=dtype)
    check(
        lambda **x: ops.training_loss(**x, criterion=criterion, trained=())[:2],
        lambda **x: reference(**x)[:2],
        inputs,
        dtype=dtype,
    )


@pytest.mark.parametrize("seed", range(5))
def test_scores(seed):
    inputs, n_vocab = language(seed, "float32")

    def reference(hidden, table, labels):
        logits = hidden @ table[:n_vocab].T
        nll = functional.cross_entropy(logits.transpose(1, 2), labels.clamp(0), reduction="none")
        return [x * (labels >= 0) for x in (nll, logits.argmax(-1) == labels, logits.mean(-1))]

    check(lambda **x: ops.token_scores(**x, head=ops.Head(n_vocab)), reference, inputs)


@pytest.mark.parametrize("size", [1, 17, 8191, 50021])
@pytest.mark.parametrize("apply", [True, False])
def test_clipping_and_adamw(size, apply):
    gradient, weight, m, root = np.random.default_rng(size).normal(size=(4, size)).astype("f")
    numbers, state = [0.3, 0.01, 1.5, 7.0], [weight, m, root**2]
    settings = {"decay": 0.1, "betas": (0.9, 0.999), "epsilon": 1e-3}
    clipped = gradient.astype(np.float64) * 0.3
    new_m, new_v = 0.9 * m + 0.1 * clipped, 0.999 * root**2 + 0.001 * clipped**2
    new_weight = weight - 0.01 * (1.5 * new_m / (np.sqrt(7 * new_v) + 1e-3) + 0.1 * weight)

    def graph():
        step, tensors = Step(tf.constant(numbers), tf.constant(apply)), [gradient, *state]
        tensors = [tf.constant(x) for x in tensors]
        found = [[*_adamw(step, *tensors, **settings), tf.reduce_sum(tensors[0] ** 2)]]
        for kernels in map(load, BUILDS):
            squares = kernels.run("sum_squares", {"x": tensors[0]}, [(tf.float32, [])])
            found.append(_native_adamw(kernels, step, *tensors, **settings) + squares)
        return found

    expected = [*([new_weight, new_m, new_v] if apply else state), (clipped**2).sum() / 0.09]
    for number, results in enumerate(run(graph)):
        for x, y in zip(results, expected, strict=True):
            assert_close(x, y, 1e-6, f"version {number}")
