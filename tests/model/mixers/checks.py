"""All that a layer with state must do."""

import contextlib
import itertools
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from gptmesh.mesh.kernel import inline_kernels
from tests.helpers import (
    assert_all_close,
    gradients,
    language_model,
    on_mesh,
    random_weights,
    small_config,
)
from tests.reference_model import Reference, reference_logits
from tests.sampling.checks import assert_decoding_equals_the_full_pass

# The examples of each packed row. They end inside, at and across chunks of 64 tokens.
LENGTHS = [[150], [1, 63, 3, 70, 13]]


def check_mixer(kind, in_pytorch, **keys):
    """Packed training on a split mesh, and decoding in reused slots, agree with PyTorch.

    `in_pytorch(reference, x, name)` is the layer on one example, [1, sequence, embd] to the same.
    Its weights are those of `reference.weights` whose names start with `name`.
    """
    keys |= {"n_layer": 1, "attention_types": [[[kind], 1]], "n_ctx": 150, "train_batch_size": 2}
    config = small_config(**keys, eos_id=None, predict_batch_size=2)
    arrays = random_weights(config)
    with (
        mock.patch.object(Reference, "attention", lambda *args: in_pytorch(*args[:3])),
        inline_kernels(),
    ):
        _check_packed_training(config.replace(**on_mesh("x:2,y:2 heads:x,sequence:y")), arrays)
        tokens = np.random.default_rng(0).integers(0, 37, 90).tolist()
        prompts = [tokens[:70], tokens[:70], tokens[80:83], tokens[85:86]]
        with contextlib.closing(language_model(config, arrays)) as model:
            assert_decoding_equals_the_full_pass(model, arrays, prompts, 6)
            # Its state is kept, and each of these prompts goes on from the one before.
            prompt = tokens[:5]
            for more in (tokens[5:75], tokens[75:77], []):
                [new] = assert_decoding_equals_the_full_pass(model, arrays, [prompt], 3, True)
                prompt = prompt + new + more


def _check_packed_training(config, arrays):
    tokens, labels = np.random.default_rng(0).integers(0, 37, (2, 2, 150), np.int32)
    positions = np.int32([[p for n in row for p in range(n)] for row in LENGTHS])
    batch = {"tokens": tokens, "positions": positions}, labels
    loss, found = gradients(config, arrays, lambda *_: batch)
    leaves = {k: torch.tensor(x).double().requires_grad_() for k, x in arrays.items()}
    logits = [
        reference_logits(config, leaves, [row[start:end]])[0]
        for row, lengths in zip(tokens, LENGTHS, strict=True)
        for start, end in itertools.pairwise(np.cumsum([0, *lengths]))
    ]
    expected = F.cross_entropy(torch.cat(logits), torch.tensor(labels).long().flatten())
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    assert_all_close(found, {k: x.grad.numpy() for k, x in leaves.items()}, rtol=1e-4, atol=2e-6)
