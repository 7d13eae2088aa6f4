import json
import shutil
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from gptmesh import storage
from gptmesh.cluster.job import ONE_PROCESS
from gptmesh.cluster.members import Cluster
from gptmesh.errors import InputError, RunError
from gptmesh.mesh import regions
from gptmesh.runs import checkpoint as checkpoint_module
from gptmesh.runs import lock
from gptmesh.runs.best import BestKeeper
from gptmesh.runs.checkpoint import write_checkpoint
from gptmesh.runs.checkpoints import Checkpoints
from tests.helpers import small_config

VALUES = np.arange(1, 13, dtype=np.float32).reshape(3, 4) / 13


def save(checkpoints, step, values=VALUES):
    halves = [(slice(0, 3), slice(0, 2)), (slice(0, 3), slice(2, 4))]
    write_checkpoint(
        checkpoints.path(step),
        [("w", half, values[half]) for half in halves],
        step=step,
        config=small_config(),
        tokenizer=None,
        memory={"started_at": 0.5},
    )


@pytest.fixture(params=["local", "remote"])
def folder(request, tmp_path):
    return str(tmp_path) if request.param == "local" else f"memory://{tmp_path.name}/run"


def test_any_region_reads_back_whatever_the_slices_were(folder):
    save(Checkpoints(folder), 1)
    region = (slice(1, 3), slice(1, 3))
    np.testing.assert_array_equal(
        Checkpoints(folder).latest(ONE_PROCESS).read("w", region), VALUES[region]
    )


def test_the_chief_commits_only_once_every_writer_is_done(tmp_path, monkeypatch):
    monkeypatch.setattr(regions, "BAND_ELEMENTS", 4)
    checkpoints, addresses = Checkpoints(str(tmp_path)), ("a.invalid:1", "b.invalid:1")

    def write(index):
        half = (slice(0, 3), slice(2 * index, 2 * index + 2))
        keys = {"config": small_config(), "tokenizer": None, "memory": {}}
        writers = Cluster(addresses, index)
        write_checkpoint(
            checkpoints.path(1), [("w", half, VALUES[half])], step=1, writers=writers, **keys
        )

    with ThreadPoolExecutor(1) as pool:
        chief = pool.submit(write, 0)
        early = wait([chief], timeout=0.2).done or checkpoints.steps()
        write(1)
        chief.result()
    assert not early
    np.testing.assert_array_equal(checkpoints.latest(ONE_PROCESS).read("w"), VALUES)
    # A reader needs only the bands that its region touches.
    (tmp_path / "checkpoints/step-1/arrays-1.bin").write_bytes(VALUES[:2, 2:].tobytes())
    damaged = checkpoint_module.Checkpoint(checkpoints.path(1))
    np.testing.assert_array_equal(damaged.read("w", (slice(0, 2), slice(0, 4))), VALUES[:2])
    damaged.verify(Cluster(addresses, 0))
    with pytest.raises(InputError, match=r"arrays-1\.bin: is cut short"):
        damaged.verify(Cluster(addresses, 1))


def test_step_10_is_newer_than_step_9(folder):
    checkpoints = Checkpoints(folder)
    for step in (10, 9):
        save(checkpoints, step)
    assert checkpoints.latest(ONE_PROCESS).step == 10
    checkpoints.prune(10, keep=1)
    assert checkpoints.begun_steps() == [10]


def test_an_unfinished_save_is_ignored_and_later_cleared(folder):
    checkpoints = Checkpoints(folder)
    for step in (1, 2):
        save(checkpoints, step)
    storage.delete_file(storage.join(checkpoints.path(2), "manifest.json"))
    assert checkpoints.latest(ONE_PROCESS).step == 1
    save(checkpoints, 3)
    checkpoints.prune(3, keep=5)
    assert checkpoints.begun_steps() == [1, 3]


def test_the_last_few_are_kept_and_one_every_so_many_hours(tmp_path, monkeypatch):
    checkpoints = Checkpoints(str(tmp_path))
    for step in range(1, 13):
        monkeypatch.setattr(checkpoint_module.time, "time", lambda step=step: step * 1800 + 1)
        save(checkpoints, step)
        checkpoints.prune(step, keep=2, keep_every_hours=2)
    assert checkpoints.steps() == [4, 8, 11, 12]


def test_what_is_not_finite_is_never_saved(tmp_path):
    checkpoints = Checkpoints(str(tmp_path))
    with pytest.raises(RunError, match="not finite"):
        save(checkpoints, 1, VALUES * np.nan)
    assert checkpoints.begun_steps() == []


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format_version": 5}, "Upgrade"),
        ({"format_version": 1}, "corrupt"),
        ({"step": 7}, "corrupt"),
    ],
)
def test_a_newer_or_altered_manifest_is_refused(change, words, tmp_path):
    save(Checkpoints(str(tmp_path)), 1)
    path = tmp_path / "checkpoints/step-1/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=words):
        Checkpoints(str(tmp_path)).latest(ONE_PROCESS)


def test_a_folder_has_one_writer_at_a_time(folder):
    with (
        lock.locked(folder),
        pytest.raises(InputError, match="another process"),
        lock.locked(folder),
    ):
        pass
    with lock.locked(folder):
        pass
    assert storage.list_dir(folder) == []


def test_an_opened_checkpoint_stays_readable_when_it_is_pruned(tmp_path):
    checkpoints = Checkpoints(str(tmp_path))
    save(checkpoints, 1)
    opened = checkpoints.latest(ONE_PROCESS)
    shutil.rmtree(checkpoints.path(1))
    np.testing.assert_array_equal(opened.read("w"), VALUES)


def test_the_best_is_chosen_anew_when_the_evaluation_changes(tmp_path):
    keeper = BestKeeper(small_config(model_path=str(tmp_path)), None, ONE_PROCESS)
    kept = []
    for step, (loss, tokens) in enumerate([(2, 9), (3, 9), (np.nan, 9), (5, 7), (4, 7)]):
        keeper.offer(step, {"loss": loss, "tokens": tokens}, lambda: [("w", (), np.float32(0))])
        kept.append(Checkpoints(str(tmp_path), "best").steps())
    assert kept == [[0], [0], [0], [0, 3], [0, 4]]
