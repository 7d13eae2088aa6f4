"""Downloads, against a stand-in for the hub on this computer."""

import functools
import hashlib
import http.server
import os
import re
import threading

import huggingface_hub
import pytest

import gptmesh
from gptmesh.interop.hf_source import ModelSource
from gptmesh.tokenizer import load_tokenizer
from tests.interop.tiny_models import (
    edit_json,
    open_pretrained,
    refusal,
    save_their_model,
    their_model,
)
from tests.tokenizer.hf_folders import byte_level, save_tokenizer


class HubHandler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        self.server.downloaded.add(self.path.rpartition("/")[2])
        self.wfile.write(self.answer())

    def answer(self):
        if self.server.refusal:
            status, code = self.server.refusal
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", "0")
            self.end_headers()
            return b""
        path = self.server.folder / self.path.rpartition("/")[2]
        known = self.path.startswith("/someone/tiny/resolve/")
        found = known and path.is_file()
        content = path.read_bytes() if found else b""
        self.send_response(200 if found else 404)
        if not found and not self.server.is_mirror:
            self.send_header("X-Error-Code", "EntryNotFound" if known else "RepoNotFound")
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), HubHandler)
    server.folder, server.downloaded, server.refusal = tmp_path / "served", set(), None
    server.is_mirror = False
    save_their_model(their_model("gpt2"), server.folder, max_shard_size="100KB")
    (server.folder / "pytorch_model.bin").write_text("not wanted")
    download = functools.partial(
        huggingface_hub.hf_hub_download,
        endpoint=f"http://127.0.0.1:{server.server_port}",
        token=False,
    )
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def go_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("is_mirror", [False, True], ids=["hub", "mirror with bare 404s"])
def test_only_the_needed_files_are_downloaded(hub, is_mirror):
    hub.is_mirror = is_mirror
    open_pretrained("someone/tiny")
    assert hub.downloaded == {
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "model.safetensors.index.json",
        "model-00001-of-00002.safetensors",
        "model-00002-of-00002.safetensors",
    }


def test_a_model_that_we_cannot_run_is_not_downloaded(hub):
    edit_json(hub.folder / "config.json", model_type="mamba")
    assert "mamba" in refusal(open_pretrained, "someone/tiny")
    assert hub.downloaded == {"config.json"}


def test_a_model_without_a_vocabulary_is_not_downloaded(hub):
    (hub.folder / "tokenizer.json").unlink()
    assert refusal(open_pretrained, "someone/tiny").startswith(
        "someone/tiny: has no tokenizer.json"
    )
    assert hub.downloaded == {"config.json"}


def test_the_cache_serves_when_offline(hub, monkeypatch):
    expected = open_pretrained("someone/tiny").weights.read("wte")
    go_offline(monkeypatch)
    (hub.folder / "config.json").unlink()
    assert (open_pretrained("someone/tiny").weights.read("wte") == expected).all()


def test_no_network_and_no_cache_is_one_line(hub, monkeypatch):
    go_offline(monkeypatch)
    assert "hub cannot be reached" in refusal(open_pretrained, "someone/tiny")


@pytest.mark.parametrize("name", ["someone/else", "./runs/no such folder"])
def test_an_unknown_name_is_one_line(hub, name):
    assert refusal(open_pretrained, name).startswith(f"{name}: no such file or folder")


@pytest.mark.parametrize(
    ("status", "code", "words"), [(403, "GatedRepo", "Accept its terms"), (403, "", "status 403")]
)
def test_the_hubs_refusal_is_not_called_a_lost_connection(hub, status, code, words):
    hub.refusal = status, code
    assert words in refusal(open_pretrained, "someone/tiny")


def test_following_the_advice_mends_a_damaged_file_in_the_cache(hub, tmp_path):
    expected = open_pretrained("someone/tiny").weights.read("wte")
    os.truncate(next((tmp_path / "cache").rglob("model-00001-*.safetensors")), 100)
    os.remove(re.search("Delete (.+) and fetch", refusal(open_pretrained, "someone/tiny"))[1])
    assert (open_pretrained("someone/tiny").weights.read("wte") == expected).all()


def test_offline_a_model_is_not_read_without_its_tokenizers_settings(hub, monkeypatch, tmp_path):
    (hub.folder / "tokenizer_config.json").write_text('{"chat_template": "x"}')
    open_pretrained("someone/tiny")
    next((tmp_path / "cache").rglob("tokenizer_config.json")).unlink()
    go_offline(monkeypatch)
    assert "tokenizer_config.json is not in the cache" in refusal(open_pretrained, "someone/tiny")


@pytest.mark.parametrize("cached", [[], ["vocab.json", "merges.txt", "tokenizer_config.json"]])
def test_offline_a_tokenizer_that_is_not_cached_is_not_called_absent(hub, monkeypatch, cached):
    source = ModelSource("someone/tiny")
    for name in cached:
        (hub.folder / name).write_text("{}")
        assert source.fetch(name)
    go_offline(monkeypatch)
    assert "tokenizer.json is not in the cache" in refusal(open_pretrained, "someone/tiny")


@pytest.mark.parametrize(
    "beside", [[], ["config.json"], ["tokenizer.json"], ["tokenizer_config.json"]], ids=str
)
def test_offline_only_adapters_without_a_tokenizer_take_their_bases_settings(
    hub, monkeypatch, tmp_path, caplog, beside
):
    model, commit = tmp_path / "cache/models--someone--adapters", "1" * 40
    files = {f"snapshots/{commit}/{name}": "{}" for name in ["adapter_config.json", *beside]}
    for name, text in (files | {"refs/main": commit}).items():
        (model / name).parent.mkdir(parents=True, exist_ok=True)
        (model / name).write_text(text)
    (settings := hub.folder / "tokenizer_config.json").write_text("{}")
    go_offline(monkeypatch)
    source, base = ModelSource("someone/adapters"), ModelSource(str(hub.folder))
    if "tokenizer.json" in beside:
        assert "tokenizer_config.json is not in the cache" in refusal(source.tokenizer_files, base)
    else:
        found = source.tokenizer_files(base)("tokenizer_config.json")
        if "tokenizer_config.json" in beside:
            assert found == str(model / "snapshots" / commit / "tokenizer_config.json")
            assert "has no tokenizer.json in the cache" in caplog.text
        else:
            assert found == str(settings)
            assert "has no tokenizer.json or tokenizer_config.json in the cache" in caplog.text


@pytest.mark.parametrize("has_settings", [True, False])
def test_a_gated_tokenizer_is_read_from_the_cache_only_with_its_settings(hub, has_settings):
    (hub.folder / "tokenizer_config.json").write_text('{"chat_template": "x"}')
    for name in ["tokenizer.json", *["tokenizer_config.json"] * has_settings]:
        huggingface_hub.hf_hub_download("someone/tiny", name)
    hub.refusal = 403, "GatedRepo"
    if has_settings:
        assert load_tokenizer("someone/tiny").has_chat_template
    else:
        assert "Accept its terms" in refusal(load_tokenizer, "someone/tiny")


def test_a_folder_with_both_a_whole_model_and_adapters_is_refused(tmp_path):
    folder = save_their_model(their_model("gpt2"), tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    assert "both a whole model and adapters" in refusal(gptmesh.load, folder)


def test_a_model_whose_texts_begin_with_two_tokens_is_refused(tmp_path):
    their_model("gpt2", vocab_size=320).save_pretrained(tmp_path)
    folder = save_tokenizer(tmp_path, byte_level("<s> </s> $A"))
    assert "puts 2 tokens before each text" in refusal(open_pretrained, folder)
