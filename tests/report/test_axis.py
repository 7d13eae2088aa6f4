import pytest

from gptmesh.report.chart import Axis, short


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ([1.88, 4.2], "2 2.5 3 3.5 4"),
        ([0, 6.1e-4], "0 2e-4 4e-4 6e-4"),
        ([0, 26_200], "0 5k 10k 15k 20k 25k"),
        ([0.8, 60], "1 2 5 10 20 50"),
    ],
)
def test_ticks_are_round_and_short(values, labels):
    assert " ".join(map(short, Axis.spanning(values).ticks())) == labels
