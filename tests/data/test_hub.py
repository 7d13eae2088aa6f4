"""Data sets by name and subset, against a stand-in for the hub on this computer."""

import hashlib
import http.server
import json
import os
import sys
import threading
import urllib.parse
from pathlib import Path

import pytest
from huggingface_hub import constants, file_download

from gptmesh.data.readers.inputs import find_files
from gptmesh.errors import InputError
from tests.helpers import run_command

COMMIT = "a" * 40
HUB = "hf://datasets/someone"
PAGE = 3  # Entries in one answer of the hub.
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
- config_name: 'no'
  data_dir: 'no'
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
    "someone/shards": rows(*(f"train-{number}.jsonl" for number in range(8))),
    "someone/pages": rows("a.md", "intro.md", "testing.md", "training.md"),
    "someone/script": {"script.py": "raise SystemExit", "dataset_infos.json": "{}"},
}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        self.wfile.write(self.answer())

    def answer(self):
        self.server.asked.append(self.path)
        path, _, query = self.path.partition("?")
        _, owner, name, *rest = path.removeprefix("/api").strip("/").split("/", 5)
        files, content, later = DATA_SETS.get(f"{owner}/{name}"), b"", None
        if files and rest[:1] == ["tree"]:
            start = int(urllib.parse.parse_qs(query).get("cursor", [0])[0])
            entries = [{"type": "directory", "path": "data", "oid": COMMIT}]
            entries += [{"type": "file", "path": x, "size": 1, "oid": COMMIT} for x in files]
            content = json.dumps(entries[start : start + PAGE]).encode()
            later = entries[start + PAGE :] and f"{path}?cursor={start + PAGE}"
        elif files and path.startswith("/api"):
            siblings = [{"rfilename": file} for file in files][:PAGE]
            content = json.dumps({"id": name, "sha": COMMIT, "siblings": siblings}).encode()
        elif files:
            content = files[rest[-1]].encode()
        self.send_response(200 if files else 404)
        if later:
            self.send_header("Link", f'<http://{self.headers["Host"]}{later}>; rel="next"')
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
    # Versions before 1.0 keep a copy there.
    monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    monkeypatch.chdir(tmp_path)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(params=["hub", "folder"])
def subsets(request, hub, write):
    if request.param == "hub":
        return f"{HUB}/subsets"
    for name, content in SUBSETS.items():
        write(f"subsets/{name}", content.replace("\n", "\r\n"))
    write("subsets/subsets.py", "raise SystemExit")  # Where `datasets` looks for a script.
    return "subsets"


def find(name, to_score=False):
    return find_files(name, lambda path: None, to_score)


def splits(name, to_score=False):
    """Read from the files, which shows that they were fetched."""
    files = find(name, to_score)
    parts = (files.text, files.validation)
    return [[json.loads(Path(path).read_text())["text"] for path in part] for part in parts]


def test_a_name_gives_its_splits(hub):
    assert splits(f"{HUB}/plain-1.5") == [["data/train-0.jsonl"], ["data/validation-0.jsonl"]]
    assert splits(f"{HUB}/plain-1.5@v1::test", to_score=True) == [["data/test-0.jsonl"], []]
    assert any("/revision/v1" in path for path in hub.asked)


@pytest.mark.parametrize("name", ["shards", "pages"])
def test_every_file_is_read_however_the_hub_cuts_its_answers(hub, name):
    assert splits(f"{HUB}/{name}") == [list(DATA_SETS[f"someone/{name}"]), []]


def test_a_subset_is_the_files_that_its_readme_declares(subsets, hub):
    assert splits(f"{subsets}:en") == [["en/a-0.jsonl", "en/a-1.jsonl"], ["en/b.jsonl"]]
    assert "en/a-old/0.jsonl" in find(f"{subsets}:en").notes[-1].partition("Left out")[2]
    assert not any(path.endswith(("c.jsonl", "train.jsonl")) for path in hub.asked)
    assert splits(f"{subsets}:no") == [["no/train.jsonl"], []]
    assert splits(f"{subsets}:chat:train_gen") == [["en/c.jsonl"], []]
    assert splits(f"{subsets}:en", to_score=True) == [["en/b.jsonl"], []]


def test_an_open_choice_is_refused_with_what_to_type(subsets):
    for choice, message in {
        "": f"several subsets. Choose from en, no, chat, as in {subsets}:en",
        ":fr": 'no subset "fr"',
        ":chat": f"as in {subsets}:chat:train_sft",
        ":en:dev": 'no split "dev". Choose from train, validation, test',
    }.items():
        with pytest.raises(InputError, match=message):
            splits(subsets + choice)


def test_the_default_subset_needs_no_choice(write, tmp_path):
    for name, content in SUBSETS.items():
        write(name, content.replace("  data_dir", "  default: true\n  data_dir"))
    assert splits(tmp_path) == [["no/train.jsonl"], []]


@pytest.mark.parametrize(
    "configs",
    [
        "[",
        "3",
        "[{config_name: a, data_files: [{split: train, path: a*}, {split: dev, path: b*}]}]",
        "[{config_name: a, data_files: gone.jsonl}]",
        "[{config_name: b, data_files: a*, default: true}, {config_name: a, data_files: b*}]",
        "[{config_name: a, data_files: OTHER}]",
    ],
)
def test_a_readme_that_does_not_fit_its_folder_gets_one_message(write, tmp_path, configs):
    other = write("other.jsonl", "{}")
    write("in/README.md", f"---\nconfigs: {configs.replace('OTHER', str(other))}\n---\n")
    write("in/a.jsonl", "{}")
    with pytest.raises(InputError, match=r"in: .*README.*name the files") as refusal:
        find(tmp_path / "in:a")
    assert "\n" not in str(refusal.value)


def test_without_the_extra_one_message_says_what_to_install(subsets, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match=r"gptmesh\[datasets\]"):
        splits(f"{subsets}:en")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("script", "script is never run"),
        ("gated", "is a gated data set"),
        ("typo", "no data set on the Hugging Face hub"),
    ],
)
def test_what_cannot_be_read_is_refused_before_any_download(name, message, hub):
    with pytest.raises(InputError, match=message):
        splits(f"{HUB}/{name}")
    assert all(path.startswith("/api") for path in hub.asked)


def test_a_path_is_never_sent_to_the_hub(hub):
    for name in ("someone/plain-1.5", "someone/subsets:en"):
        with pytest.raises(InputError, match=f"no file has this name.* hf://datasets/{name}"):
            splits(name)
    for name in ("data/chats.jsonl", "chats", "./a/b", "a/b/c", "a/b*"):
        with pytest.raises(InputError, match=r"no file has this name.* Check the path\.$"):
            splits(name)
    assert not hub.asked


def test_offline_the_cache_gives_a_whole_split_or_none(hub, monkeypatch):
    name = f"{HUB}/subsets:en"
    online = splits(name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.asked.clear()
    assert splits(name) == online
    os.remove(find(name).text[1])
    with pytest.raises(InputError, match="fetching it from the Hugging Face hub failed"):
        splits(name)
    assert not hub.asked


def test_prepare_takes_a_name_at_the_endpoint_of_the_environment(hub, tmp_path):
    result = run_command("prepare", f"{HUB}/subsets:en", "--tokenizer=bytes", "--output=out")
    assert result.returncode == 0, result.stderr
    manifest = json.loads((tmp_path / "out/dataset.json").read_text())
    assert (manifest["train"]["n_documents"], manifest["eval"]["n_documents"]) == (2, 1)
