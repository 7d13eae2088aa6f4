import json
import random

import pytest

from gptmesh.config import Config
from gptmesh.data import open_corpus
from gptmesh.runtime import tf


@pytest.fixture
def write(tmp_path):
    """Saves text, bytes or a list of JSON objects under a name, and gives the path."""

    def save(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(fields) + "\n" for fields in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return save


@pytest.fixture(scope="session")
def prose():
    """Some 100,000 characters with the spacing, scripts and punctuation that trouble a cutter."""
    words = ["the", "king's", "naïve", "e\u0301", "日本語。", "🙂", "1234", "x_y", "...", "we'll"]
    gaps = [" ", " ", " ", "  ", "\n", "\n\n", ", ", ".\n", " \n ", "\t", ""]
    rng = random.Random(0)
    return "".join(rng.choice(words) + rng.choice(gaps) for _ in range(20_000))


@pytest.fixture
def read_with_tensorflow():
    """The `text` of each record in the files that match a pattern."""

    def read(pattern):
        records = tf.data.TFRecordDataset(sorted(tf.io.gfile.glob(str(pattern))))
        examples = [tf.train.Example.FromString(record.numpy()) for record in records]
        return [list(example.features.feature["text"].int64_list.value) for example in examples]

    return read


@pytest.fixture
def gpt_neo_dataset(tmp_path, write):
    """Writes records with TensorFlow, and a dataset config for them, whose path it gives."""

    def make(train, validation=None, name="neo", **keys):
        fields = {"n_vocab": 1000, "eos_id": 999, "padding_id": 1000, "eval_path": ""}
        for key, records in (("path", train), ("eval_path", validation)):
            if records is None:
                continue
            fields[key] = f"{name}_{key}_*.tfrecords"
            with tf.io.TFRecordWriter(str(tmp_path / f"{name}_{key}_0.tfrecords")) as writer:
                for ids in records:
                    text = tf.train.Feature(int64_list=tf.train.Int64List(value=ids))
                    example = tf.train.Example(features=tf.train.Features(feature={"text": text}))
                    writer.write(example.SerializeToString())
        return write(f"dataset_configs/{name}.json", json.dumps(fields | keys))

    return make


@pytest.fixture
def corpus_of(tmp_path):
    """Opens data sets, at context 8 and batch 2 unless told otherwise."""

    def open_with(*datasets, eval_only=False, **keys):
        entries = [entry if isinstance(entry, list) else str(entry) for entry in datasets]
        values = {"n_ctx": 8, "train_batch_size": 2, "datasets": entries} | keys
        config = Config.from_dict(values, config_dir=str(tmp_path))
        return open_corpus(config, str(tmp_path / "cache"), eval_only=eval_only)

    return open_with
