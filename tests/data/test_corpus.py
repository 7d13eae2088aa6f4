import collections
import gzip
import json
import shutil
import string

import numpy as np
import pytest

from gptmesh import storage
from gptmesh.data import part_writer, prepare, record_index
from gptmesh.data.shuffle import EpochOrder
from gptmesh.errors import InputError
from tests.data.reading import load_index

EOS = 256
LETTERS = string.ascii_letters + string.digits  # All different, so a token tells its position.


@pytest.fixture
def prepared(write, tmp_path, monkeypatch):
    """Prepares documents as bytes, in records so short that most rows span two."""

    def make(*documents, name="data", fraction=0.0, tokenizer="bytes"):
        lines = [d if isinstance(d, dict) else {"text": d} for d in documents]
        source = write(f"{name}.jsonl", lines)
        with monkeypatch.context() as patch:
            patch.setattr(part_writer, "RECORD_TOKENS", 7)
            prepare(source, tmp_path / name, tokenizer, fraction)
        return str(tmp_path / name)

    return make


def rows_of(batches):
    """Each row as its first input and its scored labels."""
    return [
        [int(tokens[0]), *labels[labels >= 0].tolist()]
        for batch in batches
        for tokens, labels in zip(*batch[:2], strict=True)
    ]


def train_rows(corpus, steps):
    return rows_of(map(corpus.train_batch, steps))


def scored(corpus, batch_size=3):
    batches = corpus.eval_batches(corpus.eval_sets[0], batch_size)
    return [token for row in rows_of(batches) for token in row[1:]]


def chunks(count, length=9, first=0):
    return np.arange(first, first + count * length).reshape(count, length).tolist()


@pytest.mark.parametrize("size", [1, 2, 3, 10, 16, 17, 1000])
def test_each_epoch_is_a_permutation(size):
    order = EpochOrder(size, seed=1)
    for epoch in (0, 1, 10**9):
        assert sorted(order[epoch * size + i] for i in range(size)) == list(range(size))


def test_an_item_lands_anywhere_and_has_no_usual_neighbour():
    order = EpochOrder(10, seed=0)
    openings = collections.Counter((order[10 * e], order[10 * e + 1]) for e in range(4500))
    assert len(openings) == 90
    assert 20 < min(openings.values()) <= max(openings.values()) < 100  # 50 on average.


@pytest.mark.parametrize("n_ctx", [3, 8, 20])
def test_rows_are_windows_of_the_stream_at_any_context(prepared, corpus_of, n_ctx):
    corpus = corpus_of(prepared(LETTERS[:30], LETTERS[30:]), n_ctx=n_ctx)
    ring = f"{LETTERS[:30]}{chr(EOS)}{LETTERS[30:]}{chr(EOS)}" * 2
    for batch in map(corpus.train_batch, range(20)):
        assert batch.tokens.shape == batch.labels.shape == (2, n_ctx)
        assert batch.tokens.dtype == batch.labels.dtype == np.int32
        np.testing.assert_array_equal(batch.tokens[:, 1:], batch.labels[:, :-1])
        assert all("".join(map(chr, row)) in ring for row in rows_of([batch]))
    assert corpus.n_train_tokens == 63


def test_an_epoch_repeats_no_token_and_the_next_cuts_elsewhere(prepared, corpus_of):
    corpus = corpus_of(prepared(LETTERS), train_batch_size=7)  # One batch is one epoch.
    epochs = [corpus.train_batch(step) for step in range(5)]
    assert all(len(np.unique(epoch.labels)) == 56 for epoch in epochs)
    assert len({frozenset(epoch.tokens[:, 0]) for epoch in epochs}) >= 4


@pytest.mark.parametrize("mode", [None, "chunks", "documents_fixed", "documents_random", "slices"])
def test_a_batch_depends_on_seed_and_step_alone(prepared, corpus_of, mode):
    entry = [prepared(LETTERS[:20], LETTERS[20:25], LETTERS[25:]), 2, mode, 1]
    steps = [*range(8), 10**6, 10**12]
    unbroken = corpus_of(entry)
    expected = [train_rows(unbroken, [step]) for step in steps]
    assert [train_rows(corpus_of(entry), [step]) for step in reversed(steps)] == expected[::-1]
    assert train_rows(corpus_of(entry, seed=1), steps) != train_rows(unbroken, steps)


@pytest.mark.parametrize("mode", [None, "chunks"])
def test_ready_cut_records_come_as_they_are_in_a_new_order(gpt_neo_dataset, corpus_of, mode):
    corpus = corpus_of([gpt_neo_dataset(chunks(10)), None, mode, 1], train_batch_size=4)
    rows = train_rows(corpus, range(5))
    assert sorted(rows[:10]) == sorted(rows[10:]) == chunks(10)
    assert chunks(10) != rows[:10] != rows[10:]


def test_chunks_cut_for_a_longer_context_lose_no_target(gpt_neo_dataset, corpus_of):
    rows = train_rows(corpus_of(gpt_neo_dataset(chunks(2, 17))), range(2))
    assert sorted(rows) == [list(range(start, start + 9)) for start in (0, 8, 17, 25)]


def test_whole_documents_are_joined_by_one_end_of_text(gpt_neo_dataset, corpus_of):
    documents = [[1, 2, 3], [], [4, 999], list(range(5, 20)), [20]]
    corpus = corpus_of(gpt_neo_dataset(documents, documents))
    assert scored(corpus) == [1, 2, 3, 999, 4, 999, *range(5, 20), 999, 20]


@pytest.mark.parametrize(("mode", "n_starts"), [("documents_fixed", 1), ("documents_random", 4)])
def test_stitched_documents_give_one_window(gpt_neo_dataset, corpus_of, mode, n_starts):
    documents = chunks(6, 5, first=100)
    joined = [[*a, 999, *b, 999] for a in documents for b in documents if a != b]
    windows = {tuple(pair[i : i + 9]): i for pair in joined for i in range(4)}
    rows = train_rows(corpus_of([gpt_neo_dataset(documents), 2, mode, 1]), range(30))
    assert {windows[tuple(row)] for row in rows} == set(range(n_starts))


def test_slices_stay_in_one_document_drawn_by_the_rows_that_it_fills(prepared, corpus_of):
    short, long = LETTERS[:4], LETTERS[4:48]
    corpus = corpus_of([prepared(short, long), None, "slices", 1])
    rows = ["".join(map(chr, row)) for row in train_rows(corpus, range(35))]
    end = chr(EOS)
    assert rows.count(end + short + end) == 10
    assert sum(len(row) == 9 and row in end + long + end for row in rows) == 60
    assert set("".join(rows)) == set(short + long + end)


@pytest.mark.parametrize(("padding_id", "held"), [(None, 999), (999, 999), (1000, 999), (0, 0)])
def test_padding_is_a_valid_id_and_never_scored(gpt_neo_dataset, corpus_of, padding_id, held):
    entry = [gpt_neo_dataset([[0, 999, 0]]), None, "chunks", 1]
    batch = corpus_of(entry, n_ctx=5, train_batch_size=1, padding_id=padding_id).train_batch(0)
    assert batch.tokens.tolist() == [[0, 999, 0, held, held]]
    assert batch.labels.tolist() == [[999, 0, -1, -1, -1]]


@pytest.mark.parametrize("mode", [None, "slices"])
def test_prompts_are_read_but_not_trained_on(prepared, corpus_of, read_with_tensorflow, mode):
    folder = prepared(*[{"prompt": "QUESTION?", "completion": "yes"}] * 8, fraction=0.25)
    corpus = corpus_of([folder, None, mode, 1], n_ctx=16)
    tokens, labels, _ = np.concatenate([corpus.train_batch(step) for step in range(9)], axis=1)
    assert set(tokens.flat) == {*b"QUESTION?yes", EOS}
    assert set(labels.flat) == {*b"yes", EOS, -1}
    assert scored(corpus) == [*b"yes", EOS] * 2
    assert read_with_tensorflow(f"{folder}/train-*") == [[*b"QUESTION?yes", EOS]] * 6


@pytest.mark.parametrize("batch_size", [1, 3, 8])
@pytest.mark.parametrize("mode", [None, "documents_random", "slices"])
def test_every_validation_token_is_scored_once(prepared, corpus_of, mode, batch_size):
    corpus = corpus_of([prepared(LETTERS[:42], fraction=0.5), None, mode, 1])
    assert bytes(scored(corpus, batch_size)) == LETTERS[21:42].encode()
    assert next(corpus.eval_batches("data", batch_size)).tokens[0, 0] == EOS


def test_the_last_partial_batch_of_records_counts(gpt_neo_dataset, corpus_of):
    corpus = corpus_of(gpt_neo_dataset(None, chunks(5), path="gone_*"), eval_only=True)
    batches = list(corpus.eval_batches("neo", 4))
    assert [len(batch.tokens) for batch in batches] == [4, 1]
    assert rows_of(batches) == chunks(5)


def test_a_mixture_follows_its_weights_and_each_sets_epochs(gpt_neo_dataset, corpus_of):
    entries = [
        [gpt_neo_dataset(chunks(10, first=100 * i), name=f"set{i}"), None, None, weight]
        for i, weight in enumerate([0.1, 0.6, 0.3])
    ]
    rows = train_rows(corpus_of(*entries, train_batch_size=4), range(10**6, 10**6 + 25))
    counts = collections.Counter(row[0] for row in rows)
    assert counts == {100 * i + 9 * j: n for i, n in enumerate([1, 6, 3]) for j in range(10)}


def test_a_rotation_gives_whole_batches_in_turn(gpt_neo_dataset, corpus_of):
    sets = [chunks(4), chunks(4, first=100)]
    entries = [gpt_neo_dataset(records, name=f"set{i}") for i, records in enumerate(sets)]
    corpus = corpus_of(*entries, dataset_mixing="rotation")
    assert [sorted(train_rows(corpus, steps)) for steps in ([0, 2], [1, 3])] == sets


def test_sequential_input_reads_file_after_file(gpt_neo_dataset, corpus_of, caplog):
    files = {f"part{n}": chunks(3, first=30 * n) for n in (1, 2, 10, 11)}
    for name, records in files.items():
        gpt_neo_dataset(records, name=name)
    gpt_neo_dataset([], name="part3")
    entries = [
        [gpt_neo_dataset(None, name="a", path="part*.tfrecords"), 25, "documents_random", 9],
        gpt_neo_dataset(chunks(3, first=500), name="b"),
    ]
    stored = [*files.values(), chunks(3, first=500)]

    def files_read(**keys):
        corpus = corpus_of(*entries, input_fn="sequential_input", train_batch_size=5, **keys)
        rows = train_rows(corpus, range(3))
        assert train_rows(corpus, range(3 * 10**6, 3 * 10**6 + 3)) == rows
        return [rows[i : i + 3] for i in range(0, 15, 3)]

    with caplog.at_level("INFO"):
        assert files_read(shuffle_input_filenames=False) == stored
    assert "have no effect" in caplog.text
    assert stored != files_read() != files_read(seed=1)
    assert sorted(files_read()) == stored


def test_sequential_input_goes_through_prepared_text_once_an_epoch(
    prepared, corpus_of, monkeypatch
):
    monkeypatch.setattr(part_writer, "TOKENS_PER_FILE", 14)
    keys = {"input_fn": "sequential_input", "train_batch_size": 7}
    in_order = train_rows(corpus_of(prepared(LETTERS), shuffle_input_filenames=0, **keys), [0])
    assert in_order == [[*LETTERS[i : i + 9].encode()] for i in range(0, 56, 8)]
    shuffled = train_rows(corpus_of("data", **keys), [0])
    assert shuffled != in_order
    assert sorted(shuffled) == sorted(in_order)


@pytest.mark.parametrize("mixing", ["weighted", "rotation"])
def test_some_rows_of_a_batch_are_those_of_the_whole(prepared, corpus_of, mixing):
    folders = [prepared(LETTERS * 2), prepared(LETTERS[::-1] * 2, name="other")]
    corpus = corpus_of(*folders, train_batch_size=6, dataset_mixing=mixing)
    for step, rows in [(0, range(6)), (3, range(2, 4)), (10**6, range(5, 6)), (1, range(0))]:
        whole = np.array(corpus.train_batch(step))
        np.testing.assert_array_equal(corpus.train_batch(step, rows), whole[:, rows])


def test_validation_sets_get_short_unique_names(prepared, corpus_of):
    folders = [prepared(LETTERS, name=name, fraction=0.2) for name in ("a/web", "b/web")]
    corpus = corpus_of(folders[0] + "/", prepared(LETTERS), folders[1] + "/dataset.json")
    assert corpus.eval_sets == ["web", "web_2"]


def test_the_fingerprint_follows_content_not_place(prepared, corpus_of, tmp_path):
    folder = prepared(LETTERS)
    before = corpus_of(folder)
    rows = train_rows(before, [0])
    moved = corpus_of(shutil.move(folder, tmp_path / "moved [1]"))
    assert (moved.fingerprint, train_rows(moved, [0])) == (before.fingerprint, rows)
    assert moved.tokenizer.encode("a") == [97]
    assert corpus_of(prepared(LETTERS[::-1])).fingerprint != before.fingerprint


def test_everything_works_on_a_remote_file_system(prepared, corpus_of, tmp_path, monkeypatch):
    monkeypatch.setattr(record_index, "SMALLEST_CACHED_FILE", 0)
    root = f"memory://{tmp_path.name}"
    storage.make_dirs(f"{root}/in")
    storage.write_bytes(f"{root}/in/a.txt.gz", gzip.compress(LETTERS.encode()))
    prepare(f"{root}/in/*.gz", f"{root}/data", "bytes", 0.2)
    remote, local = corpus_of(f"{root}/data"), corpus_of(prepared(LETTERS, fraction=0.2))
    assert train_rows(remote, range(4)) == train_rows(local, range(4))
    assert remote.tokenizer.decode(scored(remote)) == LETTERS[49:]
    path = f"{root}/data/train-00000.tfrecords"
    assert load_index(path, EOS, f"{root}/cache").lengths.tolist() == [49]
    assert len(storage.list_dir(f"{root}/cache")) == 1


def test_a_dataset_config_is_found_by_name_and_needs_no_tokenizer(gpt_neo_dataset, corpus_of):
    gpt_neo_dataset(chunks(2))
    corpus = corpus_of("neo", n_vocab=1024)
    assert (corpus.n_vocab, corpus.eos_id, corpus.tokenizer) == (1000, 999, None)
    assert corpus.eval_sets == []


def test_a_tokenizer_is_loaded_only_when_asked_for(gpt_neo_dataset, corpus_of):
    corpus = corpus_of(gpt_neo_dataset(chunks(2), tokenizer_path="./gone.json"))
    with pytest.raises(InputError, match=r"gone\.json: no such tokenizer"):
        corpus.tokenizer.encode("a")


def test_gpt_neos_vocabulary_of_one_too_few_is_read_with_a_note(gpt_neo_dataset, corpus_of, caplog):
    assert (
        corpus_of(gpt_neo_dataset([[50256] * 9] * 2, n_vocab=50256, eos_id=50256)).n_vocab == 50257
    )
    assert "one too few" in caplog.text


def test_gpt_neos_published_dataset_configs_are_understood(test_data, gpt_neo_dataset, corpus_of):
    paths = sorted((test_data / "gpt-neo-configs/dataset_configs").iterdir())
    assert paths
    for path in paths:
        keys = {k: v for k, v in json.loads(path.read_text()).items() if "path" not in k}
        corpus = corpus_of(gpt_neo_dataset(chunks(2), **keys))
        assert (corpus.n_vocab, corpus.eos_id) == (keys["n_vocab"], keys["eos_id"])


def test_data_shorter_than_one_batch_is_refused_with_the_counts(prepared, corpus_of):
    folder = prepared("a" * 63)
    with pytest.raises(InputError, match="63 training tokens fill 0 rows of 2,048"):
        corpus_of(folder, n_ctx=2048)
    with pytest.raises(InputError, match="fill 7 rows of 8, and one batch takes 8"):
        corpus_of(folder, train_batch_size=8)
    with pytest.raises(InputError, match=r"tiny/dataset\.json: its 3 training tokens"):
        corpus_of(folder, prepared("abc", name="tiny"))


@pytest.mark.parametrize("mode", [None, "chunks", "documents_fixed", "slices"])
@pytest.mark.parametrize("records", [[], [[]]])
def test_records_with_no_tokens_are_refused(gpt_neo_dataset, corpus_of, mode, records):
    with pytest.raises(InputError, match="its 0 training tokens"):
        corpus_of([gpt_neo_dataset(records), None, mode, 1])


@pytest.mark.parametrize(
    ("dataset_keys", "config_keys", "message"),
    [
        ({"path": "none_*.tfrecords"}, {}, '"path" is "none_.*matches no file'),
        ({"eval_path": "none_*"}, {}, '"eval_path" is "none_.*matches no file'),
        ({"path": ""}, {}, "has no training records"),
        ({"path": "*.json"}, {}, "not an uncompressed TFRecord file"),
        ({"eos": 1}, {}, 'Did you mean "eos_id"'),
        ({"n_vocab": [1]}, {}, r'"n_vocab" is \[1\]'),
        ({"eos_id": None}, {}, 'neither "eos_id" nor "tokenizer_path"'),
        ({"eos_id": 1000}, {}, '"eos_id" is 1000, outside'),
        ({}, {"n_vocab": 500}, "vocabulary of 1000.* is 500"),
        ({}, {"eos_id": 5}, "id 999.* is 5"),
        ({"format_version": 4}, {}, "format version 4"),
        ({"format_version": 1}, {}, "not as `gptmesh prepare` wrote it"),
    ],
)
def test_a_bad_dataset_config_is_named(
    gpt_neo_dataset, corpus_of, dataset_keys, config_keys, message
):
    with pytest.raises(InputError, match=rf"neo\.json: .*{message}"):
        corpus_of(gpt_neo_dataset(chunks(2), **dataset_keys), **config_keys)


def test_an_entry_that_is_no_data_set_says_what_to_do(corpus_of, write, tmp_path):
    write("dataset_configs/web.json", "{}")
    for entry, message in [
        ("pile", "dataset_configs/pile.json. Check the name"),
        (write("raw/a.txt", "text"), "Give raw text with `data`"),
        (tmp_path / "raw", "no dataset.json"),
    ]:
        with pytest.raises(InputError, match=message):
            corpus_of(entry)


def test_a_prepared_file_cut_between_records_is_noticed(prepared, corpus_of):
    path = f"{prepared('a' * 70)}/train-00000.tfrecords"
    whole = storage.read_bytes(path)
    storage.write_bytes(path, whole[: len(whole) // 2])
    with pytest.raises(InputError, match=r"train-00000\.tfrecords: is cut off, or has changed"):
        corpus_of("data")


def test_a_prepared_folder_with_another_tokenizer_in_it_is_noticed(prepared, corpus_of):
    folder, other = (prepared(text * 20, name=text, tokenizer="chars") for text in ("ab", "cd"))
    shutil.copy(f"{other}/tokenizer.json", folder)
    with pytest.raises(InputError, match=r"ab/tokenizer\.json: is not the tokenizer"):
        corpus_of(folder).tokenizer.encode("c")


def test_a_dataset_config_may_have_its_numbers_in_quotes(gpt_neo_dataset, corpus_of):
    corpus = corpus_of(gpt_neo_dataset(chunks(2), n_vocab="1000", eos_id=999.0))
    assert (corpus.n_vocab, corpus.eos_id) == (1000, 999)


@pytest.mark.parametrize("other", ["cd", "abc"])
def test_data_sets_with_different_tokenizers_are_refused(prepared, corpus_of, other):
    folders = [prepared(text * 20, name=text, tokenizer="chars") for text in ("ab", other)]
    with pytest.raises(InputError, match="have different tokenizers"):
        corpus_of(*folders)
