"""A pipeline gives one device's losses, weights, scores and tokens."""

import pytest

from tests.helpers import DROPOUT, EXPERTS, on_mesh, small_config
from tests.xla.test_training import assert_trains_as_natively

STAGED = {
    "n_layer": 4,
    "attention_types": None,
    "no_bias": True,
    "epsilon": 1e-3,
    "log_grads": True,
}
CASES = {
    "a": on_mesh("p:2 layers:p"),
    "b": on_mesh("p:2,x:2 layers:p,batch:x")
    | {"pipeline_interleave": 2, "split_slots": True, "train_batch_size": 14, **DROPOUT},
}


@pytest.mark.parametrize("name", CASES)
def test_a_pipeline_trains_as_one_device(name):
    assert_trains_as_natively(small_config(**STAGED | CASES[name]))
