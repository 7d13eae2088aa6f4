"""`gptmesh --model NAME`, and GPT-Neo's published configs."""

import json
import math
import os
import pty
import subprocess
from pathlib import Path

import pytest

from gptmesh.cli.main import build_parser, main
from gptmesh.cli.terminal import Parser
from gptmesh.config import load_config
from gptmesh.neo import DEFAULTS, command_line
from gptmesh.neo.scripts import create_tfrecords
from gptmesh.tokenizer import load_tokenizer
from tests.helpers import TEXT, TEXT_RUN, command, logged
from tests.sizes import sized

pytestmark = pytest.mark.usefixtures("uncompiled")

WITH_A_DATASET_CONFIG = ["gpt2_small", "gpt3_13B_256_Pile", "gpt3_XL_256_Pile"]
WITHOUT_ONE = [
    f"gpt3_{size}_256" for size in ("13B", "2-7B", "6-7B", "PAR_small", "large", "medium", "small")
]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A working folder as GPT-Neo's users have it."""
    monkeypatch.chdir(tmp_path)
    Path("text").mkdir()
    for number in range(30):
        Path(f"text/{number}.txt").write_text(TEXT[:130], "utf-8")
    load_tokenizer("bytes").save("bytes.json")
    flags = "--input_dir text --name mine --encoder_path bytes.json --write_dataset_config"
    assert main([*flags.split(), "--chunk_size", "16"], create_tfrecords) == 0
    edit("configs/dataset_configs/mine.json", eval_path="tfrecords/mine_*.tfrecords")
    keys = {"datasets": [["mine", None, None, None]], "model_path": "run", "train_steps": 2}
    Path("configs/tiny.json").write_text(json.dumps(TEXT_RUN | keys | {"eval_steps": 1}))


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def translated(*words):
    """The parsed command that GPT-Neo's words become."""
    ours = command_line.translate(words, Parser())
    return build_parser().parse_args(ours)


@pytest.mark.slow
def test_its_flags_train_sample_evaluate_and_export(cli):
    status, _, errors = cli("--model", "tiny", "--steps_per_checkpoint", 1, "--sacred_id", 7)
    assert status == 0 and "--sacred_id has no effect" in errors
    assert DEFAULTS.items() <= load_config("run").to_dict().items()
    assert sorted(os.listdir("run/checkpoints")) == ["step-1", "step-2"]

    Path("prompt.txt").write_text("Once upon")
    two = "--set", "predict_batch_size=2"
    status, output, _ = cli("--predict", "--prompt", "prompt.txt", "--model", "tiny", *two)
    _, first, second = output.split("Once upon")
    assert status == 0 and first.strip() != second.strip()

    figures = dict(map(str.split, cli("--model=configs/tiny.json", "--eval")[1].splitlines()))
    assert float(figures["loss"]) == pytest.approx(
        logged(Path("run"), "eval")[-1]["loss"], abs=1e-4
    )

    assert cli("--model", "tiny", "--export")[0] == 0
    assert len(list(Path("export").glob("[0-9]*/saved_model.pb"))) == 1

    metrics = Path("run/metrics.jsonl").read_text()
    assert cli("--model", "tiny", "--new", "--set", "train_steps=0")[0] == 0
    assert Path("run.old-1/metrics.jsonl").read_text() == metrics


def test_the_flags_about_devices_reach_the_train_command():
    flags = [
        "--gpu_ids",
        "device:GPU:0",
        "device:GPU:1",
        "--tpu",
        "pod",
        "--auto_layout_and_mesh_shape",
    ]
    ours, direct = (
        translated("--model", "tiny", *flags),
        build_parser().parse_args(["train", "configs/tiny.json", *flags]),
    )
    assert vars(ours) | {"overrides": []} == vars(direct)


def test_its_defaults_yield_to_the_config_to_pretrained_weights_and_to_an_existing_run():
    def settings(*flags):
        args = translated("--model", "tiny", *flags)
        config = load_config(args.model, args.overrides)
        return config.bias_correction, config.scale_attention, config.qkv_bias

    assert settings() == (False, False, False)
    assert settings("--set", "init_from=elsewhere") == (False, True, True)
    Path("run").mkdir()
    Path("run/config.json").write_text('{"format_version": 1, "bias_correction": true}')
    assert settings() == (True, False, False)
    edit("configs/tiny.json", qkv_bias=True)
    assert settings("--new") == (False, False, True)


def test_entmax_sampling_sets_its_key():
    args = translated("--model", "tiny", "--entmax_sampling")
    assert load_config(args.model, args.overrides).entmax_sampling


def test_check_dataset_prints_rows_as_text_and_starts_no_run(cli):
    status, output, _ = cli("--model", "tiny", "--check_dataset")
    rows = [part.partition("\n")[2][:-1] for part in output.split("\n--- row ")[1:]]
    assert status == 0 and len(rows) == 4 and not Path("run").exists()
    assert all(row.strip("\ufffd") in f"{TEXT[:130]}<|endoftext|>" * 2 for row in rows)
    masked = "--set", "mlm_training=true", "--set", "mlm_mask_prob=0.5"
    assert "<257>" in cli("--model", "tiny", "--check_dataset", *masked)[1]


def test_a_config_elsewhere_finds_its_dataset_in_the_configs_folder(cli):
    Path("configs/tiny.json").rename("text/tiny.json")
    assert cli("--model", "text/tiny.json", "--check_dataset")[0] == 0


def test_control_characters_in_a_sample_reach_a_real_terminal_escaped():
    Path("text/0.txt").write_text("\x1b]0;title\x07\x9b" * 99, "utf-8")
    flags = "--input_dir text --name raw --encoder_path bytes.json --minimum_size 200"
    assert (
        main([*flags.split(), "--chunk_size=16", "--write_dataset_config"], create_tfrecords) == 0
    )
    ours, theirs = pty.openpty()
    arguments = command("--model", "tiny", "--check_dataset", "--set", "datasets=raw")
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run(arguments, stdout=theirs, check=True, env=environment)
    shown = os.read(ours, 4096).decode()
    os.close(ours), os.close(theirs)
    assert "\\x1b" in shown and shown.replace("\r\n", "").isprintable()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--model", "tinny"], 'no configs/tinny.json. Did you mean "tiny"?'),
        (["--model", "gpt2_small.json"], "no such file"),
        (["--model", "tiny", "--predict"], "holds no run"),
        (["--model", "tiny", "--set", "n_vocab=100"], "has a vocabulary of 257"),
    ],
)
def test_what_cannot_work_says_why(arguments, words, cli):
    status, _, errors = cli(*arguments)
    assert status == 2 and words in errors


@pytest.mark.parametrize("name", WITHOUT_ONE)
def test_a_published_config_whose_dataset_config_was_never_published_says_so(name, test_data, cli):
    status, _, errors = cli("--model", test_data / f"gpt-neo-configs/{name}.json")
    assert status == 2 and errors.count("\n") == 1
    assert f"{name}.json: " in errors and "dataset_configs/openwebtext-documents.json" in errors


def test_the_published_example_of_a_dataset_config_is_told_that_its_ids_are_swapped(test_data, cli):
    example = json.loads((test_data / "gpt-neo-configs/dataset_configs/example.json").read_text())
    # GPT-Neo's `train_tokenizer.py` gives these two the ids 0 and 1.
    tokenizer = json.loads(load_tokenizer("bytes").to_json()) | {"added_tokens": []}
    spellings = ["<|endoftext|>", "<|padding|>", *list(tokenizer["model"]["vocab"])[:256]]
    tokenizer["model"]["vocab"] = {spelling: id_ for id_, spelling in enumerate(spellings)}
    Path("theirs.json").write_text(json.dumps(tokenizer))
    edit(
        "configs/dataset_configs/mine.json", tokenizer_path="theirs.json", eos_id=example["eos_id"]
    )
    assert "is the tokenizer's <|padding|>" in cli("--model", "tiny", "--check_dataset")[2]


@pytest.mark.parametrize("name", sized(slow=WITH_A_DATASET_CONFIG, release=WITHOUT_ONE))
def test_a_published_config_trains_three_steps_in_its_own_layout(name, test_data, cli):
    path = test_data / f"gpt-neo-configs/{name}.json"
    published = load_config(str(path))
    patterns = [[kinds, 1] for kinds, _ in published.to_dict()["attention_types"]]
    changes = {
        "n_layer": sum(len(kinds) for kinds, _ in patterns),
        "attention_types": patterns,
        **{"n_embd": 16, "n_head": 2, "n_ctx": 16, "n_vocab": 257, "local_attention_radius": 4},
        **{"train_batch_size": 4, "eval_batch_size": 4},
        "tokens_per_mb_per_replica": published.tokens_per_mb_per_replica and 16,
        "mesh_shape": ",".join(f"{axis}:2" for axis in published.mesh_axes),
        "datasets": [["mine", ref.stitch, ref.mode, ref.weight] for ref in published.datasets],
        **{"train_steps": 3, "warmup_steps": 1, "log_every": 1, "model_path": "run"},
    }
    overrides = [f"--set={key}={json.dumps(value)}" for key, value in changes.items()]
    status, _, errors = cli("--model", path, *overrides)
    assert status == 0, errors
    used, lines = load_config("run"), logged(Path("run"), "train")
    assert (used.layout, used.precision) == (published.layout, published.precision)
    assert [line["step"] for line in lines] == [1, 2, 3]
    assert lines[0]["loss"] == pytest.approx(math.log(257), abs=0.1)
    assert all(0 < line["grad_norm"] < math.inf for line in lines)
    assert bool(logged(Path("run"), "eval")) == bool(published.eval_steps)
    assert Path("run/samples.jsonl").exists() == bool(published.predict_steps)


def test_flags_that_a_mode_does_not_use_are_named(cli):
    flags = ["--gpu_ids", "--entmax_sampling", "--steps_per_checkpoint", "--prompt", "--tpu"]
    values = [["0"], [], ["5"], ["prompt.txt"], ["name"]]
    words = [word for flag, own in zip(flags, values, strict=True) for word in (flag, *own)]
    status, _, errors = cli("--model", "tiny", "--check_dataset", *words)
    assert status == 0 and [flag for flag in flags if f"{flag} has " not in errors] == []
