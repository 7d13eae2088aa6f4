import json
import shutil

import pytest

from gptmesh.config import (
    SHAPE_KEYS,
    Config,
    DatasetRef,
    is_run_folder,
    load_config,
    read_config_values,
    resolve,
    shipped_configs,
    write_run_config,
)
from gptmesh.errors import InputError, naming_flags

CLEAN = '{\n"n_layer": 2,\n"lr": 0.001,\n"qkv_bias": false,\n"datasets": ["é//x"]\n}\n'


@pytest.fixture
def save(tmp_path):
    def save(content):
        path = tmp_path / "mine.json"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return save


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        "// mine\n" + CLEAN.replace("2,", "2, /* small */"),
        CLEAN.replace('"]', '",],'),
        CLEAN.replace("2", '"2"').replace("0.001", '"1e-3"').replace("false", '"false"'),
        CLEAN.replace("2", "2.0"),
        CLEAN.replace("{", '{"$schema": "./gptmesh.schema.json",'),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(save, content):
    expected = Config(n_layer=2, lr=1e-3, qkv_bias=False, datasets=["é//x"], model_path="runs/mine")
    assert load_config(save(content)) == expected


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is empty"),
        ("[1]", "Write an object"),
        ('{"lr": 1, "lr": 2}', '"lr" stands twice'),
        ('{"lr": 1, /* again */ "lr": 2}', '"lr" stands twice'),
        ('{\n"lr": 1\n"seed": 2}', "line 3: not valid JSON"),
        (CLEAN.encode("latin-1"), "line 5: is not UTF-8"),
        ("[" * 100_000, "nested too deeply"),
        ('{"a":' * 17 + "1" + "}" * 17, "nested too deeply"),
        ('{"a":' * 16 + "1," + "}" * 16, 'unknown key "a"'),
        (" " * 5_000_000, "too large"),
        ('{"seed": [' + "1," * 40_000 + "]}", "no comments or trailing commas"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_file_is_named_with_the_cause(save, content, words):
    path = save(content)
    with pytest.raises(InputError) as caught:
        load_config(path)
    assert str(caught.value).startswith(path)
    assert words in str(caught.value)


def test_overrides_are_json_or_else_text(save):
    overrides = ["lr=1", "lr=3e-4", "eval_steps=null", "model_path=1.10", "datasets=a=b"]
    config = load_config(save(CLEAN), [*overrides, 'sample_prompts=["x", "y"]', "train_steps=1e4"])
    assert (config.lr, config.eval_steps, config.train_steps) == (3e-4, None, 10_000)
    assert (config.model_path, config.datasets) == ("1.10", (DatasetRef("a=b"),))
    assert config.sample_prompts == ("x", "y")


def test_an_override_can_replace_a_value_that_would_be_refused(save):
    path = save('{"opt_name": "adafactor", "rezero": true}')
    assert load_config(path, ["opt_name=adam", "rezero=false"]).opt_name == "adam"


@pytest.mark.parametrize(
    ("override", "words"),
    [("lr", "key=value"), ("n_lyer=2", 'Did you mean "n_layer"'), ("lr=fast", '"lr" is "fast"')],
)
def test_a_bad_override_is_blamed_on_the_flag(save, override, words):
    with pytest.raises(InputError, match=f"^--set: .*{words}"), naming_flags():
        load_config(save(CLEAN), [override])


def test_given_values_win_over_defaults_and_are_checked_together_only_then(save, tmp_path):
    given = read_config_values(save('{"n_head": "12"}'), ["seed=3"])
    assert (given.values, given.overridden) == ({"n_head": 12, "seed": 3}, {"seed"})
    assert (given.config_dir, given.is_run_folder) == (str(tmp_path), False)
    config = given.build(n_head=2, n_embd=24)
    assert (config.n_head, config.n_embd) == (12, 24)


@pytest.mark.parametrize(
    ("purpose", "expected"),
    [
        ("fine-tune", (3, 99, 0, 0, 32, None, 2)),
        ("resume", (3, 99, 4, 0, 32, None, 2)),
        ("load", (3, 99, 4, 7, 64, None, 2)),
    ],
)
def test_what_is_inherited_from_a_stored_model(purpose, expected, save):
    stored = Config(n_layer=3, n_vocab=99, lora_rank=4, seed=7, n_ctx=64, mesh_shape="x:1", lr=5)
    given = read_config_values(save('{"n_ctx": 32, "n_vocab": null, "lr": 1}'), ["lr=2"])
    config = resolve(given, vars(stored.replace(pipeline_interleave=2)), purpose)
    assert config.pipeline_interleave == 1
    keys = ("n_layer", "n_vocab", "lora_rank", "seed", "n_ctx", "mesh_shape", "lr")
    assert tuple(getattr(config, key) for key in keys) == expected


def test_a_length_that_is_overridden_replaces_the_files_other_one(save):
    path = save('{"train_steps": 5, "train_epochs": 2}')
    assert load_config(path, ["train_steps=7"]).train_epochs is None
    assert "train_steps" not in read_config_values(path, ["train_epochs=3"]).values


def test_a_length_that_is_overridden_drops_only_the_files_floor(save):
    path = save('{"train_epochs": 2, "min_train_steps": 9}')
    assert load_config(path, ["lr=1"]).min_train_steps == 9
    assert load_config(path, ["train_epochs=1"]).min_train_steps == 0
    assert load_config(path, ["train_steps=1"]).min_train_steps == 0
    assert load_config(path, ["train_epochs=1", "min_train_steps=5"]).min_train_steps == 5


def test_a_run_folder_can_be_moved(tmp_path):
    config = Config(n_layer=3, datasets=[["a", 2, "chunks", 1]], model_path=str(tmp_path / "old"))
    write_run_config(config.model_path, config)
    moved = str(shutil.move(config.model_path, tmp_path / "new [1]"))
    assert read_config_values(moved).is_run_folder
    assert load_config(moved + "/") == config.replace(model_path=moved)


def test_a_run_remembers_where_its_dataset_configs_are(save, tmp_path):
    (tmp_path / "dataset_configs").mkdir()
    run = str(tmp_path / "run")
    write_run_config(run, load_config(save(CLEAN)))
    write_run_config(run, load_config(run))
    assert load_config(run).config_dir == str(tmp_path)


def test_a_run_from_a_newer_version_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"format_version": 2, "new_key": 1}')
    with pytest.raises(InputError, match=r"format version 2.*Upgrade"):
        load_config(str(tmp_path))


def test_a_hugging_face_folder_is_not_a_run_folder(tmp_path):
    assert not is_run_folder(str(tmp_path))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "n_layer": 2}))
    assert not is_run_folder(str(tmp_path))
    with pytest.raises(InputError, match="not a run folder"):
        load_config(str(tmp_path))


def test_a_mistyped_shipped_name_gets_the_nearest():
    with pytest.raises(InputError, match='Did you mean "gpt3_XL"'):
        load_config("gpt3_xl")


@pytest.mark.parametrize("name", shipped_configs())
def test_shipped_configs_load_by_name_from_any_folder(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).mkdir()
    assert load_config(name) == load_config(shipped_configs()[name])


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("gpt2_small", 0.124),
        ("gpt3_small", 0.125),
        ("gpt3_medium", 0.35),
        ("gpt3_large", 0.76),
        ("gpt3_XL", 1.3),
        ("gpt3_2-7B", 2.7),
        ("gpt3_6-7B", 6.7),
        ("gpt3_13B", 13),
    ],
)
def test_shipped_models_have_the_size_in_their_name(name, billions):
    config = load_config(name)
    parameters = config.n_embd * (12 * config.n_layer * config.n_embd + 50257 + config.n_ctx)
    assert parameters / 1e9 == pytest.approx(billions, rel=0.02)
    assert set(config.layout_rules.values()) == set(config.mesh_axes)


def test_the_finetune_recipe_leaves_the_shape_to_its_source():
    assert set(read_config_values("finetune").values) & set(SHAPE_KEYS) == {"n_ctx"}


def test_published_gpt_neo_configs_load(test_data):
    paths = sorted((test_data / "gpt-neo-configs").glob("*.json"))
    assert len(paths) == 10
    for path in paths:
        assert load_config(str(path)).n_devices in (64, 256)
