"""Data sets by name and subset, against a stand-in for the hub on this computer."""

import hashlib
import http.server
import json
import os
import threading

import pytest
from huggingface_hub import constants

from gptmesh.data import read_documents
from gptmesh.data.readers.data_files import find_text_files
from gptmesh.errors import InputError
from tests.helpers import run_command

COMMIT = "a" * 40
CARD = """\
---
configs:
- config_name: en
  data_files:
  - split: train
    path: en/a-*
  - split: validation
    path: [en/b.jsonl]
  - split: test
    path: en/c.jsonl
- config_name: no
  data_dir: no
- config_name: chat
  data_files:
  - {split: train_sft, path: en/b.jsonl}
  - {split: train_gen, path: en/c.jsonl}
---
About it.
"""


def rows(*names):
    """Each file's one document is its name."""
    return {name: json.dumps({"text": name}) + "\n" for name in names}


SUBSETS = {"README.md": CARD} | rows(
    *("en/a-0.jsonl", "en/a-1.jsonl", "en/a-old/0.jsonl", "en/b.jsonl", "en/c.jsonl"),
    *("no/train.jsonl", "no/test.jsonl"),
)
DATA_SETS = {
    "someone/plain-1.5": {"README.md": "About it.", ".gitattributes": ""}
    | rows("data/train-0.jsonl", "data/validation-0.jsonl", "data/test-0.jsonl"),
    "someone/subsets": SUBSETS,
    "someone/script": {"script.py": "raise SystemExit", "dataset_infos.json": "{}"},
}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        self.wfile.write(self.answer())

    def answer(self):
        self.server.asked.append(self.path)
        _, owner, name, *rest = self.path.removeprefix("/api").strip("/").split("/", 5)
        files, content = DATA_SETS.get(f"{owner}/{name}"), b""
        if files and self.path.startswith("/api"):
            siblings = [{"rfilename": file} for file in files]
            content = json.dumps({"id": name, "sha": COMMIT, "siblings": siblings}).encode()
        elif files:
            content = files[rest[-1]].encode()
        self.send_response(200 if files else 404)
        if not files:
            self.send_header("X-Error-Code", "GatedRepo" if name == "gated" else "RepoNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.asked, endpoint = [], f"http://127.0.0.1:{server.server_port}"
    variables = {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "hf"), "no_proxy": "127.0.0.1"}
    variables |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    variables |= {"HF_HUB_CACHE": str(tmp_path / "hf/hub"), "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    # In this process the library has read its variables already.
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": template,
        "HF_HUB_CACHE": variables["HF_HUB_CACHE"],
        "HF_ASSETS_CACHE": str(tmp_path / "hf/assets"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.chdir(tmp_path)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(params=["hub", "folder"])
def subsets(request, hub, write):
    if request.param == "folder":
        for name, content in SUBSETS.items():
            write(f"someone/subsets/{name}", content.replace("\n", "\r\n"))
    return "someone/subsets"


def splits(name):
    files = find_text_files(name, "text")
    return [
        list(read_documents(paths)) if paths else [] for paths in (files.text, files.validation)
    ]


def test_a_name_gives_its_splits_and_says_where_from(hub, caplog):
    assert splits("someone/plain-1.5") == [["data/train-0.jsonl"], ["data/validation-0.jsonl"]]
    assert list(read_documents("someone/plain-1.5@v1::test")) == ["data/test-0.jsonl"]
    assert "is no local file, and is read from the Hugging Face hub" in caplog.text
    assert any(path.endswith("/revision/v1") for path in hub.asked)


def test_a_subset_is_the_files_that_its_readme_declares(subsets, hub):
    assert splits(f"{subsets}:en") == [["en/a-0.jsonl", "en/a-1.jsonl"], ["en/b.jsonl"]]
    assert not any(path.endswith(("c.jsonl", "train.jsonl")) for path in hub.asked)
    assert splits(f"{subsets}:no") == [["no/train.jsonl"], []]
    assert splits(f"{subsets}:chat:train_gen") == [["en/c.jsonl"], []]
    assert list(read_documents(f"{subsets}:en")) == ["en/b.jsonl"]


def test_an_open_choice_is_refused_with_what_to_type(subsets):
    for choice, message in {
        "": "several subsets. Choose from en, no, chat, as in someone/subsets:en",
        ":fr": 'no subset "fr"',
        ":chat": "as in someone/subsets:chat:train_sft",
        ":en:dev": 'no split "dev". Choose from train, validation, test',
    }.items():
        with pytest.raises(InputError, match=message):
            splits(subsets + choice)


def test_the_default_subset_needs_no_choice(write, tmp_path):
    for name, content in SUBSETS.items():
        write(name, content.replace("  data_dir", "  default: true\n  data_dir"))
    assert splits(tmp_path) == [["no/train.jsonl"], []]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("someone/script", r"script \(script.py\), which is never run"),
        ("someone/gated", "is a gated data set"),
        ("someone/typo", "no such file, and no data set on the Hugging Face hub"),
    ],
)
def test_what_cannot_be_read_is_refused_before_any_download(name, message, hub):
    with pytest.raises(InputError, match=message):
        splits(name)
    assert all(path.startswith("/api") for path in hub.asked)


def test_a_mistyped_path_is_not_sent_to_the_hub(hub, write):
    write("someone/text.txt", "Mine.")
    for name in ("someone/plain-1.5", "data/chats.jsonl", "chats", "./a/b", "a/b/c", "a/b*"):
        with pytest.raises(InputError, match="no file has this name or matches it"):
            splits(name)
    assert not hub.asked
    assert splits("hf://datasets/someone/plain-1.5")[0] == ["data/train-0.jsonl"]


def test_offline_the_cache_gives_a_whole_split_or_none(hub, monkeypatch):
    online = splits("someone/subsets:en")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.asked.clear()
    assert splits("someone/subsets:en") == online
    os.remove(find_text_files("someone/subsets:en", "text").text[1])
    with pytest.raises(InputError, match="fetching it from the Hugging Face hub failed"):
        splits("someone/subsets:en")
    assert not hub.asked


def test_prepare_takes_a_name_at_the_endpoint_of_the_environment(hub, tmp_path):
    result = run_command("prepare", "someone/subsets:en", "--tokenizer=bytes", "--output=out")
    assert result.returncode == 0, result.stderr
    manifest = json.loads((tmp_path / "out/dataset.json").read_text())
    assert (manifest["train"]["n_documents"], manifest["eval"]["n_documents"]) == (2, 1)
