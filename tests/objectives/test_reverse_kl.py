"""On-policy distillation's loss and gradients on fixed rows, against PyTorch."""

import numpy as np
import pytest
import torch

from tests.families.checks import their_model
from tests.helpers import assert_all_close, gradients, on_mesh, random_weights, small_config
from tests.interop.tiny_models import save_their_model
from tests.reference_model import adapted, reference_logits

pytestmark = pytest.mark.usefixtures("uncompiled")

ADAPTERS = {"lora_rank": 2, "lora_alpha": 2}
TRAINED_ROWS = ADAPTERS | {"lora_token_ids": [7, 265]}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Of another family and width than the student, and with 263 ids."""
    model = their_model("gemma3_text", final_logit_softcapping=3.0, sliding_window=5)
    return model, save_their_model(model, tmp_path_factory.mktemp("teacher"))


@pytest.mark.parametrize(
    ("n_vocab", "keys", "kernels"),
    [
        (270, {"logit_soft_cap": 4}, "native_kernels"),
        (260, ADAPTERS, "native_kernels"),
        (270, TRAINED_ROWS, "native_kernels"),
        (270, {"logit_soft_cap": 4}, "tensorflow_kernels"),
        # The teacher has none of the second device's ids.
        (540, TRAINED_ROWS | on_mesh("x:2 vocab:x"), "native_kernels"),
        (260, on_mesh("x:2,y:2 batch:x,embd:y"), "native_kernels"),
        pytest.param(271, on_mesh("x:2,y:2 batch:x,vocab:y"), "xla_engine", marks=pytest.mark.slow),
    ],
)
def test_it_is_plain_pytorchs(teacher, n_vocab, keys, kernels, request):
    request.getfixturevalue(kernels)
    own = {"objective": "distill", "teacher": teacher[1], "distill_on_policy": True}
    config = small_config(**own, n_vocab=n_vocab, n_ctx=22, eos_id=256, train_batch_size=16, **keys)
    tokens = np.random.default_rng(0).integers(0, 257, (16, 23), np.int32)
    tokens[:, -1] = n_vocab - 4  # The teacher may lack it, and then has no say.
    labels = np.where(tokens[:, 1:] % 3, -1, tokens[:, 1:])
    labels[:, -1], labels[5:11] = tokens[:, -1], -1  # The second of three chunks has no label.
    arrays = random_weights(config)
    features = {"tokens": tokens[:, :-1], "positions": np.indices(labels.shape, np.int32)[1]}
    loss, found = gradients(config, arrays, lambda *_: (features, labels))

    leaves = {k: torch.tensor(x).double().requires_grad_() for k, x in arrays.items()}
    ours = reference_logits(config, adapted(config, leaves), tokens[:, :-1])
    theirs = teacher[0](torch.tensor(tokens[:, :-1]).long()).logits.detach().double()
    p, q = (
        torch.distributions.Categorical(logits=x[..., : min(n_vocab, 263)]) for x in (ours, theirs)
    )
    divergences = torch.distributions.kl_divergence(p, q)[(labels >= 0) & (labels < 263)]
    expected = divergences.sum() / (labels >= 0).sum()
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    assert found and (config.lora_rank or found.keys() == leaves.keys())
    assert_all_close(found, {k: leaves[k].grad.numpy() for k in found}, rtol=1e-4, atol=2e-6)
