import dataclasses
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

from gptmesh.config import KEYS, Config, DatasetRef
from gptmesh.config.reference_page import reference_page
from gptmesh.errors import InputError


def test_a_config_survives_json():
    config = Config(
        attention_types=[[["global", "local"], 2]],
        datasets=["a", ["b", 25, "documents_random", 0.5], ["c", None, None, None]],
        sample_prompts=["é", ""],
    )
    assert config.datasets == (
        DatasetRef("a"),
        DatasetRef("b", 25, "documents_random", 0.5),
        DatasetRef("c"),
    )
    assert json.loads(json.dumps(config.to_dict())) == config.to_dict()
    again = Config.from_dict(config.to_dict())
    assert again == config
    assert hash(again) == hash(config)


def test_a_config_changes_only_by_validated_copies():
    config = Config(source="mine.json", config_dir="here")
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.lr = 1.0
    changed = config.replace(lr=1.0)
    assert (changed.lr, changed.source, changed.config_dir) == (1.0, "mine.json", "here")
    with pytest.raises(InputError, match=r'mine\.json: "n_head" \(3\) does not divide'):
        config.replace(n_head=3)
    with pytest.raises(InputError, match='Did you mean "n_head"'):
        config.replace(n_heads=2)


def test_attention_patterns_expand_to_one_kind_per_layer():
    config = Config(n_layer=5, attention_types=[[["global", "local"], 2], [["local"], 1]])
    assert config.layer_attention == ("global", "local", "global", "local", "local")
    assert Config(n_layer=2).layer_attention == ("global", "global")


@pytest.mark.parametrize(
    ("values", "higher"),
    [
        ({}, False),
        ({"best_metric": "accuracy"}, True),
        ({"best_metric": "books/accuracy"}, True),
        ({"best_metric": "exact_match", "eval_tasks": ["answers"]}, True),
        ({"best_metric": "brief", "rewards": "brief", "eval_tasks": ["answers"]}, True),
        ({"best_metric": "accuracy", "best_mode": "min"}, False),
        ({"best_mode": "max"}, True),
    ],
)
def test_the_best_direction_follows_the_metric_unless_given(values, higher):
    assert Config(**values).higher_is_better is higher


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"n_layers": 2}, 'unknown key "n_layers". Did you mean "n_layer"?'),
        ({"source": "x"}, 'unknown key "source"'),
        ({"n_layer": 0}, '"n_layer" is 0, but it should be greater than or equal to 1'),
        ({"n_layer": True}, '"n_layer" is true, but it should be a number'),
        ({"n_layer": 2.5}, "whole number"),
        ({"n_layer": None}, '"n_layer" is null'),
        ({"lr": float("nan")}, '"lr" is NaN'),
        ({"lr": "0,001"}, '"lr" is "0,001", but it should be a number'),
        ({"res_dropout": 1}, "less than 1"),
        ({"qkv_bias": "maybe"}, "true or false"),
        ({"opt_name": "sgd"}, '"sgd", which is not supported. Use "adam"'),
        ({"causal": False}, '"causal" is false, which is not supported'),
        ({"attention_types": [[["axial"], 4]]}, 'holds "axial", which is not supported'),
        ({"attention_types": [["global"], 4]}, 'Write it like [[["global", "local"], 6]]'),
        ({"attention_types": [[["local"], 2**30]]}, '1073741824 layers, but "n_layer" is 4'),
        ({"datasets": [["a", 1, "random", 1]]}, 'holds "random"'),
        ({"datasets": [["a", 1, "chunks", -1]]}, "greater than 0"),
        ({"datasets": [3]}, "[name, stitch, mode, weight]"),
        ({"eval_tasks": ["lambada"]}, '"lambada_path" is not set'),
        ({"best_metric": "los"}, 'Did you mean "loss"?'),
        ({"best_metric": "lambada_acc"}, 'Add "lambada" to "eval_tasks"'),
        ({"eos_id": 10, "n_vocab": 10}, '"eos_id" (10) lies outside'),
        ({"rotary_emb": True, "n_embd": 12}, "a head has 3"),
        ({"moe_layers": [4]}, "the layers are 0 to 3"),
        ({"moe_params": {"moe_experts": 2}}, '"moe_experts" is none of moe_num_experts'),
        ({"n_kv_head": 3}, '"n_kv_head" (3) does not divide'),
        ({"rezero": True, "scalenorm": True}, "exclude each other"),
        ({"axial_pos_emb": [4, 4]}, "whose product is 128"),
        ({"activation_function": "gleu"}, '"mish", "selu"'),
        ({"attention_types": [[["linear"], 4]], "mlm_training": True}, "tokens ahead"),
    ],
)
def test_a_bad_value_gets_one_line_with_its_file_and_key(values, words):
    with pytest.raises(InputError) as caught:
        Config.from_dict(values, "run.json")
    message = str(caught.value)
    assert message.startswith("run.json: ")
    assert words in message
    assert "\n" not in message


def test_options_are_turned_off_in_any_of_gpt_neos_ways():
    off = {"rotary_emb": None, "num_mem_kv": False, "moe_layers": None, "axial_pos_emb": []}
    assert Config.from_dict(off) == Config()


def test_any_json_value_gives_a_config_or_an_input_error():
    rng = random.Random(0)
    atoms = [
        None,
        True,
        0,
        -1,
        4,
        10**400,
        0.5,
        float("inf"),
        "",
        "4",
        "x:2",
        "local",
        "\ud800",
        {},
    ]

    def value(depth):
        if depth == 0 or rng.random() < 0.5:
            return rng.choice(atoms)
        return [value(depth - 1) for _ in range(rng.randrange(4))]

    accepted = 0
    for key in KEYS:
        for _ in range(60):
            try:
                config = Config.from_dict({key: value(3)})
            except InputError:
                continue
            assert Config.from_dict(json.loads(json.dumps(config.to_dict()))) == config
            accepted += 1
    assert accepted > 100


def test_reading_a_config_loads_neither_tensorflow_nor_numpy():
    script = (
        "import sys; from gptmesh.config import load_config; load_config('gpt2_small');"
        "sys.exit(bool({'tensorflow', 'numpy'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


def test_the_reference_page_is_current():
    page = Path(__file__).parents[2] / "docs" / "config.md"
    remedy = "run: python -m gptmesh.config.reference_page > docs/config.md"
    assert page.read_text(encoding="utf-8") == reference_page(), remedy


def test_a_value_that_json_cannot_hold_is_refused_inside_an_object():
    with pytest.raises(InputError, match="without NaN or infinity"):
        Config(chat_template_kwargs={"limit": [float("inf")]})
