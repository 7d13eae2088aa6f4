from gptmesh.model.decoder import decoder_of
from gptmesh.model.layers.base import CACHED
from tests.helpers import small_config
from tests.model.mixers.checks import check_mixer


def in_pytorch(reference, x, name):
    q, k, v = (reference.heads(x, name, part) for part in "qkv")
    return reference.dense(reference.linear_attention(q, k, v), f"{name}/o", 2)


def test_linear_attention_takes_packed_examples_and_decodes():
    check_mixer("linear", in_pytorch, n_kv_head=2, rotary_emb=True)


def test_its_state_does_not_grow_with_the_context():
    config = small_config(n_layer=1, attention_types=[[["linear"], 1]])
    [[spec]] = decoder_of(config).state_specs.values()
    assert CACHED not in spec.dims and [size for _, size in spec.dims] == [4, 8, 9]
