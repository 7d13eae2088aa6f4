"""Files of rows, and data sets' folders."""

import csv
import gzip
import io
import json
import tarfile

import pyarrow.feather
import pyarrow.ipc
import pyarrow.parquet
import pytest

from gptmesh import text_files
from gptmesh.data import prepare, prepare_once, train_tokenizer
from gptmesh.errors import InputError
from tests.data.reading import read_documents

TEXTS = ['One, "two"; three\nand\ttabs', " é 🙂 007 ", "NA"]
ROWS = [{"id": str(number), "body": text} for number, text in enumerate(TEXTS)]


def table(rows=ROWS, **dialect):
    file = io.StringIO()
    writer = csv.DictWriter(file, rows[0], **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue()


def arrow(rows, save):
    file = io.BytesIO()
    save(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


def as_stream(rows, file):
    with pyarrow.ipc.new_stream(file, rows.schema) as writer:
        writer.write_table(rows, max_chunksize=2)


CONTAINERS = {
    "a.jsonl": lambda rows: rows,
    "a.json": json.dumps,
    "indented.json": lambda rows: json.dumps(rows, indent=2),
    "a.json.gz": lambda rows: gzip.compress(json.dumps(rows).encode()),
    "array.jsonl": json.dumps,
    "one-after-another.json": lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows),
    "a.csv": table,
    "a.TSV": lambda rows: table(rows, delimiter="\t"),
    "a.parquet": lambda rows: arrow(rows, pyarrow.parquet.write_table),
    "file.arrow": lambda rows: arrow(rows, pyarrow.feather.write_feather),
    "stream.arrow": lambda rows: arrow(rows, as_stream),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_each_row_is_a_document(write, name):
    assert list(read_documents(write(name, CONTAINERS[name](ROWS)), "body")) == TEXTS


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_completion_labelled_false_is_left_out_and_counted(write, caplog, name):
    answers = [("good", True), ("bad", False), ("worse", False)]
    rows = [{"prompt": "Q", "completion": text, "label": label} for text, label in answers]
    assert list(read_documents(write(name, CONTAINERS[name](rows)))) == ["Qgood"]
    assert 'left out 2 row(s) whose "label" is false' in caplog.text


def test_a_label_beside_plain_text_is_a_class(write):
    assert list(read_documents(write("a.jsonl", [{"text": "a", "label": 0}]))) == ["a"]


SEMICOLONS = table(delimiter=";")
AS_SAVED = {
    "semicolons": SEMICOLONS,
    "a stated separator": "sep=:\r\n" + table(delimiter=":"),
    "a mark": SEMICOLONS.encode("utf-8-sig"),
    "utf-16 with tabs": table(delimiter="\t").encode("utf-16"),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "capitals": table().replace("id,body", "ID,BODY "),
    "empty rows": ";\r\n\r\n" + SEMICOLONS.replace("\r\n", "\r\n;\r\n\r\n"),
    "a title": "Notes, 2024;\r\n;\r\n" + SEMICOLONS,
    "a last separator": SEMICOLONS.replace("\r\n", ";\r\n"),
    "one column": table([{"body": text} for text in TEXTS]),
    "two files joined": table(ROWS[:1]) + "\ufeff" + table(ROWS[1:]),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_a_table_reads_the_same_however_a_spreadsheet_saved_it(write, form):
    assert list(read_documents(write("a.csv", AS_SAVED[form]), "body")) == TEXTS


def test_an_array_is_read_an_object_at_a_time(write, monkeypatch):
    rows = [{"n": -1.5e-30, "ok": False, "text": "🙂" * n + "x"} for n in range(12)]
    path = write("a.json", json.dumps(rows, indent=1))
    monkeypatch.setattr(text_files, "MAX_HELD_CHARACTERS", 400)
    for size in range(1, 30):
        monkeypatch.setattr(text_files, "_BLOCK_CHARACTERS", size)
        assert list(text_files.read_json_objects(path)) == [
            (2 + 5 * number, row) for number, row in enumerate(rows)
        ]
    with pytest.raises(InputError, match="line 1: reaches the limit of 400"):
        list(read_documents(write("b.json", json.dumps([{"text": "a" * 2000}]))))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "Title\nid;body\n1;a\n", "line 3: has no field \"text\".*'id', 'body'"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c, d\n', "line 4: has 3 cell.*quotes around"),
        ("a.csv", "id,text\n1,a\nb\n", "line 3: has 1 cell"),
        ("a.csv", "text\nwell,\n", "line 2: has 2 cell"),
        ("a.csv", 'id,text\n1,"cut\noff', "line 2: not valid CSV"),
        ("a.tsv", 'id\ttext\n1\t"No," he said\n', "line 2: not valid CSV"),
        ("a.csv", "text,Text\na,b\n", 'two columns "text"'),
        ("a.csv", "id,kind,body\n1,text,a\n2,image,b\n", "line 1 may be the header"),
        ("a.csv", "text\ncafé\n".encode("cp1252"), "line 2: not valid UTF-8"),
        ("a.csv", "prompt,completion,label\na,b,bad\n", "line 2: .*may mark a bad answer"),
        ("a.csv", "prompt,completion,label\na,b,FALSE\n", '0 documents.*"label" is false'),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2: not valid JSON"),
        ("a.json", '[{"text": "a"},\n\n{"text": b}]', "line 3: not valid JSON"),
        ("a.json", '[{"id": 1,\n"text": b}]', "line 1: not valid JSON.*'b}]' on line 2"),
        ("a.jsonl", '{"text": "a"}\n{"text": "cut\n{"text": "c"}', "line 2: not valid JSON"),
        ("a.json", '[{"text": "\\ud83d\\u0041"}]', "half a character"),
        ("a.json", '[{"text": "a"},]', r"not valid JSON rows \(at '\]'"),
        ("a.json", '// Mine\n[{"text": "a"}]', "line 1: .*no comments"),
        ("a.jsonl", '```json\n{"text": "a"}', "line 1: .*code fences"),
        ("a.json", '["a", "b"]', "Write each as an object"),
        ("a.json", '{"data": [{"text": "a"}]}', "its fields: 'data'"),
        ("a.json", '{"text": {"0": "a"}}', "a string in each row"),
        ("a.arrow", arrow(ROWS, as_stream)[:300], "not valid Arrow"),
        ("a.jsonl", [{"input_ids": [1]}], "holds token ids"),
    ],
    ids=lambda value: str(value)[:20],
)
@pytest.mark.parametrize("by_folder", [False, True], ids=["file", "folder"])
def test_a_file_that_cannot_be_read_gets_advice_that_fits(
    write, tmp_path, name, content, message, by_folder
):
    path = write(name, content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        list(read_documents(tmp_path if by_folder else path))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xlsx", b"PK\x03\x04\0", "spreadsheet .* as CSV"),
        ("train.bin", b"a\0b\0", "token ids"),
        ("a.pdf", "%PDF-1.4", "Save its text"),
        ("a.rtf", "{\\rtf1 a}", "Save its text"),
    ],
)
def test_a_file_that_is_no_text_is_refused(write, tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        list(read_documents(write(name, content)))
    with pytest.raises(InputError, match=f"holds 0 text files.*{name}"):
        list(read_documents(tmp_path))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("prepare a.txt --text-key body --tokenizer bytes --output out", "its suffix"),
        ("tokenizer a.txt --text-key body --vocab-size 300 --output out", "its suffix"),
        ("prepare in --eval-fraction 0.1 --tokenizer bytes --output out", "has no effect"),
    ],
)
def test_a_flag_without_effect_is_the_one_message(
    write, tmp_path, cli, monkeypatch, command, message
):
    monkeypatch.chdir(tmp_path)
    for name in ("a.txt", "in/train.txt", "in/validation.txt", "in/other.py"):
        write(name, table())
    status, _, errors = cli(*command.split())
    assert status == 2 and message in errors and errors.count("\n") == 1
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["a.txt", "a.bin", "a.db"])
def test_plain_text_is_read_as_in_the_first_release(write, caplog, name):
    assert list(read_documents(write(name, "A body of text"), "body")) == ["A body of text"]
    assert "has no effect" in caplog.text


def test_a_table_in_an_archive_is_a_text_unless_it_has_the_texts_column(write, tmp_path, caplog):
    with tarfile.open(tmp_path / "code.tar", "w") as archive:
        for name, content in {"a.py": "pass", "b.csv": "id,body\n1,x\n"}.items():
            archive.add(write(name, content), name)
    assert list(read_documents(tmp_path / "code.tar")) == ["pass", "id,body\n1,x\n"]
    assert '1 table(s), such as "b.csv"' in caplog.text
    with pytest.raises(InputError, match=r"b\.csv.*Unpack the archive"):
        list(read_documents(tmp_path / "code.tar", "body"))


def test_a_text_key_serves_the_tables_among_mixed_inputs(write):
    inputs = [write("a.txt", "plain"), write("b.csv", table())]
    assert list(read_documents(inputs, "body")) == ["plain", *TEXTS]


def parts(folder, read_with_tensorflow):
    records = (read_with_tensorflow(folder / f"{part}-*") for part in ("train", "eval"))
    return [bytes(min(token, 124) for row in rows for token in row).decode() for rows in records]


@pytest.mark.parametrize(
    "names",
    [
        "train.jsonl validation.jsonl test.jsonl",
        "Train.csv dev.csv eval.csv",
        "wiki.train.txt wiki.valid.txt wiki.test.txt",
        "my_train_1.json my_val_1.json my_test_1.json",
        "data/train-00000-of-00001.parquet data/validation-00000-of-00001.parquet test.parquet",
        "training/test_a.txt val/b.txt testing/train.txt",
    ],
)
def test_a_data_sets_folder_is_used_by_its_splits(
    write, tmp_path, caplog, read_with_tensorflow, names
):
    write("test/README.md", "about")
    for name, text in zip(names.split(), ("seen", "held", "never"), strict=True):
        save = CONTAINERS.get("a." + name.rpartition(".")[2])
        write(f"test/{name}", save([{"text": text}]) if save else text)
    for _ in range(2):
        prepare_once(tmp_path / "test", tmp_path / "out", "bytes", 0.05)
    assert parts(tmp_path / "out", read_with_tensorflow) == ["seen", "held"]
    [note] = [x.message for x in caplog.records if x.levelname == "WARNING"]
    train, validation, test = names.split()
    assert f"Trained on: {train}" in note and f"those: {validation}" in note
    assert test in note.partition("Left out")[2] and "README.md" in note
    assert list(read_documents(tmp_path / "test")) == ["held"]
    assert len(train_tokenizer(tmp_path / "test", 300).encode("held")) == 4
    assert prepare(tmp_path / "test", tmp_path / "chars", "chars").n_vocab == len({*"seenheld"}) + 1


def test_a_folder_that_datasets_saved_is_read(tmp_path, read_with_tensorflow):
    import datasets

    texts = {"train": ["a", "b", "c"], "validation": ["d"], "test": ["e"]}
    splits = {name: datasets.Dataset.from_dict({"text": rows}) for name, rows in texts.items()}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "in", num_shards={"train": 2})
    datasets.load_from_disk(tmp_path / "in").map(lambda row: {"text": "cached"})
    prepare(tmp_path / "in", tmp_path / "out", "bytes")
    assert parts(tmp_path / "out", read_with_tensorflow) == ["a|b|c", "d"]
    assert list(read_documents(tmp_path / "in/train")) == texts["train"]
