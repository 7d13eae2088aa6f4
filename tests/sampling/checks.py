"""What decoding must do for any model."""

import numpy as np
import torch

from gptmesh.sampling.engine import Sample
from gptmesh.sampling.options import SamplingOptions
from tests.reference_model import reference_logits


def full_pass(config, arrays, tokens):
    return reference_logits(config, {k: torch.tensor(v) for k, v in arrays.items()}, tokens).numpy()


def assert_decoding_equals_the_full_pass(model, arrays, prompts, n_tokens, keep_state=False):
    """Each sampled token's log-probability and entropy are PyTorch's, reading the row whole."""
    config = model.config.replace(mask_documents=False)  # Decoding never cuts a row.
    options = SamplingOptions(max_tokens=n_tokens, temperature=2.0)
    samples = list(model.sample(map(Sample, prompts, range(99)), options, True, keep_state))
    assert any(sample.tokens for sample in samples)
    for sample in samples:
        row = [*sample.prompt, *sample.tokens]
        expected = torch.tensor(full_pass(config, arrays, [row])[0]).log_softmax(-1).numpy()
        at = np.arange(len(sample.prompt), len(row))
        np.testing.assert_allclose(sample.logprobs, expected[at - 1, sample.tokens], atol=2e-5)
        draws = expected[len(sample.prompt) - 1 : len(row) - (sample.end is None)]
        entropies = torch.special.entr(torch.tensor(draws / options.temperature).softmax(-1))
        np.testing.assert_allclose(sample.entropy / len(draws), entropies.sum(-1).mean(), atol=2e-5)
    return [sample.tokens for sample in samples]
