"""The manual's recipe for training on rewards."""

import pytest

from benchmarks import rewards


@pytest.mark.release
def test_the_shipped_config_teaches_a_format_with_two_seeds_of_three(tmp_path):
    curves = [history.eval["one_line"] for history in rewards.learn(tmp_path, seeds=3)]
    assert sum(curve[0][1] < 0.2 and curve[-1][1] > 0.8 for curve in curves) >= 2
