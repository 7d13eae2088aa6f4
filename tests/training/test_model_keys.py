"""Which of a model's keys a run may change, and those that would change nothing."""

import numpy as np
import pytest

import gptmesh
from gptmesh.config import Config, read_config_values, shipped_configs
from gptmesh.config.loading import keys_without_effect
from gptmesh.model.weights import weight_specs
from tests.helpers import EXPERTS, logged, stored_arrays, write_run_inputs

pytestmark = pytest.mark.usefixtures("uncompiled")


@pytest.mark.parametrize("value", [0, "0", [0]])
def test_expert_layer_0_is_a_layer_however_it_is_written(value):
    assert "h0/moe/router" in weight_specs(Config(moe_layers=value, n_vocab=9))
    assert Config(mlm_mask_ignore_ids=value).mlm_mask_ignore_ids == (0,)


@pytest.mark.parametrize("value", [None, False, [], ""])
def test_gpt_neos_ways_to_have_no_experts_still_hold(value):
    assert Config(moe_layers=value).moe_layers == ()


def test_a_fine_tune_may_change_the_keys_that_shape_no_weight(tmp_path, cli):
    keys = EXPERTS | {"moe_layers": [0], "rotary_emb": True, "train_steps": 2}
    config, text = write_run_inputs(tmp_path, **keys)
    source = gptmesh.train(config, text).model_path
    (tmp_path / "tune.json").write_text('{"train_steps": 1, "log_every": 1, "lr": 0}')

    def tune(name, *changes):
        changes = [f"init_from={source}", f"model_path={tmp_path / name}", *changes]
        flags = [word for change in changes for word in ("--set", change)]
        return cli("train", tmp_path / "tune.json", "--data", text, *flags)

    status, _, notes = tune("changed", "rotary_base=2", 'moe_params={"moe_loss_coef": 0}')
    assert status == 0 and '"rotary_base" is 2.0, but' in notes
    stored = gptmesh.load_config(tmp_path / "changed")
    assert (stored.moe_params.moe_loss_coef, stored.moe_params.moe_num_experts) == (0, 4)
    np.testing.assert_array_equal(
        *(stored_arrays(x)["wte"] for x in (source, tmp_path / "changed"))
    )
    assert tune("same")[0] == 0
    assert len({logged(tmp_path / x, "train")[0]["loss"] for x in ("same", "changed")}) == 2
    status, _, message = tune("wider", 'moe_params={"moe_num_experts": 8}')
    assert status == 2 and '"moe_params"' in message
    status, _, message = cli("train", source, "--set", "rotary_base=2", "--set", "train_steps=3")
    assert status == 2 and '"rotary_base"' in message


def notes_for(model, *overrides):
    given = read_config_values(model, overrides)
    return list(keys_without_effect(given, given.build()))


@pytest.mark.parametrize(
    ("change", "remedy"),
    [
        ("lr_decay_share=0.5", "lr_decay=wsd"),
        ("muon_lr=1", "opt_name=muon"),
        ("lora_alpha=2", "lora_rank=1"),
        ("rotary_base=5", "rotary_emb=true"),
        ("mlm_mask_prob=0.5", "mlm_training=true"),
        ('moe_params={"moe_num_experts": 2}', "moe_layers=0"),
    ],
)
def test_a_key_that_needs_another_is_noted(change, remedy):
    [note] = notes_for("shakespeare_char", change)
    assert change.partition("=")[0] in note
    assert notes_for("shakespeare_char", change, remedy) == []


@pytest.mark.parametrize("name", shipped_configs())
def test_no_shipped_config_sets_a_key_in_vain(name):
    assert notes_for(name) == []


@pytest.mark.parametrize("key", ["rotary_fraction", "rotary_base_local", "qk_norm_across_heads"])
def test_a_setting_of_an_option_that_is_off_is_refused(key):
    with pytest.raises(gptmesh.InputError, match="has no effect without"):
        Config(**{key: True if "norm" in key else 0.5})
