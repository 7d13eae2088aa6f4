import errno
import itertools
import os
import signal
import subprocess
import sys
import tracemalloc

import pytest

from gptmesh import storage
from gptmesh.data import encoding, part_writer, prepare, prepare_once
from gptmesh.errors import InputError, RunError
from gptmesh.tokenizer import load_tokenizer
from gptmesh.tokenizer.builders import chars_tokenizer

EOS = 256


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_records_are_consecutive_pieces_of_the_joined_documents(
    write, tmp_path, read_with_tensorflow, monkeypatch
):
    monkeypatch.setattr(part_writer, "TOKENS_PER_FILE", 18)
    monkeypatch.setattr(part_writer, "RECORD_TOKENS", 9)
    texts = ["abcdefghijk", "ABCDEFGHIJKLM", "0123456"]
    source = write("a.jsonl", [{"text": text} for text in texts])
    made = prepare(source, tmp_path / "out", "bytes")
    stream = [*b"abcdefghijk", EOS, *b"ABCDEFGHIJKLM", EOS, *b"0123456"]
    records = read_with_tensorflow(tmp_path / "out/train-*")
    assert records == [stream[start : start + 9] for start in range(0, 33, 9)]
    assert (made.train.n_documents, made.train.n_tokens, len(made.train.files)) == (3, 33, 2)


def test_a_lone_document_gives_its_tail_to_validation(write, tmp_path, prose, read_with_tensorflow):
    prepare(write("a.txt", prose[:90_010]), tmp_path / "out", "chars", 0.1)
    tokenizer = load_tokenizer(str(tmp_path / "out"))
    for part, text in (("train", prose[:81_009]), ("eval", prose[81_009:90_010])):
        ids = itertools.chain(*read_with_tensorflow(tmp_path / f"out/{part}-*"))
        assert tokenizer.decode(ids) == text
    assert tokenizer.n_vocab == len(set(prose)) + 1


@pytest.mark.parametrize(
    ("count", "fraction", "held"), [(100, 0.1, 10), (30, 0.01, 1), (2, 0.9, 1)]
)
def test_many_documents_are_held_out_whole(
    write, tmp_path, read_with_tensorflow, count, fraction, held
):
    source = write("a.jsonl", [{"text": chr(i) * 2} for i in range(count)])
    prepare(source, tmp_path / "out", "bytes", fraction)
    train, validation = (
        set(read_with_tensorflow(tmp_path / f"out/{part}-*")[0]) - {EOS}
        for part in ("train", "eval")
    )
    assert (len(train), len(validation), len(train | validation)) == (count - held, held, count)


def test_a_held_out_share_far_from_the_one_asked_for_is_pointed_out(write, tmp_path, caplog):
    rows = [{"text": "a" * (1 if i % 10 == 1 else 99)} for i in range(100)]
    prepare(write("a.jsonl", rows), tmp_path / "out", "bytes", 0.1)
    assert "0.2% of the tokens are held out, not 10.0%" in caplog.text


def test_memory_does_not_grow_with_one_large_file(write, tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "BATCH_CHARACTERS", 1 << 15)
    tokenizer, peaks = load_tokenizer("bytes"), []
    for repeats in (40_000, 240_000):
        source = write("a.txt", "some words " * repeats)
        tracemalloc.start()
        prepare(source, tmp_path / str(repeats), tokenizer, 0.1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 1_200_000  # The text grows by 2.2 MB.


def test_an_empty_folder_gives_counts_and_no_output(tmp_path):
    (tmp_path / "in").mkdir()
    with pytest.raises(InputError, match="holds 0 text files"):
        prepare(tmp_path / "in", tmp_path / "out", "bytes")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("last", "message"), [({"text": "az"}, "no token for 'z'"), ({"txt": "a"}, "no field")]
)
def test_a_late_error_names_its_line_and_leaves_nothing(
    write, tmp_path, monkeypatch, last, message
):
    monkeypatch.setattr(encoding, "BATCH_CHARACTERS", 100)
    source = write("a.jsonl", [{"text": "a" * 1000}] * 9 + [last])
    with pytest.raises(InputError, match=rf"a\.jsonl, line 10: .*{message}"):
        prepare(source, tmp_path / "out", chars_tokenizer(["a"]))
    assert not (tmp_path / "out").exists()


def test_a_full_disk_leaves_nothing(write, tmp_path, monkeypatch):
    def full(file):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(storage, "sync", full)
    with pytest.raises(RunError, match="No space left"):
        prepare(write("a.txt", "text"), tmp_path / "out", "bytes")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("fraction", [-0.1, 1, float("nan"), 0.9])
def test_a_fraction_that_leaves_no_training_text_is_refused(write, tmp_path, fraction):
    with pytest.raises(InputError, match=r"eval fraction|0 training"):
        prepare(write("a.txt", "ab"), tmp_path / "out", "bytes", fraction)


@pytest.mark.parametrize("function", [prepare, prepare_once])
def test_a_folder_that_holds_something_is_left_alone(write, tmp_path, function):
    write("out/tokenizer.json", "mine")
    with pytest.raises(InputError, match="already holds something"):
        function(write("a.txt", "text"), tmp_path / "out", "bytes")
    assert contents(tmp_path / "out") == {"tokenizer.json": b"mine"}


def test_prepare_once_reuses_the_same_content_from_anywhere(write, tmp_path):
    out = tmp_path / "out"
    made = prepare_once(write("a.txt", "some text"), out, "chars", 0.2)
    os.utime(out / "train-00000.tfrecords", (0, 0))
    for tokenizer in ("chars", load_tokenizer(str(out))):
        assert prepare_once(write("moved/b.txt", "some text"), out, tokenizer, 0.2) == made
    assert (out / "train-00000.tfrecords").stat().st_mtime == 0


@pytest.mark.parametrize(
    ("text", "tokenizer", "fraction", "named"),
    [
        ("same test", "bytes", 0.2, "text"),
        ("some text", "chars", 0.2, "tokenizer"),
        ("some text", "bytes", 0.3, "eval fraction"),
    ],
)
def test_prepare_once_refuses_other_input(write, tmp_path, text, tokenizer, fraction, named):
    prepare_once(write("a.txt", "some text"), tmp_path / "out", "bytes", 0.2)
    before = contents(tmp_path / "out")
    with pytest.raises(InputError, match=rf"different {named}\."):
        prepare_once(write("a.txt", text), tmp_path / "out", tokenizer, fraction)
    assert contents(tmp_path / "out") == before


def test_a_killed_attempt_never_looks_finished_and_is_redone(write, tmp_path, corpus_of):
    source, out = write("a.txt", "some text " * 500), tmp_path / "out"
    killed_at_the_last_moment = (
        "import os, sys; from gptmesh.data import manifest, prepare_once;"
        "manifest.Manifest.write = lambda *_: os.kill(os.getpid(), 9);"
        "prepare_once(sys.argv[1], sys.argv[2], 'bytes', 0.5)"
    )
    result = subprocess.run([sys.executable, "-c", killed_at_the_last_moment, source, out])
    assert result.returncode == -signal.SIGKILL
    by_pattern = write("neo.json", '{"path": "out/train-*", "tokenizer_path": "bytes"}')
    uses = [lambda: corpus_of(out), lambda: corpus_of(by_pattern)]
    for use in [*uses, lambda: prepare(source, out, "bytes")]:
        with pytest.raises(InputError, match="has not finished"):
            use()
    prepare_once(source, out, "bytes")
    prepare(source, tmp_path / "unbroken", "bytes")
    assert contents(out) == contents(tmp_path / "unbroken")


@pytest.mark.slow
def test_shakespeare_has_nanogpts_token_counts(test_data, tmp_path):
    for tokenizer, counts in (("chars", (1_003_854, 111_540)), ("gpt2", (301_966, 36_059))):
        made = prepare(test_data / "tinyshakespeare.txt", tmp_path / tokenizer, tokenizer, 0.1)
        assert (made.train.n_tokens, made.eval.n_tokens) == counts
