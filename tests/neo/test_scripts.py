"""The data scripts under GPT-Neo's flags, and the archives that its data comes in."""

import io
import json
import lzma
import random
import tarfile
from pathlib import Path

import pytest
import zstandard

from gptmesh.cli.main import main
from gptmesh.data.datasets import find_dataset
from gptmesh.errors import InputError
from gptmesh.neo.scripts import create_tfrecords, train_tokenizer
from gptmesh.runtime import tf
from gptmesh.tokenizer import load_tokenizer
from tests.data.reading import read_documents

TEXTS = ["eleven byte", "thirteen byte", "é", "seven b"]


def tar_of(files):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    load_tokenizer("bytes").save("bytes.json")
    Path("text").mkdir()
    Path("text/a.txt").write_text(TEXTS[0])
    members = {"1.txt": TEXTS[1].encode(), "._1.txt": b"\xff", "2.txt": TEXTS[2].encode("utf-32")}
    members |= {"./.git/config": b"hidden"}
    Path("text/b_data.xz").write_bytes(lzma.compress(tar_of(members)))
    Path("text/c.jsonl.zst").write_bytes(
        zstandard.compress(json.dumps({"text": TEXTS[3]}).encode())
    )


def create(flags):
    common = "--input_dir text --encoder_path bytes.json --name x --minimum_size 3"
    return main(f"{common} {flags}".split(), create_tfrecords)


def records():
    """As TensorFlow reads them."""
    files = sorted(map(str, Path("tfrecords").iterdir()))
    examples = (tf.train.Example.FromString(x.numpy()) for x in tf.data.TFRecordDataset(files))
    return [list(example.features.feature["text"].int64_list.value) for example in examples]


@pytest.mark.parametrize(
    ("flag", "separator"), [("", [256]), ("--separator 0 1", [0, 1]), ("--separator [9]", [9])]
)
def test_chunks_are_consecutive_pieces_of_the_documents_and_separators(flag, separator, capsys):
    assert create(f"--chunk_size 8 --files_per 2 {flag}") == 0
    stream = [id_ for text in TEXTS if text != "é" for id_ in [*text.encode(), *separator]]
    assert records() == [stream[at : at + 9] for at in range(0, len(stream) - 8, 9)]
    counts = [int(path.stem.split("_")[-1]) for path in sorted(Path("tfrecords").iterdir())]
    assert counts == [2, len(stream) // 9 - 2]
    assert (
        f"1 document(s) under 3 tokens, and {len(stream) % 9} token(s)" in capsys.readouterr().out
    )


def test_in_documents_mode_each_record_is_a_document():
    long = "word " * 5000
    Path("text/d.txt").write_text(long)
    assert create("--mode documents --minimum_size 0") == 0
    assert records() == [list(text.encode()) for text in [*TEXTS, long]]


def test_ftfy_repairs_and_normalizes_only_when_asked():
    Path("text/a.txt").write_text("cafÃ© ½", "utf-8")
    assert create("--mode documents --ftfy") == create("--mode documents --name y") == 0
    assert [bytes(record).decode() for record in records()[::3]] == ["café 1⁄2", "cafÃ© ½"]


def test_the_dataset_config_finds_its_own_files_from_any_folder(tmp_path, monkeypatch):
    assert create("--chunk_size 8 --output_dir [a] --write_dataset_config") == 0
    assert create("--chunk_size 8 --output_dir [a] --name x_val") == 0
    monkeypatch.chdir("text")
    dataset = find_dataset("x", str(tmp_path / "configs"), need_train=True)
    assert [Path(file.path).name for file in dataset.train_files] == ["x_0_3.tfrecords"]
    assert (dataset.n_vocab, dataset.eos_id) == (load_tokenizer(dataset.tokenizer).n_vocab, 256)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "34 token(s) that fill no last chunk"),
        ("--mode documents --minimum_size 99", "4 document(s) under"),
        ("--separator 50256", "the tokenizer has 257 ids"),
        ("--input_dir nowhere", "no such folder"),
        ("--input_dir .", "none of its 2 files"),
    ],
)
def test_bad_input_is_explained_and_writes_nothing(flags, words, capsys):
    assert create(flags) == 2
    assert words in capsys.readouterr().err and not Path("tfrecords").exists()


def test_nothing_is_overwritten_and_a_failure_leaves_no_record(capsys):
    assert create("--chunk_size 8 --write_dataset_config") == 0
    before = records()
    assert create("--chunk_size 4") == 2
    assert create("--chunk_size 4 --name x_2023") == 2  # `x`'s pattern would match its files.
    assert create("--chunk_size 4 --output_dir other --write_dataset_config") == 2
    Path("text/d.txt").write_text("word " * 500_000)
    Path("text/e.jsonl").write_text("{")
    assert create("--name y --files_per 100") == 2
    assert "e.jsonl, line 1" in capsys.readouterr().err
    assert records() == before


def test_the_tokenizer_script_leaves_its_output_folder_as_it_is():
    flags = ["--base_dir", "text", "--output_dir", "text", "--vocab_size", "300"]
    assert main(flags, train_tokenizer) == 0
    tokenizer = load_tokenizer("text/byte-level-bpe.tokenizer.json")
    assert len(tokenizer.encode("thirteen")) == 1 < len(tokenizer.encode("eleven"))
    assert main([*flags, "--file_type", "txt"], train_tokenizer) == 2
    assert Path("text/a.txt").read_text() == TEXTS[0]


@pytest.mark.parametrize("count", [200, pytest.param(10_000, marks=pytest.mark.release)])
def test_a_damaged_archive_is_named_and_never_read_in_part(count):
    whole = tar_of({f"{number}.txt": text.encode() for number, text in enumerate(TEXTS)})
    forms = [whole[: 5 * 1024], lzma.compress(whole, preset=0)]
    for seed in range(count):
        rng = random.Random(seed)
        content = rng.choice(forms)
        at = rng.randrange(8, len(content))
        rest = rng.choice([b"", bytes([content[at] ^ 1]) + content[at + 1 :]])
        Path("damaged.tar").write_bytes(content[:at] + rest)
        try:
            texts = list(read_documents("damaged.tar"))
        except InputError as error:
            assert str(error).startswith("damaged.tar")
        else:  # A plain archive has checksums of its headers only.
            assert len(texts) == 4 and (texts == TEXTS or content is forms[0]), seed
