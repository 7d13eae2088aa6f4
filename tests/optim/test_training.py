"""Every optimizer through `model_fn`: it learns, on any layout, and resumes bit for bit."""

import contextlib

import pytest

import gptmesh
from tests.helpers import (
    assert_same_bits,
    counting_batch,
    on_mesh,
    stored_arrays,
    train_steps,
)
from tests.optim.runs import SETTINGS, assert_same_run, config_for, on_one_device
from tests.sizes import sized

LAYOUT = "batch:x,heads:y,vocab:y,intermediate_expanded:y"
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("uncompiled")]


@pytest.mark.parametrize("name", SETTINGS)
def test_each_optimizer_learns(name):
    losses = on_one_device(name).series("loss")
    assert losses[0] - losses[-1] > 0.5


@pytest.mark.parametrize("mesh", sized(["x:2,y:2"], release=["x:4,y:1", "x:1,y:4"]))
@pytest.mark.parametrize("name", SETTINGS)
def test_layout_does_not_change_what_an_optimizer_does(name, mesh):
    assert on_one_device(name).series("clipped").all()
    run = train_steps(config_for(name, **on_mesh(f"{mesh} {LAYOUT}")), 20)
    assert_same_run(run, on_one_device(name))


def train_in(folder, config, steps):
    config = config.replace(model_path=str(folder))
    with contextlib.closing(gptmesh.Estimator(gptmesh.model_fn, {"config": config})) as estimator:
        estimator.train(lambda: (counting_batch(config, step) for step in steps))
    return stored_arrays(folder)


@pytest.mark.parametrize("name", ["adafactor", "muon"])
def test_resuming_is_exact(name, tmp_path):
    config = config_for(name, **on_mesh("x:2 vocab:x,heads:x"))
    train_in(tmp_path / "broken", config, range(3))
    resumed = train_in(tmp_path / "broken", config, range(3, 6))
    assert_same_bits(resumed, train_in(tmp_path / "unbroken", config, range(6)))
