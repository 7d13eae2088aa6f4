"""The families with new layers, on the xla engine."""

import pytest

from tests.families.checks import check_family
from tests.families.designs import DESIGNS
from tests.sizes import sized


@pytest.mark.parametrize("family", sized(slow=["gemma4_text"], release=[*DESIGNS][1:]))
def test_it_agrees_with_transformers(family, tmp_path):
    check_family(family, tmp_path, 0, {"recompute_grad": True}, **DESIGNS[family])
