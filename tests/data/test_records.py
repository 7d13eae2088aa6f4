import os
import struct

import numpy as np
import pytest

from gptmesh.data import record_index, records
from gptmesh.data.records import encode_record
from gptmesh.errors import InputError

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
                record_index.load_index(write("a.tfrecords", whole + record), 0, None)


def test_a_record_past_the_limit_is_neither_read_nor_written(write, monkeypatch):
    length = struct.pack("<Q", 1 << 40)
    with pytest.raises(InputError, match=r"a\.tfrecords: record 1 is past the limit"):
        record_index.load_index(write("a.tfrecords", length + records._checksum(length)), 0, None)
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
