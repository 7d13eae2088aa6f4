"""The manual's links lead somewhere, and its commands and programs run."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import zstandard

from tests.chat_data import CHATML, conversations, preferences, save_chat_model, turn, write_rows
from tests.forked import start, status_of
from tests.helpers import TEXT, TEXT_RUN
from tests.interop import llama_cpp
from tests.interop.tiny_models import save_their_model, their_model
from tests.processes import in_private_network

ROOT = Path(__file__).parent.parent
PAGES = {
    path.stem: path
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
}
NOT_RUN = (
    *("pip install", "tests/run"),  # `.ci/run` does these itself.
    "python -m benchmarks",  # These take an hour, on an idle machine.
    "gptmesh.harness",  # It fetches a task's data; test_real_models.py gives it local tasks.
    "--tpu ",
)
# Replaces the command, and makes each job short. It only notes the words and the input of one
# that starts no job, which then runs without a new import of TensorFlow.
SHORTENED = """\
set -euo pipefail
gptmesh() {
  local short=()
  case " $* " in
    *" --watch "* | *" --check_dataset "* | *" --predict "*) ;;
    *" eval "*) short=(--limit 1) ;;
    *" predict "*) short=(--max-tokens 3) ;;
    *" train grpo "* | *" distill_on_policy=true "*)
      short=(--set train_steps=2 --set eval_steps=1 --set grpo_max_tokens=3) ;;
    *" train "* | " --model "*)
      short=(--set train_steps=2 --set eval_steps=1 --set n_ctx=32 --set train_batch_size=2) ;;
  esac
  if [ "$1" = launch ]; then
    python -m gptmesh "$@" "${short[@]}"
  else
    printf '%s\\0' "$@" "${short[@]}" >../words && cat >../input
  fi
}
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text("utf-8"), re.M | re.S)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [line for line in lines if not any(words in line for words in NOT_RUN)]


def anchors(path):
    headings = re.findall(r"^#+ (.+)", path.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", PAGES[page].read_text("utf-8"), flags=re.M | re.S)
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        name, _, anchor = link.partition("#")
        target = PAGES[page].parent / name if name else PAGES[page]
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_readme_lists_every_page():
    listed = re.findall(r"\((?:docs/)?([\w-]+)\.md\) \|", PAGES["README"].read_text("utf-8"))
    assert {"README", *listed} == set(PAGES)


@pytest.fixture(scope="module")
def readers_files(tmp_path_factory):
    """What the manual takes its reader to have."""
    folder = tmp_path_factory.mktemp("reader")
    for name in ("my.txt", "books/one.txt", "text/one.txt"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("Once upon a time, ROMEO: " + TEXT * 40, "utf-8")
    (folder / "mine.py").write_text(blocks("extending", "python")[0])
    (folder / "prompt.txt").write_text("The cat")
    (folder / "web").mkdir()
    lines = (json.dumps({"text": TEXT}) + "\n") * 3
    (folder / "web/pages.jsonl.zst").write_bytes(zstandard.compress(lines.encode()))
    (folder / "configs").mkdir()
    own = {"datasets": [["mine", None, None, None]], "model_path": "runs/my_config"}
    (folder / "configs/my_config.json").write_text(json.dumps(TEXT_RUN | own))
    shutil.copytree(ROOT / "data_scripts", folder / "data_scripts")
    write_gpt_neo_checkpoint(folder)
    write_rows(folder / "chats.jsonl", conversations(6))
    write_rows(folder / "held-out.jsonl", conversations(2, seed=1))
    write_rows(folder / "pairs.jsonl", preferences(6))
    # A folder is found before a hub model of its name. It stands in for the real one.
    save_chat_model(folder / "HuggingFaceTB/SmolLM2-135M-Instruct", intermediate_size=64)
    for family, name in ("gpt_neox", "pythia-70m"), ("gpt_neo", "gpt-neo-125m"):
        base = their_model(family, max_position_embeddings=2048)
        save_their_model(base, folder / "EleutherAI" / name)
    (folder / "chatml.jinja").write_text(CHATML)
    return folder


@pytest.fixture(scope="module")
def quickstart_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("quickstart")
    keys = "train_steps=2", "eval_steps=1", f"model_path={run}"
    assert status_of(start("quickstart", *(f"--set={key}" for key in keys))) == 0
    return run


def write_gpt_neo_checkpoint(folder):
    from tests.neo.test_checkpoint import CONFIG, neo_variables, save

    variables = neo_variables(their_model("gpt_neo"))
    slots = {name + end: abs(x) for name, x in variables.items() for end in ("/adam_m", "/adam_v")}
    (folder / "neo-checkpoints").mkdir()
    save(folder / "neo-checkpoints", variables | slots)
    (folder / "neo.json").write_text(json.dumps(CONFIG.to_dict() | {"tokenizer": "bytes"}))


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [name for name in PAGES if name != "serving" and commands(name) + blocks(name, "python")],
)
def test_a_pages_commands_and_programs_run(page, readers_files, request, tmp_path, monkeypatch):
    folder = shutil.copytree(readers_files, tmp_path / "project")
    script, program = "\n".join(commands(page)), "\n".join(blocks(page, "python"))
    if "download.py" in script:  # With the files there, it fetches nothing.
        (folder / "data").mkdir()
        for name in ("tinyshakespeare.txt", "lambada_test.jsonl"):
            shutil.copy(request.getfixturevalue("test_data") / name, folder / "data")
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": str(ROOT),
    }
    options = {"cwd": folder, "env": environment, "stdin": subprocess.DEVNULL}
    monkeypatch.chdir(folder)
    words, log = tmp_path / "words", tmp_path / "log"

    def run(*arguments):
        result = subprocess.run(arguments, capture_output=True, text=True, **options)
        assert result.returncode == 0, result.stderr

    if "runs/quickstart" in script + program:
        shutil.copytree(request.getfixturevalue("quickstart_run"), folder / "runs/quickstart")
    for line in commands(page):
        shell = ["bash", "-c", SHORTENED + line]
        run(*in_private_network(shell) if "gptmesh launch" in line else shell)
        if words.exists():
            started = start(*words.read_text().split("\0")[:-1], stdin=tmp_path / "input", log=log)
            assert status_of(started) == 0, log.read_text()
            words.unlink()
    run(sys.executable, "-c", program)


@pytest.mark.slow
def test_an_openai_client_gets_the_trained_answer_from_llama_server(tmp_path, monkeypatch, capsys):
    llama_cpp.require("llama-server")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    base = save_chat_model(tmp_path / "base", intermediate_size=64)
    answers = {"Name a river.": "The Nile.", "Name a sea.": "Baltic!"}
    rows = [{"messages": [turn("user", q), turn("assistant", a)]} for q, a in answers.items()]
    data = write_rows(tmp_path / "chats.jsonl", rows)
    keys = {"init_from": base, "lora_rank": 0, "lora_alpha": "null", "lr": 0.01, "n_ctx": 128}
    keys |= {"train_steps": 100, "eval_fraction": 0, "eval_steps": 0}
    settings = (f"--set={key}={value}" for key, value in keys.items())
    log = tmp_path / "log"
    assert status_of(start("train", "chat", "--data", data, *settings, log=log)) == 0, (
        log.read_text()
    )

    port = llama_cpp.free_port()
    export, serve, program = (
        text.replace("8080", str(port))
        for text in commands("serving") + blocks("serving", "python")
    )
    assert status_of(start(*shlex.split(export)[1:], log=log)) == 0, log.read_text()
    with llama_cpp.serving(shlex.split(serve), port):
        exec(program, {})
    assert capsys.readouterr().out == "The Nile.\n"
