import torch
import torch.nn.functional as F

from tests.model.mixers.checks import check_mixer
from tests.model.mixers.test_conv import convolved

SIZES = {
    "deltanet_heads": 4,
    "deltanet_key_heads": 2,
    "deltanet_head_dim": 7,
    "deltanet_key_dim": 5,
}


def token_by_token(q, k, v, z, a, b, a_log, dt_bias, gain, epsilon, state=0):
    """The result for one example [1, sequence, ...], and the last state."""
    q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    decays, rates = torch.exp(-a_log.exp() * F.softplus(a + dt_bias)), b.sigmoid()
    state, read = state + v.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3]), []
    for t in range(v.shape[1]):
        state = state * decays[:, t, :, None, None]
        error = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + torch.einsum("bh,bhk,bhv->bhkv", rates[:, t], k[:, t], error)
        read.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state) / k.shape[3] ** 0.5)
    return F.rms_norm(torch.stack(read, 1), gain.shape, gain, epsilon) * F.silu(z), state


def in_pytorch(reference, x, name):
    name = name.replace("attn", "deltanet")
    parts = {part: reference.dense(x, f"{name}/in_{part}") for part in "qkvzab"}
    for part in "qkv":
        parts[part] = F.silu(convolved(reference, parts[part], f"{name}/conv_{part}"))
    weights = {key: reference.weights[f"{name}/{key}"] for key in ("a_log", "dt_bias", "gain")}
    y, _ = token_by_token(**parts, **weights, epsilon=reference.config.norm_epsilon)
    return reference.dense(y, f"{name}/o", 2)


def test_deltanet_takes_packed_examples_and_decodes():
    # The weights' means give a decay of about 5% a token, so a leak would show.
    check_mixer("deltanet", in_pytorch, **SIZES)
