"""Short training runs with each optimizer, with dropout on and clipping active."""

import functools

import numpy as np

from tests.helpers import DROPOUT, assert_all_close, small_config, train_steps

# A key's bias has no true gradient, and with smaller epsilons its rounding is magnified.
SETTINGS = {
    "adam": {"lr": 0.004, "epsilon": 1e-6},
    "adafactor": {"lr": 0.1, "ada_epsilon1": 1e-12},
    "muon": {"lr": 0.004, "epsilon": 1e-6},
}


def config_for(name, **changes):
    keys = {"n_layer": 1, "attention_types": None, "weight_decay": 0.1, "gradient_clipping": 0.5}
    schedule = {"lr_decay": "wsd", "train_steps": 20}
    return small_config(opt_name=name, **DROPOUT | keys | schedule | SETTINGS[name] | changes)


@functools.cache
def on_one_device(name):
    return train_steps(config_for(name), 20)


def assert_same_run(run, expected):
    for figure in ("loss", "grad_norm"):
        np.testing.assert_allclose(run.series(figure), expected.series(figure), rtol=0, atol=1e-4)
    assert_all_close(run.arrays, expected.arrays, rtol=0, atol=1e-4)
