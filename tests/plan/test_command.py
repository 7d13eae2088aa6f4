import json
import subprocess
import sys

import pytest

from gptmesh.config import load_config, write_run_config
from gptmesh.plan.units import parse_amount
from tests.helpers import small_config

PUBLISHED = [
    *("gpt2_small", "gpt3_small_256", "gpt3_PAR_small_256", "gpt3_medium_256", "gpt3_large_256"),
    *("gpt3_XL_256_Pile", "gpt3_2-7B_256", "gpt3_6-7B_256", "gpt3_13B_256", "gpt3_13B_256_Pile"),
]


@pytest.fixture
def plan(cli):
    def run(*arguments):
        status, output, _ = cli("plan", *arguments, "--json")
        assert status == 0
        return json.loads(output)

    return run


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_configs_give_their_parameter_counts(name, test_data, plan):
    path = test_data / "gpt-neo-configs" / f"{name}.json"
    keys = json.loads(path.read_text())
    d, kinds = keys["n_embd"], [k for pattern, n in keys["attention_types"] for k in pattern * n]
    attention, mlp, norm = 4 * d * d + 4 * d, 8 * d * d + 5 * d, 2 * d
    expected = (keys["n_vocab"] + keys["n_ctx"]) * d + norm
    expected += sum((attention + norm) * (kind != "none") + mlp + norm for kind in kinds)
    result = plan(path, "--devices", 1, "--memory", "1T")
    assert result["parameters"] == expected
    assert result["config"]["layout"] == keys["layout"]


def test_planning_never_loads_tensorflow():
    script = (
        "import sys; from gptmesh.cli.main import main; main(['plan', 'gpt3_XL']); "
        "assert 'tensorflow' not in sys.modules"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Parameters: 1,315,575,808" in result.stdout
    assert "projections" in result.stdout


def test_the_flags_give_the_layout_that_they_are_shown_for(plan):
    machine = ("gpt3_large", "--devices", 8, "--memory", "4G", "--hardware", "gpu")
    layouts = plan(*machine)["best"]
    assert layouts[0]["fits"]
    for layout in layouts:
        assert plan(*machine, *layout["flags"])["config"] == layout | {"flags": []}


def test_slower_links_make_a_step_wait_as_much_longer(plan):
    fast, slow = (
        plan("gpt2_small", "--hardware", "tpu", "--bandwidth", rate)["config"]
        for rate in ("2G", "1G")
    )
    assert slow["step_seconds"] - fast["step_seconds"] == pytest.approx(fast["bytes_sent"] / 2e9)


@pytest.mark.parametrize(("model", "n_vocab"), [("quickstart", 257), ("gpt3_small", 50257)])
def test_an_assumed_vocabulary_is_announced(model, n_vocab, cli):
    _, output, messages = cli("plan", model, "--devices", 1, "--json")
    assert json.loads(output)["n_vocab"] == n_vocab
    assert f"assumes {n_vocab}" in messages


def test_a_fine_tuning_run_has_the_shape_of_its_source(tmp_path, plan):
    write_run_config(str(tmp_path), small_config(n_ctx=load_config("finetune").n_ctx))
    tuned = plan("finetune", "--set", f"init_from={tmp_path}", "--set", "lora_rank=2")
    assert tuned["parameters"] - tuned["trainable_parameters"] == plan(tmp_path)["parameters"]


@pytest.mark.parametrize(("devices", "message"), [(7, "multiple of 7"), (2**21, "at most")])
def test_an_unusable_number_of_devices_is_refused(devices, message, cli):
    status, output, messages = cli("plan", "quickstart", "--devices", devices)
    assert (status, output) == (2, "")
    assert message in messages


def test_amounts_are_read_in_the_usual_units():
    sizes = [parse_amount(text, binary=True) for text in ("16G", "16GiB", "1.5 tb", "1e3", "2k")]
    assert sizes == [2**34, 2**34, 1.5e12, 1000, 2048]
    assert parse_amount("25G", binary=False) == 25e9
    for text in ("", "G", "0", "-1G", "1.2.3", "nan", "1e99", "16 gigs"):
        with pytest.raises(ValueError):
            parse_amount(text, binary=True)
