"""A killed import or export leaves nothing that passes for finished, or that blocks the next."""

import contextlib
import os
import resource
import shutil
from pathlib import Path

import pytest

import gptmesh
from gptmesh import storage
from gptmesh.publishing import publishing

RUN = Path(__file__).parents[1] / "fixtures/0.1.0/run"
WRITERS = {
    "import": (lambda output: gptmesh.import_model(RUN, output), "config.json"),
    "hf": (lambda output: gptmesh.export_model(RUN, output, "hf"), "config.json"),
    "savedmodel": (lambda to: gptmesh.export_model(RUN, to, "savedmodel"), "saved_model.pb"),
}


def files(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("*"))


@pytest.mark.parametrize("kind", WRITERS)
def test_a_kill_at_any_moment_is_recovered_from(kind, tmp_path, monkeypatch):
    (write, needed), output, killed = WRITERS[kind], tmp_path / "whole", []

    def copying_first(function):
        """A copy of the folder is what a kill at that moment would leave."""

        def call(*arguments):
            if output.exists():
                killed.append(shutil.copytree(output, tmp_path / str(len(killed))))
            return function(*arguments)

        return call

    with monkeypatch.context() as patch:
        for name in ("replace", "rename"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        write(output)
    assert len(killed) > 1 and not any((folder / needed).exists() for folder in killed)
    for folder in killed[-1:] if kind == "savedmodel" else killed:  # That one is slow to write.
        write(folder)
        assert files(folder) == files(output)


def test_a_file_put_beside_a_killed_export_is_kept(tmp_path):
    killed = publishing(str(tmp_path), last="config.json")
    killed.__enter__()
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(gptmesh.InputError, match="already holds"):
        gptmesh.export_model(RUN, tmp_path, "hf")
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_file_under_a_name_that_a_killed_export_had_yet_to_move_is_kept(tmp_path, monkeypatch):
    output, rename = tmp_path / "out", os.rename

    def keep_a_copy(source, target):
        rename(source, target)
        if not (tmp_path / "killed").exists():
            shutil.copytree(output, tmp_path / "killed")

    monkeypatch.setattr(os, "rename", keep_a_copy)
    gptmesh.export_model(RUN, output, "hf")
    (tmp_path / "killed/tokenizer.json").write_text("mine")
    with pytest.raises(gptmesh.InputError, match="already holds"):
        gptmesh.export_model(RUN, tmp_path / "killed", "hf")
    assert (tmp_path / "killed/tokenizer.json").read_text() == "mine"


def test_of_two_writers_to_one_folder_only_one_publishes(tmp_path):
    first = publishing(str(tmp_path), last="first")
    with pytest.raises(gptmesh.RunError, match="another process"), first as draft:
        with publishing(str(tmp_path), last="second") as other:
            Path(other, "second").touch()
        os.makedirs(draft)
        Path(draft, "first").touch()
    assert os.listdir(tmp_path) == ["second"]


def test_a_line_that_fits_only_in_part_does_not_spoil_the_log(tmp_path):
    path, limits = str(tmp_path / "log"), resource.getrlimit(resource.RLIMIT_FSIZE)
    with contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
        resource.setrlimit(resource.RLIMIT_FSIZE, (6, limits[1]))
        storage.append_bytes(path, b"one\n")
        with pytest.raises(OSError, match="log"):
            storage.append_bytes(path, b"two\n")
    storage.append_bytes(path, b"three\n")
    assert storage.read_bytes(path) == b"one\nthree\n"
