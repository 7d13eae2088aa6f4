import pytest
import torch.nn.functional as F

from tests.model.mixers.checks import check_mixer


def convolved(reference, x, name):
    taps = reference.weights[f"{name}/taps"].flatten(1)
    padded = F.pad(x.flatten(2).transpose(1, 2), (len(taps) - 1, 0))
    y = F.conv1d(padded, taps.T[:, None], groups=taps.shape[1])
    return y.transpose(1, 2).reshape(x.shape) + reference.bias(f"{name}/bias")


def in_pytorch(reference, x, name):
    name = name.replace("attn", "conv")
    pre, post, x = (reference.dense(x, f"{name}/in_{part}") for part in ("pre", "post", "x"))
    return reference.dense(post * convolved(reference, pre * x, f"{name}/conv"), f"{name}/o")


@pytest.mark.parametrize("keys", [{"conv_kernel": 3, "conv_bias": True}, {"conv_kernel": 1}])
def test_a_gated_convolution_takes_packed_examples_and_decodes(keys):
    check_mixer("conv", in_pytorch, **keys)
