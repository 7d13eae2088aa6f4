"""The families with layers or options of their own, on the xla engine."""

import pytest

from tests.families import test_gemma2, test_granite, test_ministral3, test_olmo3
from tests.families.checks import check_family
from tests.families.designs import DESIGNS
from tests.sizes import sized

SETTINGS = DESIGNS | {
    "gemma2": test_gemma2.SETTINGS,
    "granite": test_granite.FACTORS,
    "ministral3": {"rope_parameters": test_ministral3.ROPE},
    "olmo3": {"rope_parameters": test_olmo3.BY_KIND, "sliding_window": 5, "num_hidden_layers": 4},
}


@pytest.mark.parametrize("family", sized(slow=["gemma4_text"], release=[*SETTINGS][1:]))
def test_it_agrees_with_transformers(family, tmp_path):
    check_family(family, tmp_path, 0, {"recompute_grad": True}, **SETTINGS[family])
