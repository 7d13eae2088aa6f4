"""nanoGPT's, llm.c's and Megatron's files, written here as their own scripts write them."""

import json
import struct

import numpy as np
import pytest

import gptmesh
from gptmesh.data import prepare
from gptmesh.errors import InputError
from tests.helpers import assert_same_bits, logged, stored_arrays, write_run_inputs

EOS = 256
VOCABULARY = {"n_vocab": 257, "eos_id": EOS}
_random = np.random.default_rng(0)
DOCUMENTS = [_random.integers(97, 123, n).tolist() for n in _random.integers(1, 300, 40)]
IDS = [token for document in DOCUMENTS for token in (*document, EOS)]


def bare(ids, dtype="<u2"):
    return np.array(ids, dtype).tobytes()


def llmc(ids, magic=20240520, version=1, dtype="<u2"):
    return bare([magic, version, len(ids)] + [0] * 253, "<i4") + bare(ids, dtype)


def megatron(documents, dtype="<u2", code=8):
    """Each document in two sequences, as --split-sentences gives."""
    lengths = [len(part) for ids in documents for part in (ids[:3], ids[3:])]
    offsets = np.cumsum([0, *lengths[:-1]]) * np.dtype(dtype).itemsize
    edges = range(0, len(lengths) + 1, 2)
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(edges))
    index += bare(lengths, "<i4") + bare(offsets, "<i8") + bare(edges, "<i8")
    return {"a.bin": bare(np.concatenate(documents), dtype), "a.idx": index}


MEGATRON = megatron(DOCUMENTS)
FORMATS = {
    "nanoGPT": {"train.bin": bare(IDS), "meta.pkl": b"not to be opened"},
    "llm.c": {"x_train_2.bin": llmc(IDS[:2500]), "x_train_10.bin": llmc(IDS[2500:])},
    "llm.c 32": {"x.bin": llmc(IDS, 20240801, 7, "<u4")},
    "Megatron": MEGATRON,
    "Megatron 32 with EOS": megatron([[*ids, EOS] for ids in DOCUMENTS], "<i4", 4),
}


@pytest.fixture
def folder_of(write, tmp_path):
    def save(files):
        for name, content in files.items():
            write(f"tokens/{name}", content)
        return str(tmp_path / "tokens")

    return save


def validation_ids(corpus):
    batches = corpus.eval_batches(corpus.eval_sets[0], 4)
    return [int(token) for batch in batches for token in batch.labels.flat if token >= 0]


@pytest.mark.parametrize("format", FORMATS)
def test_batches_are_those_of_the_same_text_prepared(format, folder_of, corpus_of, write, tmp_path):
    text = write("a.jsonl", [{"text": bytes(ids).decode()} for ids in DOCUMENTS])
    prepare(text, tmp_path / "prepared", "bytes")
    folder = folder_of(FORMATS[format])
    for mode in (None, "slices", "documents_fixed", "documents_random"):
        ours = corpus_of([folder, None, mode, 1], **VOCABULARY)
        theirs = corpus_of([str(tmp_path / "prepared"), None, mode, 1])
        for step in (0, 1, 7, 1000):
            np.testing.assert_array_equal(ours.train_batch(step), theirs.train_batch(step))


@pytest.mark.parametrize("entry", ["", "/train.bin", "/train*.bin", "/*.bin"])
def test_the_validation_file_is_found_and_never_trained_on(entry, folder_of, corpus_of):
    files = {"train.bin": bare(IDS), "val.bin": bare([5, 6, 7]), "test.bin": bare([8, 9])}
    corpus = corpus_of(folder_of(files) + entry, **VOCABULARY)
    assert corpus.n_train_tokens == len(IDS)
    assert validation_ids(corpus) == [5, 6, 7]


@pytest.mark.parametrize("entry", ["a", "a.idx", "a.*"])
def test_megatrons_pair_goes_by_any_of_its_names(entry, folder_of, corpus_of):
    folder_of(MEGATRON)
    assert corpus_of(f"tokens/{entry}", **VOCABULARY).n_train_tokens == len(IDS) - len(DOCUMENTS)


def test_a_dataset_config_names_the_tokenizer_and_validation(folder_of, corpus_of, write):
    folder_of({"a.bin": llmc(IDS), "b.bin": bare([5, 6])})
    fields = {"path": "a.bin", "eval_path": "b.bin", "tokenizer_path": "bytes"}
    corpus = corpus_of(write("tokens/mine.json", json.dumps(fields)))
    assert (corpus.n_vocab, corpus.eos_id, validation_ids(corpus)) == (257, EOS, [5, 6])


def test_a_cached_index_gives_the_same_batches_until_the_file_changes(folder_of, corpus_of):
    folder = folder_of({"train.bin": bare(IDS * 12)})
    first, second = (corpus_of(folder, **VOCABULARY) for _ in range(2))
    np.testing.assert_array_equal(first.train_batch(3), second.train_batch(3))
    folder_of({"train.bin": bare(IDS * 6 + IDS[::-1] + IDS * 5)})
    assert corpus_of(folder, **VOCABULARY).fingerprint != first.fingerprint


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.bin": bare([*IDS, 257])}, "a.bin: read as nanoGPT's 16-bit ids, .* id 257, outside"),
        ({"a.bin": llmc([2**31], 20240801, 7, "<u4")}, "llm.c's 32-bit ids, .* id 2147483648"),
        (megatron([[1, -2, 3, 4]], "<i4", 4), "a.bin: .* negative token id -2"),
        ({"a.bin": bare(IDS)[:-1]}, "a.bin: .* odd number"),
        ({"a.bin": llmc(IDS)[:-2]}, "a.bin: has .* llm.c header promises"),
        ({"a.bin": llmc(IDS)[:500]}, "a.bin: has 500 bytes"),
        (MEGATRON | {"a.bin": MEGATRON["a.bin"][:-2]}, "a.bin: has .*a.idx promises"),
        (MEGATRON | {"a.idx": MEGATRON["a.idx"][:-8]}, "a.idx: is cut off"),
        (MEGATRON | {"a.idx": b"TNTIDX\0\0"}, "a.idx: is not Megatron's"),
        ({"a.idx": MEGATRON["a.idx"]}, "a.bin: cannot be read"),
        (MEGATRON | {"b.bin": bare(IDS)}, "b.bin: .* .idx is missing"),
        ({"a.bin": bare(IDS, "<u4")}, "a.bin: .* 32 bits"),
        ({"a.bin": llmc(IDS, 20240326, 3)}, "a.bin: .* not that of a token file"),
        ({"a.bin": "plain words\n" * 50}, "a.bin: .* seems to be text"),
        ({"a.bin": b"PK\x03\x04\0\0"}, "a.bin: .* PyTorch's weights"),
        ({"a.bin": b""}, "a.bin: holds 0 tokens"),
    ],
)
def test_a_bad_file_is_refused_by_name(files, message, folder_of, corpus_of):
    with pytest.raises(InputError, match=message):
        corpus_of(folder_of(files), **VOCABULARY)


def test_what_is_missing_is_named(folder_of, corpus_of, tmp_path):
    folder = folder_of({"train.bin": bare(IDS), "readme.md": "About these."})
    for name, message in (
        (folder, "holds 0 text files.*train.bin"),
        (f"{folder}/train.bin", f'datasets="{folder}/train.bin" tokenizer=NAME'),
    ):
        with pytest.raises(InputError, match=message):
            prepare(name, tmp_path / "prepared", "bytes")
    with pytest.raises(InputError, match='tokenizer="gpt2", or give n_vocab=N'):
        corpus_of(folder)


@pytest.mark.slow
@pytest.mark.usefixtures("uncompiled")
def test_a_run_resumes_bit_for_bit_from_another_folder(folder_of, tmp_path, monkeypatch, caplog):
    folder_of({"x_train_1.bin": llmc(IDS), "x_val_0.bin": llmc(IDS[:40])})
    config, text = write_run_inputs(tmp_path, train_steps=4)
    prepare(text, tmp_path / "bytes", "bytes")
    monkeypatch.chdir(tmp_path)
    keys = {"datasets": "tokens/x_train_*.bin", "tokenizer": "bytes/tokenizer.json"}
    gptmesh.train(config, model_path="whole", **keys)
    gptmesh.train(config, train_steps=2, **keys)
    monkeypatch.chdir(tmp_path / "bytes")
    gptmesh.train(tmp_path / "run", train_steps=4)
    assert_same_bits(stored_arrays(tmp_path / "run"), stored_arrays(tmp_path / "whole"))
    assert "bits_per_byte" in logged(tmp_path / "run", "eval")[-1]
    assert "no effect" not in caplog.text
