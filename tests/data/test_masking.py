import numpy as np
import pytest

from gptmesh.config import Config
from gptmesh.data import prepare
from gptmesh.errors import InputError

N_CTX, MASK = 100, 1000
RECORDS = np.random.default_rng(0).integers(0, 20, (200, N_CTX + 1))


@pytest.fixture
def masked(gpt_neo_dataset, corpus_of):
    """One batch holds all the records, in their order."""
    dataset = gpt_neo_dataset(RECORDS.tolist(), RECORDS[:7].tolist())
    fixed = {"n_ctx": N_CTX, "train_batch_size": len(RECORDS), "input_fn": "sequential_input"}
    return lambda **keys: corpus_of(dataset, mlm_training=True, **fixed | keys)


def test_labels_are_the_originals_at_the_chosen_places_only(masked):
    corpus = masked(mlm_mask_prob=0.3, mlm_same_token_prob=0.2, mlm_random_token_prob=0.1)
    (tokens, labels), original = corpus.train_batch(0), RECORDS[:, 1:]
    chosen = labels != -1
    assert tokens.dtype == labels.dtype == np.int32
    np.testing.assert_array_equal(labels[chosen], original[chosen])
    np.testing.assert_array_equal(tokens[~chosen], original[~chosen])
    assert chosen.mean() == pytest.approx(0.3, abs=0.015)
    assert (tokens == MASK)[chosen].mean() == pytest.approx(0.7, abs=0.02)
    assert (tokens == original)[chosen].mean() == pytest.approx(0.2, abs=0.02)
    assert corpus.n_vocab == MASK + 1


def test_masks_follow_the_seed_the_step_and_the_row(masked):
    corpus = masked()
    chosen = [batch.labels >= 0 for batch in (corpus.train_batch(0), corpus.train_batch(1))]
    chosen.append(masked(seed=1).train_batch(0).labels >= 0)
    assert len({row.tobytes() for batch in chosen for row in batch}) == 3 * len(RECORDS)
    whole = np.array(corpus.train_batch(10**9))
    resumed = masked(n_vocab=MASK + 1).train_batch(10**9, range(50, 100))
    np.testing.assert_array_equal(resumed, whole[:, 50:100])


def test_validation_is_the_same_for_any_batch_size_and_seed(masked):
    results = [
        np.concatenate(list(masked(seed=size).eval_batches("neo", size)), axis=1)
        for size in (1, 3, 8)
    ]
    assert len({row.tobytes() for row in results[0][1] >= 0}) == 7
    for other in results[1:]:
        np.testing.assert_array_equal(other, results[0])


def test_ignored_and_reserved_ids_are_never_chosen_or_drawn(masked):
    ignored = [3, 4, *range(10, 998), 5000]
    keys = {"mlm_mask_prob": 1, "mlm_same_token_prob": 0, "mlm_random_token_prob": 1}
    corpus = masked(mlm_mask_ignore_ids=ignored, mlm_mask_id=998, mlm_cls_token_id=0, **keys)
    tokens, labels = corpus.train_batch(0)
    assert set(labels.flat) == {-1, 1, 2, 5, 6, 7, 8, 9}
    assert set(tokens[labels >= 0]) == {1, 2, 5, 6, 7, 8, 9, 999}
    assert not tokens[:, 0].any()
    np.testing.assert_array_equal(np.where(labels < 0, tokens, labels)[:, 1:], RECORDS[:, 1:-1])
    assert corpus.n_vocab == 1000


def test_prompts_and_padding_are_never_chosen(write, tmp_path, corpus_of):
    source = write("a.jsonl", [{"prompt": "QQ", "completion": "yes"}] * 4)
    prepare(source, tmp_path / "data", "bytes")
    keys = {"mlm_training": 1, "mlm_mask_prob": 1, "mlm_same_token_prob": 0, "padding_id": 0}
    tokens, labels = corpus_of(["data", None, "slices"], **keys).train_batch(0)
    assert tokens.tolist() == [[*b"QQ", 257, 257, 257, 257, 0, 0]] * 2
    assert labels.tolist() == [[-1, -1, *b"yes", 256, -1, -1]] * 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"n_vocab": 1000}, '"mlm_mask_id" is 1000, outside .* "n_vocab" to 1001'),
        ({"n_vocab": 1001, "mlm_cls_token_id": 1001}, '"mlm_cls_token_id" is 1001, outside'),
        ({"mlm_cls_token_id": 1000}, "which is the mask's id"),
        ({"mlm_mask_prob": 0}, "nothing to learn"),
        ({"mlm_random_token_prob": 0.95}, "more than 1"),
    ],
)
def test_settings_that_cannot_work_are_refused(masked, keys, message):
    with pytest.raises(InputError, match=message):
        masked(**keys)


def test_data_options_are_turned_off_in_gpt_neos_ways():
    off = {"mlm_training": 0, "mlm_cls_token_id": False, "mlm_mask_ignore_ids": None}
    off |= {"input_fn": None, "remove_partial_sequences": None}
    assert Config.from_dict(off) == Config()
    assert Config(mlm_cls_token_id=0).mlm_cls_token_id == 0
    assert Config(datasets=[["a", 0, "chunks", 1]]).datasets[0].stitch is None
