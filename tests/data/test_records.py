import logging
import os
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

from gptmesh import storage
from gptmesh.config import Config
from gptmesh.data import part_writer, preparation, prepare, record_index, records
from gptmesh.data.records import encode_record
from gptmesh.errors import InputError
from gptmesh.runs.folder import open_run_corpus
from tests.data.reading import load_index

WIDE_IDS = [0, 127, 128, 16383, 16384, 65535, 65536, 119546, 1 << 21, 1 << 28, (1 << 31) - 2]


def test_tensorflow_reads_our_records(write, read_with_tensorflow):
    lists = [WIDE_IDS, [], [0], list(range(40_000))]
    content = b"".join(encode_record(np.array(ids, np.int32)) for ids in lists)
    assert read_with_tensorflow(write("a.tfrecords", content)) == lists


def test_wide_ids_written_by_tensorflow_come_back_unchanged(gpt_neo_dataset, corpus_of):
    dataset = gpt_neo_dataset([WIDE_IDS], n_vocab=(1 << 31) - 1)
    batch = corpus_of(dataset, n_ctx=len(WIDE_IDS) - 1, train_batch_size=1).train_batch(0)
    assert (batch.tokens.tolist(), batch.labels.tolist()) == ([WIDE_IDS[:-1]], [WIDE_IDS[1:]])


@pytest.mark.parametrize("token", [1000, -1, 1 << 32])
def test_an_id_outside_the_vocabulary_is_refused_naming_the_file(gpt_neo_dataset, corpus_of, token):
    with pytest.raises(InputError, match=rf"neo_path_0\.tfrecords: .*id {token}"):
        corpus_of(gpt_neo_dataset([[1] * 9, [1] * 8 + [token]]))


def test_damage_to_any_byte_of_a_file_is_noticed(write):
    whole = encode_record(np.array([1, 200, 70000], np.int32))
    flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(len(whole))]
    cut = [whole[:length] for length in range(1, len(whole))]
    for damaged, cause in [(flipped, "corrupt"), (cut, "cut off")]:
        for record in damaged:
            with pytest.raises(InputError, match=rf"a\.tfrecords: record 2 is {cause}"):
                load_index(write("a.tfrecords", whole + record), 0, None)


def test_a_record_past_the_limit_is_neither_read_nor_written(write, monkeypatch):
    length = struct.pack("<Q", 1 << 40)
    with pytest.raises(InputError, match=r"a\.tfrecords: record 1 is past the limit"):
        load_index(write("a.tfrecords", length + records._checksum(length)), 0, None)
    monkeypatch.setattr(records, "MAX_RECORD_BYTES", 100)
    with pytest.raises(InputError, match="100 tokens is past the limit"):
        encode_record(np.zeros(100, np.int32))


@pytest.fixture
def scans(monkeypatch):
    """Has even small files indexed in the cache, and lists the files that are read through."""
    paths, scan = [], record_index._scan
    monkeypatch.setattr(record_index, "SMALLEST_CACHED_FILE", 0)
    monkeypatch.setattr(record_index, "_scan", lambda *args: paths.append(args[1]) or scan(*args))
    return paths


def test_an_index_is_built_once_outside_the_data(gpt_neo_dataset, corpus_of, scans, tmp_path):
    dataset = gpt_neo_dataset([[1, 2, 999, 3] * 9, [4] * 7])
    before = set(os.listdir(tmp_path))
    first, second = corpus_of(dataset), corpus_of(dataset)
    assert len(scans) == 1
    assert set(os.listdir(tmp_path)) - before == {"cache"}
    assert first.fingerprint == second.fingerprint
    np.testing.assert_array_equal(first.train_batch(3), second.train_batch(3))


@pytest.mark.parametrize("damage", [lambda data: data[:50], lambda data: data[:-40] + bytes(40)])
def test_a_damaged_index_is_built_again(gpt_neo_dataset, corpus_of, scans, tmp_path, damage):
    dataset = gpt_neo_dataset([list(range(50))])
    corpus_of(dataset)
    (index,) = (tmp_path / "cache").iterdir()
    whole = index.read_bytes()
    index.write_bytes(damage(whole))
    corpus_of(dataset)
    assert index.read_bytes() == whole


def test_an_index_does_not_outlive_its_file(gpt_neo_dataset, corpus_of, scans):
    old, new = (corpus_of(gpt_neo_dataset([[token] * 9] * 2)) for token in (1, 2))
    assert old.fingerprint != new.fingerprint


def test_a_cache_that_cannot_be_written_is_no_obstacle(gpt_neo_dataset, corpus_of, scans, write):
    write("cache", "a file where the folder should be")
    assert corpus_of(gpt_neo_dataset([[1] * 9] * 2)).n_train_tokens == 18


@pytest.fixture
def new_run(tmp_path, monkeypatch):
    """Opens a data set as a run of that name does."""
    monkeypatch.setenv("GPTMESH_CACHE", str(tmp_path / "user"))

    def open_for(name, dataset, eval_only=False):
        keys = {"n_ctx": 8, "train_batch_size": 2, "model_path": str(tmp_path / name)}
        return open_run_corpus(Config.from_dict(keys | {"datasets": [str(dataset)]}), eval_only)

    return open_for


@pytest.fixture
def prepared(write, tmp_path, scans, monkeypatch):
    """A folder of several files, with documents and unscored prompts."""
    monkeypatch.setattr(part_writer, "TOKENS_PER_FILE", 100)
    lines = [{"prompt": f"Twice {n}?", "completion": f" It is {2 * n}."} for n in range(20)]
    prepare(write("sums.jsonl", lines), tmp_path / "data", "bytes", 0.2)
    return tmp_path / "data"


def test_only_the_first_run_scans_and_it_says_so(gpt_neo_dataset, new_run, scans, caplog):
    caplog.set_level(logging.INFO, "gptmesh")
    dataset = gpt_neo_dataset([[1, 2, 999, 3] * 9, [4] * 7], validation=[[5] * 9])
    first = new_run("first", dataset)
    assert [line.rpartition(": ")[0] for line in caplog.messages] == [
        f"Indexing {path}" for path in scans
    ]
    caplog.clear()
    second = new_run("second", dataset)
    new_run("third", dataset, eval_only=True)
    assert len(scans) == 2 and not caplog.messages
    np.testing.assert_array_equal(first.train_batch(3), second.train_batch(3))


def test_another_machine_finds_the_indexes_in_the_run(gpt_neo_dataset, new_run, scans, tmp_path):
    dataset = gpt_neo_dataset([[1] * 9] * 2)
    new_run("first", dataset)
    new_run("second", dataset)
    shutil.rmtree(tmp_path / "user")
    new_run("second", dataset)
    assert len(scans) == 1


def test_prepared_data_is_never_scanned(prepared, new_run, scans, tmp_path):
    moved = shutil.move(prepared, tmp_path / "moved")
    new_run("first", moved)
    assert not scans and not (tmp_path / "user").exists()


def test_the_indexes_that_prepare_writes_are_those_of_a_scan(prepared):
    files = list(map(str, prepared.glob("*.tfrecords")))
    scanned = {record_index._to_bytes(load_index(x, 256, None)) for x in files}
    assert len(files) > 2
    assert {path.read_bytes() for path in (prepared / "indexes").iterdir()} == scanned


def test_data_without_whole_indexes_is_scanned_once_and_left_alone(prepared, new_run, scans):
    expected = new_run("first", prepared).train_batch(3)
    indexes = list((prepared / "indexes").iterdir())
    for index in indexes:
        index.write_bytes(b"damaged")
    for name in ("second", "third"):
        np.testing.assert_array_equal(new_run(name, prepared).train_batch(3), expected)
    assert len(scans) == len(indexes)
    assert {index.read_bytes() for index in (prepared / "indexes").iterdir()} == {b"damaged"}


def test_a_prepared_file_that_has_changed_is_refused(prepared, new_run):
    shutil.copyfile(prepared / "train-00001.tfrecords", prepared / "train-00000.tfrecords")
    with pytest.raises(InputError, match="has changed since it was prepared"):
        new_run("first", prepared)


def test_a_failed_preparation_leaves_no_index(write, tmp_path, scans, monkeypatch):
    def fail(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(preparation.Manifest, "write", fail)
    with pytest.raises(KeyboardInterrupt):
        prepare(write("a.txt", "some text"), tmp_path / "data", "bytes")
    assert not (tmp_path / "data").exists()


def records_around(token):
    """Files of one size, which differ only in the middle."""
    return b"".join(encode_record(np.full(9, x, np.int32)) for x in (1, token, 1))


def test_a_change_that_keeps_the_size_ends_and_time_is_noticed(write, scans, tmp_path, monkeypatch):
    monkeypatch.setattr(record_index, "_SAMPLE_BYTES", 8)
    path, cache = write("a.tfrecords", records_around(2)), str(tmp_path / "cache")
    before = os.stat(path)
    load_index(path, 0, cache)
    Path(path).write_bytes(records_around(3))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    while os.stat(path).st_ctime_ns == before.st_ctime_ns:  # The clock may be coarse.
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load_index(path, 0, cache).largest_id == 3


def test_a_remote_file_that_is_replaced_is_indexed_again(scans, tmp_path, monkeypatch):
    monkeypatch.setattr(record_index, "_SAMPLE_BYTES", 8)
    path = f"memory://{tmp_path.name}.tfrecords"
    for token in (2, 2, 3):
        storage.write_bytes(path, records_around(token))
        monkeypatch.setattr(storage, "modified_at", lambda _, time=token: time)
        assert load_index(path, 0, str(tmp_path)).largest_id == token
    assert len(scans) == 2


def test_a_file_that_changes_during_its_scan_is_not_cached(write, scans, tmp_path, monkeypatch):
    path, scan = write("a.tfrecords", records_around(2)), record_index._scan

    def scan_and_change(*arguments):
        index = scan(*arguments)
        write("a.tfrecords", records_around(3))
        return index

    monkeypatch.setattr(record_index, "_scan", scan_and_change)
    load_index(path, 0, str(tmp_path / "cache"))
    assert not (tmp_path / "cache").exists()


def test_the_users_cache_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.delenv("GPTMESH_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert record_index.user_caches() == [str(tmp_path / ".cache/gptmesh/indexes")]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert record_index.user_caches() == [str(tmp_path / "xdg/gptmesh/indexes")]
