import bz2
import gzip
import json
import lzma
import random
from pathlib import Path

import json5
import numpy as np
import zstandard

from gptmesh.config import Config
from gptmesh.data import open_corpus, prepare, read_documents, record_index, tokenizer_loading
from gptmesh.data.example import MalformedExample, decode_example, encode_example, unmark
from gptmesh.data.manifest import RecordFile
from gptmesh.data.record_set import RecordSet
from gptmesh.data.records import encode_record
from gptmesh.errors import InputError
from gptmesh.runtime import tf
from tests.fuzz.inputs import broken_json, damaged

RECORDS = [[1, 200, 70000, 0, 5], [], [7, 0, 9, 9, 9]]
FILE = b"".join(encode_record(np.array(ids, np.int32)) for ids in RECORDS)


def saving_to(path, read):
    def save_and_read(content):
        Path(path).write_bytes(content)
        return read(path)

    return save_and_read


def opened(dataset):
    config = Config(n_ctx=4, train_batch_size=2, datasets=[dataset])
    corpus = open_corpus(config, None)
    return corpus, np.array(corpus.train_batch(0)).tolist()


def text_of(serialized):
    feature = tf.train.Example.FromString(serialized).features.feature["text"]
    assert feature.WhichOneof("kind") == "int64_list"
    return list(feature.int64_list.value)


def test_dataset_configs(fuzz, monkeypatch):
    monkeypatch.setattr(tokenizer_loading, "_on_hub", lambda model, name: None)
    Path("a.tfrecords").write_bytes(FILE)
    fields = {"path": "*.tfrecords", "eval_path": "a.tf*", "n_vocab": 80000, "eos_id": 0}
    other_keys = ["tokenizer_path", "tokenizer_is_pretrained", "padding_id"]
    # With no slash, no path leads out of the test's folder.
    inputs = (content.translate(None, b"/~") for content in broken_json(fields, other_keys))

    def check(content, result):
        written, (corpus, batch) = json5.loads(content.decode("utf-8-sig")), result
        assert set(written) <= {*fields, *other_keys} | {k for k in written if not written[k]}
        assert [corpus.n_vocab, corpus.eos_id] == [float(written[k]) for k in ("n_vocab", "eos_id")]
        assert max(np.max(batch), 70000, corpus.eos_id) < corpus.n_vocab
        assert corpus.n_train_tokens == 10

    assert 0.05 < fuzz(inputs, saving_to("neo.json", opened), check) < 0.5


def test_prepared_folders_manifests(fuzz):
    Path("a.txt").write_text("Some text, and then a little more of it.")
    prepare("a.txt", "data", "bytes", 0.2)

    def described(path):
        corpus, batch = opened(path)
        return corpus.n_vocab, corpus.fingerprint, corpus.eval_sets, batch

    def check(content, result):
        assert result == expected

    path = "data/dataset.json"
    expected, fields = described(path), json.loads(Path(path).read_text())
    assert 0.05 < fuzz(broken_json(fields), saving_to(path, described), check) < 0.5


def test_record_files(fuzz):
    def read(path):
        records = RecordSet([RecordFile(path)], 80000, 0, None)
        return [records.read(number).tolist() for number in range(len(records.lengths))]

    def check(content, records):
        theirs = tf.compat.v1.io.tf_record_iterator("a.tfrecords")
        assert records == [text_of(record) for record in theirs]

    assert 0 < fuzz(damaged(FILE), saving_to("a.tfrecords", read), check) < 0.3


def test_the_content_of_records(fuzz):
    """As from another program's faulty writer, whose checksums are right."""

    def read(content):
        try:
            return decode_example(content)
        except MalformedExample as error:
            raise InputError(str(error)) from None

    def check(content, tokens):
        assert unmark(tokens).tolist() == text_of(content)

    def contents():
        plain, marked = (np.array([first, 300, 70000, 0, 1], np.int32) for first in (5, ~5))
        for pair in zip(*(damaged(encode_example(t)) for t in (plain, marked)), strict=False):
            yield from pair

    assert 0.05 < fuzz(contents(), read, check) < 0.5


def test_record_indexes(fuzz, monkeypatch):
    monkeypatch.setattr(record_index, "SMALLEST_CACHED_FILE", 0)
    Path("a.tfrecords").write_bytes(FILE)

    def load(_):
        return repr(record_index.load_index("a.tfrecords", 0, "cache"))

    def check(content, index):
        assert index == expected
        assert cached.read_bytes() == whole

    expected, (cached,) = load(None), Path("cache").iterdir()
    whole = cached.read_bytes()
    assert fuzz(damaged(whole), saving_to(cached, load), check) == 1  # It is built again.


def test_archives(fuzz):
    text = "One of two frames.\n"
    packers = [bz2.compress, lzma.compress, zstandard.ZstdCompressor(write_checksum=True).compress]
    packers.append(lambda data: gzip.compress(data, mtime=0))
    frames = [pack(text.encode()) for pack in packers]

    def archives():
        rng, streams = random.Random(0), [damaged(frame * 2) for frame in frames]
        while True:
            yield next(rng.choice(streams))

    def check(content, documents):
        if documents != [content.decode(errors="replace")]:  # Else only plain text is left.
            # Only a cut between the frames leaves no trace.
            assert documents == [text if content.rstrip(b"\0") in trimmed else text * 2]

    trimmed = [frame.rstrip(b"\0") for frame in frames]
    read = saving_to("a.txt.gz", lambda path: list(read_documents(path)))
    assert 0 < fuzz(archives(), read, check) < 0.3


def test_json_lines(fuzz):
    def check(content, documents):
        lines = (line.decode().lstrip("\ufeff").strip() for line in content.splitlines())
        lines = (line.rstrip("\x1a") for line in lines)
        texts = [json.loads(line, strict=False)["text"] for line in lines if line]
        assert documents == list(filter(None, texts))

    whole = '{"text": "é\\n"}\n\n{"id": 1, "text": "two"}\n'.encode()
    read = saving_to("a.jsonl", lambda path: list(read_documents(path)))
    assert 0.05 < fuzz(damaged(whole), read, check) < 0.5
