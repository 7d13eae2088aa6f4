import pytest

from tests.families.checks import check_family

EXPERTS = {"num_experts": 30, "num_experts_per_tok": 3, "moe_intermediate_size": 11}


@pytest.mark.parametrize(
    ("seed", "settings"),
    [
        (0, EXPERTS | {"mlp_only_layers": [0]}),
        pytest.param(
            2,
            EXPERTS | {"norm_topk_prob": True, "decoder_sparse_step": 2},
            marks=pytest.mark.release,
        ),
    ],
)
def test_it_agrees_with_transformers(seed, settings, tmp_path):
    check_family("qwen3_moe", tmp_path, seed, **settings)
