import pytest

from gptmesh.report import loss_plot, read_history


def test_the_plot_puts_each_loss_at_its_step(make_run):
    history = read_history(make_run(train={0: 4.0, 5: None, 16: 3.0}, validation={32: 2.0}))
    assert loss_plot(history, width=36, height=5).splitlines() == [
        "4 |*",
        "  |                *",
        "2 |                                o",
        "  +---------------------------------",
        "   * train  o validation     step 32",
    ]


@pytest.mark.parametrize(
    "losses",
    [{1: 2.0}, {0: 0.0}, {1: 2.0, 2: 3e38}, {step: 9 / step for step in range(1, 5000)}],
    ids=["one point", "zero", "diverged", "long"],
)
def test_the_plot_has_the_size_asked_for(make_run, losses):
    lines = loss_plot(read_history(make_run(train=losses))).splitlines()
    assert (max(map(len, lines)), len(lines)) == (60, 10)
    assert "*" in "".join(lines[:-1])


def test_there_is_no_plot_without_a_finite_loss(make_run):
    assert loss_plot(read_history(make_run(train={1: None}))) == ""
