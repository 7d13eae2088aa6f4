"""Sequences that are packed as a tree give the loss and the gradients that they give apart."""

import numpy as np
import pytest

from gptmesh import ops
from gptmesh.config import plugins
from gptmesh.model.decoder import Decoder, decoder_of
from tests.helpers import (
    EXPERTS,
    assert_all_close,
    gradients,
    on_mesh,
    random_weights,
    small_config,
)
from tests.model.test_options import OPTIONS
from tests.reference_model import reference_gradients

pytestmark = pytest.mark.usefixtures("uncompiled")

N_CTX = 300
BASE = {"n_ctx": N_CTX, "local_attention_radius": N_CTX, "train_batch_size": 2}
# For each row, its sequences: how many tokens each shares with the one before, and how many follow.
TREES = [
    [(0, 50), (40, 130), (100, 3), (40, 1), (17, 60), (0, 30), (29, 26)],
    [(0, 9), (0, 141), (135, 5), (137, 20), (1, 110), (110, 15)],
]
UNBALANCED = {"moe_layers": [1], "moe_params": EXPERTS["moe_params"] | {"moe_loss_coef": 0}}


def packed_and_apart(n_vocab):
    """The rows' tokens, labels, positions and last readers; each sequence's tokens and labels."""
    random = np.random.default_rng(0)
    tokens, labels = random.integers(0, n_vocab, (2, len(TREES), N_CTX), np.int32)
    positions, last_readers, apart = np.zeros_like(tokens), np.zeros_like(tokens), []
    for row, tree in enumerate(TREES):
        path, end = [], 0
        for number, (n_shared, n_own) in enumerate(tree):
            path, end = [*path[:n_shared], *range(end, end + n_own)], end + n_own
            positions[row, path[n_shared:]] = [~n_shared, *range(n_shared + 1, len(path))]
            last_readers[row, path] = number
            alone = np.stack([np.zeros(N_CTX, np.int32), np.full(N_CTX, -1)])
            alone[:, : len(path)] = tokens[row, path], labels[row, path]
            alone[1, :n_shared] = -1
            apart.append(alone[:, :170])
        assert end == N_CTX
    return (tokens, labels, positions, last_readers), np.stack(apart, 1)


def check(monkeypatch, **keys):
    config = small_config(**BASE | keys)
    (tokens, labels, positions, last_readers), apart = packed_and_apart(config.n_vocab)
    forward = Decoder.forward

    def with_last_readers(self, x, scope):
        """They travel in the ids, so that any objective, mesh and engine brings them here."""
        last_readers, ids = ops.divide(x.ids, config.n_vocab)
        return forward(self, x._replace(ids=ids, last_readers=last_readers), scope)

    monkeypatch.setattr(Decoder, "forward", with_last_readers)
    features = {"tokens": tokens + config.n_vocab * last_readers, "positions": positions}
    arrays = random_weights(config)
    loss, found = gradients(config, arrays, lambda *_: (features, labels))
    expected_loss, expected = reference_gradients(config, arrays, {"tokens": apart[0]}, apart[1])
    assert loss == pytest.approx(expected_loss, abs=1e-5)
    assert_all_close(found, expected, rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize("kernels", ["native_kernels", "tensorflow_kernels"])
@pytest.mark.parametrize("mesh", ["x:1", "x:2 sequence:x", "x:3 memory_length:x"])
def test_a_tree_matches_its_sequences(monkeypatch, request, kernels, mesh):
    request.getfixturevalue(kernels)
    check(monkeypatch, **on_mesh(mesh))


@pytest.mark.slow
@pytest.mark.usefixtures("xla_engine")
@pytest.mark.parametrize("mesh", ["x:1", "x:2 sequence:x"])
def test_it_does_in_the_xla_engines_loop_over_layers(monkeypatch, mesh):
    check(monkeypatch, **on_mesh(mesh), attention_types=None, n_layer=4, rotary_emb=True)


@pytest.mark.parametrize(
    "keys",
    [
        OPTIONS["shared keys"] | OPTIONS["per-layer embeddings"] | {"recompute_grad": True},
        OPTIONS["memory keys"] | OPTIONS["rotary"] | OPTIONS["reversible"] | UNBALANCED,
        OPTIONS["no attention"] | OPTIONS["grouped queries"] | {"axial_pos_emb": [15, 20]},
    ],
)
def test_it_does_with_other_layers(monkeypatch, keys):
    check(monkeypatch, **keys)


@pytest.mark.parametrize(
    "keys",
    [
        {"local_attention_radius": N_CTX - 1},
        {"mlm_training": True},
        *({"attention_types": [[["global", x], 1]]} for x in ("linear", "conv", "deltanet", "own")),
    ],
)
def test_a_model_that_would_differ_says_so(monkeypatch, keys):
    monkeypatch.setitem(plugins.registered("attention"), "own", lambda q, k, v, context: v)
    assert not decoder_of(small_config(**BASE | keys)).can_share_prefixes
