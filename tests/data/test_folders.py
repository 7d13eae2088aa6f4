"""Which files a folder or a pattern stands for, and which of them are held out."""

import json
import os

import pytest

from gptmesh.data.readers.inputs import find_files
from gptmesh.errors import InputError


def fault_of(path):
    with open(path) as file:
        return InputError(f"{path}: has no text") if file.read() == "no rows" else None


@pytest.fixture
def make(write, tmp_path, monkeypatch):
    """Writes files under `in`. A name that ends in ! gets no document."""
    monkeypatch.chdir(tmp_path)

    def make_files(names):
        for name in names.split(","):
            write(f"in/{name.rstrip('!')}", "no rows" if name.endswith("!") else name)

    return make_files


def find(name="in", to_score=False):
    """The files to use, those to validate on, and all that is told."""
    found = find_files(name, fault_of, to_score)
    parts = (found.text, found.validation)
    return *(",".join(os.path.relpath(x, "in") for x in part) for part in parts), " ".join(
        found.notes
    )


@pytest.mark.parametrize(
    "names",
    [
        "README.md,evaluation.md,"
        + ",".join(f"page{n}.md" for n in range(10, 31))
        + ",training.md",
        "emma.txt,the last train.txt,the test.txt",
        "a.txt,dev.txt,train.txt",
        "guide/intro.md,guide/testing.md,guide/training.md",
        "a.jsonl,dev.md,intro.md,train.jsonl",
        "a.jsonl,training.jsonl",
        "intro.md,training/a.md",
    ],
    ids=lambda names: names[:30],
)
@pytest.mark.parametrize("to_score", [False, True])
def test_a_splits_word_in_some_names_drops_no_file(make, names, to_score):
    make(names)
    assert find(to_score=to_score)[:2] == (names, "")


@pytest.mark.parametrize("names", ["a.jsonl,test.jsonl", "a.txt,test.txt,train.txt"])
def test_training_on_a_file_that_is_named_as_held_out_is_told(make, names):
    make(names)
    text, _, told = find()
    assert text == names and "also test." in told


@pytest.mark.parametrize(
    "names",
    [
        "train.jsonl,validation.jsonl,test.jsonl",
        "Train.csv,dev.csv,eval.csv",
        "wiki.train.txt,wiki.valid.txt,wiki.test.txt",
        "my_train_1.json,my_val_1.json,my_test_1.json",
        "data/train-00000-of-00001.parquet,data/validation-0.parquet,data/test-0.parquet",
        "training/test_a.txt,val/b.txt,testing/train.txt",
    ],
)
def test_a_data_sets_folder_is_used_by_its_splits(make, names):
    make(f"README.md,{names}")
    train, validation, test = names.split(",")
    *used, told = find()
    assert used == [train, validation]
    assert f"Trained on: {train}" in told and f"those: {validation}" in told
    assert test in told.partition("Left out")[2] and "README.md" in told
    assert find(to_score=True)[:2] == (validation, "")
    assert find("in::test", to_score=True)[:2] == (test, "")


@pytest.mark.parametrize(
    ("train", "held_out", "other"),
    [
        ("training.jsonl", "dev.jsonl", "cooking.jsonl"),
        ("train.csv", "val.csv", "notes.md"),
        ("training/a.md", "dev/b.md", "intro.md"),
    ],
)
def test_a_file_of_no_split_is_neither_dropped_nor_trained_on_unasked(make, train, held_out, other):
    make(f"{train},{held_out},{other}")
    with pytest.raises(InputError, match=f"{other}.* in::train"):
        find()
    *used, told = find("in::train")
    assert used == [train, held_out] and f"Left out: {other}" in told


def test_a_choice_that_the_folder_lacks_is_refused(make):
    make("a/train.csv,a/test.csv,b/x.txt")
    for name, message in {
        "in/a::dev": 'no split "dev". Choose from test, train',
        "in/b::train": 'no splits. Drop ":train"',
        "in/a:en": 'no subsets. Drop ":en"',
    }.items():
        with pytest.raises(InputError, match=message):
            find(name)


def test_whatever_a_folder_leaves_out_is_told(make):
    make("README.md,a.csv,b.jsonl,c.py,train_stats.json!")
    text, _, told = find()
    assert text == "a.csv,b.jsonl"
    assert all(name in told for name in ("README.md", "c.py", "train_stats.json"))


def test_a_split_that_cannot_be_read_is_not_passed_over(make):
    make("a/train.csv!,a/test.csv,b/x.txt")
    for name in ("in/a", "in/*"):
        with pytest.raises(InputError, match=r"train\.csv: has no text"):
            find(name)


@pytest.mark.parametrize("pattern", ["in/**/*", "in/**"])
def test_a_pattern_that_reaches_into_subfolders_takes_their_files(make, pattern):
    names = "a.txt,code/b.py,data/test.csv,data/train.csv,data/x.csv,empty/.keep"
    make(names)
    text, validation, told = find(pattern)
    assert sorted(text.split(",")) == names.split(",")[:-1]
    assert not validation and "b.py" not in told


def test_a_matched_folder_without_data_is_told_and_not_fatal(make):
    make("a.txt,code/b.py,web/package.json!,scans/c.pdf")
    text, _, told = find("in/*")
    assert text == "a.txt" and all(name in told for name in ("code", "package.json", "c.pdf"))
    for name in ("in/code", "in/c*"):
        with pytest.raises(InputError, match="in/code: holds 0 text files"):
            find(name)


def test_a_folder_that_datasets_saved_gives_its_shards(tmp_path, monkeypatch):
    import datasets

    monkeypatch.chdir(tmp_path)
    rows = datasets.Dataset.from_dict({"text": ["a", "b"]})
    datasets.DatasetDict(train=rows, validation=rows).save_to_disk("in", num_shards={"train": 2})
    datasets.load_from_disk("in").map(lambda row: {"text": "cached"})
    found = find_files("in", lambda path: None, False)
    for split, paths in {"train": found.text, "validation": found.validation}.items():
        state = json.loads((tmp_path / "in" / split / "state.json").read_text())
        assert paths == [f"in/{split}/{file['filename']}" for file in state["_data_files"]]
