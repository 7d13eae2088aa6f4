import bz2
import gzip
import json
import lzma
import os

import pytest
import zstandard

from gptmesh import text_files
from gptmesh.errors import InputError
from gptmesh.text_files import read_json_objects, read_text
from tests.data.reading import read_documents

TEXTS = ["first é\nline", "second \u2028 🙂"]
LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
COMPRESSORS = {"gz": gzip.compress, "zst": zstandard.compress, "bz2": bz2.compress}
COMPRESSORS["xz"] = lzma.compress
SAVED_AS = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16-le": lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode("utf-16-le"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_encoding_and_line_endings_do_not_change_the_text(write, form):
    assert read_text(write("a.txt", SAVED_AS[form](TEXTS[0]))) == TEXTS[0]
    assert list(read_documents(write("a.jsonl", SAVED_AS[form](LINES)))) == TEXTS


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_joined_compressed_files_are_read_to_their_end(write, suffix):
    path = write(f"a.JSONL.{suffix.upper()}", COMPRESSORS[suffix](LINES.encode("utf-8-sig")) * 2)
    assert list(read_documents([path])) == TEXTS * 2


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_cut_off_archive_is_named(write, prose, suffix):
    whole = COMPRESSORS[suffix](prose.encode())
    for length in (0, 1, len(whole) // 2, len(whole) - 1):
        with pytest.raises(InputError, match=f"a.txt.{suffix}: damaged or cut off"):
            list(read_documents(write(f"a.txt.{suffix}", whole[:length])))


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_damaged_later_frame_is_not_taken_for_the_end(write, suffix):
    frame = COMPRESSORS[suffix](LINES.encode())
    with pytest.raises(InputError, match="damaged or cut off"):
        list(read_documents(write(f"a.jsonl.{suffix}", frame + b"?" + frame[1:])))


def test_zstd_with_a_window_past_the_default_limit_is_read(write):
    settings = zstandard.ZstdCompressionParameters(window_log=28)
    packer = zstandard.ZstdCompressor(compression_params=settings).compressobj()
    path = write("a.jsonl.zst", packer.compress(LINES.encode()) + packer.flush())
    assert list(read_documents(path)) == TEXTS


def test_blank_lines_are_skipped_but_counted(write):
    path = write("a.jsonl", '\n{"a": 1}\n  \n{"a": 2}')
    assert list(read_json_objects(path)) == [(2, {"a": 1}), (4, {"a": 2})]


def test_another_field_can_hold_the_text(write):
    path = write("a.jsonl", [{"body": "yes", "text": "no"}, {"body": ""}])
    assert list(read_documents(path, text_key="body")) == ["yes"]


def test_parquet_rows_are_documents(tmp_path, write):
    import pyarrow
    from pyarrow import parquet

    parquet.write_table(pyarrow.table({"text": TEXTS}), tmp_path / "a.parquet")
    assert list(read_documents(tmp_path / "a.parquet")) == TEXTS
    parquet.write_table(pyarrow.table({"text": ["a" * 10**5] * 300}), tmp_path / "bomb.parquet")
    with pytest.raises(InputError, match=r"bomb\.parquet: unpacks to over"):
        list(read_documents(tmp_path / "bomb.parquet"))
    with pytest.raises(InputError, match=r"row 1: has no field \"body\" \(its fields: 'text'"):
        list(read_documents(tmp_path / "a.parquet", "body"))
    with pytest.raises(InputError, match=r"cut\.parquet: not valid Parquet"):
        list(read_documents(write("cut.parquet", (tmp_path / "a.parquet").read_bytes()[:-9])))


def test_a_folder_gives_its_text_files_in_order_and_tells_of_the_rest(write, tmp_path, caplog):
    for name in ("b [1] é.TXT", "a/deep.md", ".hidden.txt", "c.py"):
        write(f"in [x]/{name}", name)
    write("in [x]/empty.txt", "")
    assert list(read_documents(tmp_path / "in [x]")) == ["a/deep.md", "b [1] é.TXT"]
    assert "c.py" in caplog.text


def test_links_give_each_file_once(write, tmp_path):
    (tmp_path / "b.txt").symlink_to(write("a.txt", "a"))
    (tmp_path / "loop").symlink_to(tmp_path)
    assert list(read_documents(tmp_path)) == ["a"]


def test_a_pattern_may_lie_in_a_folder_with_brackets(write, tmp_path):
    write("é [1]/deep/a.txt", "a")
    assert list(read_documents(tmp_path / "é [1]/**/[ab].txt")) == ["a"]


def test_a_pattern_takes_any_suffix_and_each_file_once(write, tmp_path):
    second, _ = write("b.py", "b"), write("a.py", "a")
    assert list(read_documents([second, tmp_path / "*.py"])) == ["b", "a"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"fine\n" * 20_000 + b"caf\xe9", "line 20001: not valid UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "UTF-16 with no byte order mark"),
        ("a.txt", "text".encode("utf-16")[:-1], "not valid UTF-16"),
        ("a.txt", "", "0 documents"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "line 2: not valid JSON"),
        ("a.jsonl", '{"body": "a"}', "line 1: has no field \"text\".*'body'.*columns="),
        ("a.jsonl", '{"text": null}', 'line 1: "text" is null'),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1: .* half a character"),
        ("a.jsonl", '["a"]', "line 1: not valid JSON rows"),
        ("a.jsonl", '{"a":' + "[" * 1_000_000, "line 1: .*nested too deeply"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_text_is_named_with_its_line(write, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        list(read_documents(write(name, content)))


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_line_past_the_limit_is_refused(write, monkeypatch, name):
    monkeypatch.setattr(text_files, "MAX_HELD_CHARACTERS", 100)
    monkeypatch.setattr(text_files, "_BLOCK_CHARACTERS", 10)
    with pytest.raises(InputError, match="line 1: reaches the limit of 100"):
        list(read_documents(write(name, [{"text": "a" * 100}])))


def test_a_pattern_that_matches_nothing_is_refused(write, tmp_path):
    with pytest.raises(InputError, match=r"\*\.text: no file"):
        list(read_documents([write("a.txt", "a"), tmp_path / "*.text"]))


def test_a_pipe_is_refused_rather_than_half_read():
    reader, writer = os.pipe()
    try:
        with pytest.raises(InputError, match="is a pipe"):
            list(read_documents(f"/dev/fd/{reader}"))
    finally:
        os.close(reader)
        os.close(writer)
