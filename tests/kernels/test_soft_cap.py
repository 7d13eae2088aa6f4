"""A soft cap on attention's scores or on the logits gives what float64 gives."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from gptmesh import ops
from gptmesh.mesh.placement import PlacementMesh
from gptmesh.mesh.program import Program
from gptmesh.mesh.random import Dropout, Noise
from gptmesh.mesh.shim import mtf, tf
from tests.kernels.harness import BUILDS, TOLERANCES, Inputs, assert_close, check, load, run
from tests.kernels.test_arithmetic import kept, language


def attend(q, k, v, visible, cap, mask=1):
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhf,bkhf->bhqk", q, k) / q.shape[3] ** 0.5
    scores = (cap * torch.tanh(scores / cap) if cap else scores).masked_fill(~visible, -torch.inf)
    return [torch.einsum("bhqk,bkhf->bqhf", scores.softmax(-1) * mask, v), scores.logsumexp(-1)]


def check_attention(cap, dtype="float32", window=None, rate=0, by_document=False, **sizes):
    sizes = {"batch": 2, "sequence": 131, "heads": 4, "shared": 2, "f": 19} | sizes
    batch, length, heads = sizes["batch"], sizes["sequence"], sizes["heads"]
    inputs = Inputs(0, **sizes).add("q", "batch sequence heads f", dtype=dtype, std=2)
    for name in "kv":
        inputs.add(name, "batch sequence heads=shared f", dtype=dtype)
    begins = inputs.random.random((batch, length)) < by_document * 4 / length
    inputs.add("documents", "batch sequence", begins.cumsum(1, np.int32))
    inputs.add("places", "sequence", np.arange(length, dtype=np.int32)).add("key", "", np.int32(7))

    def ours(q, k, v, documents, places, key):
        settings = {"window": window, "causal": True, "scale": sizes["f"] ** -0.5, "soft_cap": cap}
        settings["dropout"] = Dropout(Noise(key, {}), ["w"], rate)
        settings["documents"] = documents if by_document else None
        return ops.attention(q, k, v, places, **settings)

    def reference(q, k, v, documents, places, key):
        distance = places[:, None] - places
        visible = (distance >= 0) & (distance < (window or length))
        visible = visible & (documents[:, None, :, None] == documents[:, None, None])
        mask = kept("w", 7, (batch, heads, length, length), rate) if rate else 1
        return attend(q, k, v, visible, cap, mask)

    check(ours, reference, inputs, ["q", "k", "v"], dtype, least_scale=1)


def check_cached_attention(cap, dtype="float32", window=None, **sizes):
    sizes = {"batch": 3, "one": 1, "cached": 67, "heads": 6, "shared": 2, "f": 19} | sizes
    inputs = Inputs(0, **sizes).add("q", "batch one heads f", dtype=dtype, std=2)
    for new, cache in (("k", "keys"), ("v", "values")):
        inputs.add(new, "batch one heads=shared f", dtype=dtype)
        inputs.add(cache, "batch heads=shared cached f", dtype=dtype)
    inputs.add("positions", "batch one", np.int32([66, 0, 33][: sizes["batch"]]))

    def ours(q, k, v, keys, values, positions):
        settings = window, sizes["f"] ** -0.5, cap
        return ops.cached_attention([q, k, v], [keys, values], positions, *settings)[0]

    def reference(q, k, v, keys, values, positions):
        for row, at in enumerate(positions[:, 0]):
            keys[row, :, at], values[row, :, at] = k[row, 0], v[row, 0]
        distance = (positions - torch.arange(67))[:, None, None]
        visible = (distance >= 0) & (distance < (window or 67))
        return attend(q, keys.transpose(1, 2), values.transpose(1, 2), visible, cap)

    check(ours, reference, inputs, dtype=dtype)


# Far below a large cap, a tanh that is only accurate absolutely would lose the scores' digits.
@pytest.mark.parametrize(
    ("cap", "more"),
    [
        (1.5, {}),
        (2, {"window": 40, "rate": 0.25, "by_document": True}),
        (2, {"dtype": "bfloat16"}),
        (0.01, {}),
        (1e4, {}),
    ],
)
def test_attention(cap, more):
    check_attention(cap, **more)


@pytest.mark.parametrize(
    ("cap", "more"), [(1.5, {}), (2, {"window": 20, "dtype": "bfloat16"}), (1e4, {})]
)
def test_attention_to_a_cache(cap, more):
    check_cached_attention(cap, **more)


@pytest.mark.parametrize(
    ("seed", "dtype", "cap"), [(1, "float32", 2), (2, "bfloat16", 2), (6, "float32", 1e4)]
)
def test_the_loss(seed, dtype, cap):
    inputs, n_vocab = language(seed, dtype)
    criterion = ops.CrossEntropy(ops.Head(n_vocab, cap), z_loss=0.01)

    def reference(hidden, table, labels, weight):
        leaves = hidden.requires_grad_(), table.requires_grad_()
        logits = cap * torch.tanh(hidden @ table[:n_vocab].T / cap)[labels >= 0]
        total = functional.cross_entropy(logits, labels[labels >= 0], reduction="sum")
        penalty = 0.01 * logits.logsumexp(-1).square().sum()
        return [total, *torch.autograd.grad(weight * (total + penalty), leaves)]

    inputs.add("weight", "", np.float32(0.7))
    check(lambda **x: ops.training_loss(**x, criterion=criterion), reference, inputs, dtype=dtype)


@pytest.mark.parametrize("seed", [1, 2])
def test_scores(seed):
    inputs, n_vocab = language(seed, "float32")

    def reference(hidden, table, labels):
        logits = 3 * torch.tanh(hidden @ table[:n_vocab].T / 3)
        nll = functional.cross_entropy(logits.transpose(1, 2), labels.clamp(0), reduction="none")
        return [x * (labels >= 0) for x in (nll, logits.argmax(-1) == labels, logits.mean(-1))]

    check(lambda **x: ops.token_scores(**x, head=ops.Head(n_vocab, 3)), reference, inputs)


@pytest.mark.parametrize("native", [False, True])
def test_split_queries_keys_and_vocabulary(native):
    inputs = Inputs(0, batch=1, sequence=24, heads=2, f=8, embd=8, vocab=14)
    for name in ("q", "k", "v", "dy"):
        inputs.add(name, "batch sequence heads f", std=2)
    inputs.add("hidden", "batch sequence embd").add("table", "vocab embd")
    exact = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in inputs.values()]
    q, k, v, dy, hidden, table = exact
    places = np.arange(24, dtype=np.int32)
    inputs.add("places", "sequence", places).add("labels", "batch sequence", places % 13)
    inputs.add("weight", "", np.float32(1))
    mixed, _ = attend(q, k, v, torch.tensor(places[:, None] >= places), 2)
    logits = 2 * torch.tanh(hidden[0] @ table[:13].T / 2)
    total = functional.cross_entropy(logits, torch.arange(24) % 13, reduction="sum")
    expected = [mixed, *torch.autograd.grad(mixed, [q, k, v], dy)]
    expected += [total, *torch.autograd.grad(total, [hidden, table])]

    def ours(q, k, v, dy, places, **for_loss):
        settings = {"documents": None, "window": None, "causal": True, "dropout": Dropout()}
        mixed, _ = ops.attention(q, k, v, places, scale=8**-0.5, soft_cap=2, **settings)
        loss = ops.training_loss(**for_loss, criterion=ops.CrossEntropy(ops.Head(13, 2)))
        return [mixed, *mtf.gradients([mixed], [q, k, v], [dy]), *loss]

    def lowered():
        rules = {"sequence": "x", "memory_length": "y", "vocab": "y"}
        mesh = PlacementMesh({"x": 2, "y": 2}, rules, ["/device:CPU:0"] * 4)
        mesh.kernels, program = load(BUILDS[0]) if native else None, Program(mesh)
        results = ours(
            **{k: program.take(tf.constant(x), inputs.dims[k]) for k, x in inputs.items()}
        )
        return list(map(program.lower(kept=results).export_to_tf_tensor, results))

    for number, (x, y) in enumerate(zip(run(lowered), expected, strict=True)):
        assert_close(x, y.detach(), TOLERANCES["float32"], f"result {number}")
