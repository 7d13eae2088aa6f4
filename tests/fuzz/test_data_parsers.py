import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import random
import re
from pathlib import Path

import json5
import numpy as np
import pyarrow.ipc
import zstandard

from gptmesh.config import Config
from gptmesh.data import open_corpus, prepare, record_index
from gptmesh.data.manifest import RecordFile
from gptmesh.data.record_index import RecordSet
from gptmesh.data.records import decode_example, encode_example, encode_record, unmark
from gptmesh.errors import InputError
from gptmesh.runtime import tf
from gptmesh.tokenizer import loading
from tests.data.reading import load_index, read_documents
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
    monkeypatch.setattr(loading, "_HUB_NAME", re.compile("(?!)"))  # The hub is never asked.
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
        except ValueError as error:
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
        return repr(load_index("a.tfrecords", 0, "cache"))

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


def text_field(row):
    return next(value for name, value in row.items() if name.strip().lower() == "text")


def test_json_lines(fuzz):
    def check(content, documents):
        assert documents == list(filter(None, map(text_field, json_rows(content))))

    whole = '{"text": "é\\n"}\n\n{"id": 1, "text": "two"}\n'.encode()
    read = saving_to("a.jsonl", lambda path: list(read_documents(path)))
    assert 0.05 < fuzz(damaged(whole), read, check) < 0.5


def as_text(content):
    return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()


def json_rows(content):
    """Objects that follow one another are parsed as one array."""
    string = r'(?s)("(?:\\.|[^"\\])*")|'
    # A byte order mark or Ctrl-Z outside a string is space.
    text = re.sub(string + r"[\s\ufeff\x1a]", lambda x: x[1] or " ", as_text(content)).strip()
    if not text.startswith("["):
        text = "[" + re.sub(string + r"(?<=}) *(?={)", lambda x: x[1] or ",", text) + "]"
    return json.loads(text, strict=False)


def csv_rows(content):
    rows = csv.DictReader(io.StringIO(as_text(content)), restval="")
    return [{"text": row["text"]} for row in rows if (row["id"] + row["text"]).strip()]


def arrow_rows(content):
    return pyarrow.ipc.open_stream(content).read_all().to_pylist()


def test_json_arrays_csv_and_arrow(fuzz):
    table, stream = pyarrow.table({"text": ["é", "two"]}), io.BytesIO()
    with pyarrow.ipc.new_stream(stream, table.schema) as writer:
        writer.write_table(table)
    contents = {
        "a.json": damaged('[{"text": "é\\n"},\n {"id": 1, "text": "two"}]\n'.encode()),
        "a.csv": (b"id,text\n" + rows for rows in damaged('1,"é, ""a""\nb"\n\n2,two\n'.encode())),
        "a.arrow": damaged(stream.getvalue()),
    }
    independent = {"a.json": json_rows, "a.csv": csv_rows, "a.arrow": arrow_rows}

    def read(given):
        return saving_to(given[0], lambda path: list(read_documents(path)))(given[1])

    def check(given, documents):
        texts = map(text_field, independent[given[0]](given[1]))
        assert documents == list(filter(None, texts))

    inputs = ((name, next(contents[name])) for name in itertools.cycle(contents))
    assert 0.05 < fuzz(inputs, read, check) < 0.5
