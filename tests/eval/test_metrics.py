import json
import math

import numpy as np
import pytest
import tokenizers
import torch

from gptmesh.data import open_corpus, prepare
from gptmesh.errors import InputError
from gptmesh.eval.lambada import read_lambada, score_lambada
from gptmesh.eval.scoring import Request, Scorer
from gptmesh.evaluator.validation import score_validation_sets
from gptmesh.mesh import tiling
from gptmesh.tokenizer import Tokenizer
from tests.helpers import DROPOUT, language_model, on_mesh, random_weights, small_config
from tests.reference_model import reference_logits

CONFIG = small_config(n_vocab=257, eos_id=256, n_ctx=8, padding_id=256, z_loss=0.1, **DROPOUT)
ARRAYS = random_weights(CONFIG)
DOCUMENTS = ["é", "twenty-one bytes here", "a", "日本語", "eight by", "nine byte", "😀 and more"]


def reference_scores(tokens, labels):
    weights = {name: torch.tensor(x).double() for name, x in ARRAYS.items()}
    logits = reference_logits(CONFIG, weights, [tokens])[0, -len(labels) :]
    nll = torch.nn.functional.cross_entropy(logits, torch.tensor(labels), reduction="none")
    return np.stack([nll, logits.argmax(-1) == torch.tensor(labels), logits.mean(-1)], 1)


@pytest.fixture(scope="module")
def model():
    return language_model(CONFIG, ARRAYS, "bytes")


@pytest.mark.parametrize(
    ("batch_size", "mesh"), [(1, "x:1"), (3, "x:2,y:2 batch:x,vocab:y"), (8, "x:2 embd:x")]
)
def test_document_figures_match_a_reference_at_any_batch_size_and_layout(
    batch_size, mesh, model, monkeypatch
):
    monkeypatch.setattr(tiling, "SCORE_TILE_IDS", 96)
    rows = []
    for text in DOCUMENTS:
        stream = [256, *model.tokenizer.encode(text)]
        for start in range(1, len(stream), 8):
            window = stream[: start + 8][-9:]
            rows.extend(reference_scores(window[:-1], stream[start : start + 8]))
    loss, accuracy, mean_logits = np.mean(rows, 0)
    config = CONFIG.replace(eval_batch_size=batch_size, **on_mesh(mesh))
    assert language_model(config, ARRAYS, "bytes").score(DOCUMENTS) == pytest.approx(
        {
            "loss": loss,
            "perplexity": math.exp(loss),
            "bits_per_byte": loss / math.log(2),
            "accuracy": accuracy,
            "mean_logits": mean_logits,
            "tokens": 63,
            "bytes": 63,
        },
        rel=1e-5,
        abs=1e-6,
    )


@pytest.mark.parametrize("by_document", [False, True])
def test_tensorflows_kernels_give_the_logits_of_a_long_context(by_document, tensorflow_kernels):
    """Past 2,048 positions, they loop over blocks of queries."""
    config = small_config(n_ctx=2100, n_kv_head=2, mask_documents=by_document)
    arrays, tokens = random_weights(config), np.random.default_rng(0).integers(0, 37, (2, 601))
    weights = {name: torch.tensor(x).double() for name, x in arrays.items()}
    model = language_model(config, arrays)
    for ids in tokens, tokens[:, :5]:
        expected = reference_logits(config, weights, ids)
        np.testing.assert_allclose(model.logits(ids), expected, rtol=0, atol=1e-4)


def test_a_long_document_has_each_token_scored_once(model):
    assert model.score("twenty-one bytes here")["tokens"] == 21


def test_a_uniform_model_scores_log2_257_bits_per_byte():
    uniform = language_model(CONFIG, {name: 0 * x for name, x in ARRAYS.items()}, "bytes")
    metrics = uniform.score("é")
    assert (metrics["bytes"], metrics["bits_per_byte"]) == (2, pytest.approx(math.log2(257)))


@pytest.mark.parametrize("batch_size", [1, 3, 8])
def test_validation_counts_the_last_partial_batch_and_no_padding_or_special_bytes(
    batch_size, tmp_path, monkeypatch
):
    monkeypatch.setattr("gptmesh.evaluator.validation.BATCH_TOKENS", 5 * CONFIG.n_ctx)
    model = language_model(CONFIG.replace(eval_batch_size=batch_size), ARRAYS, "bytes")
    lines = [json.dumps({"text": text}) for text in DOCUMENTS * 4]
    (tmp_path / "text.jsonl").write_text("\n".join(lines))
    prepare([tmp_path / "text.jsonl"], tmp_path / "data", "bytes", 0.5)
    config = CONFIG.replace(datasets=[str(tmp_path / "data")], padding_id=None)
    corpus = open_corpus(config, None, eval_only=True)
    [(tokens, labels)] = corpus.eval_batches("data", 1000)
    assert len(tokens) % 8 and (labels < 0).any() and (labels == 256).any()
    nll = np.array(
        [
            reference_scores(x.tolist(), y.clip(0).tolist())[:, 0]
            for x, y in zip(tokens, labels, strict=True)
        ]
    )
    metrics, is_text = score_validation_sets(model, corpus, 100), (labels >= 0) & (labels < 256)
    assert (metrics["tokens"], metrics["bytes"]) == ((labels >= 0).sum(), is_text.sum())
    assert metrics["loss"] == pytest.approx(nll[labels >= 0].mean(), rel=1e-6)
    assert metrics["bits_per_byte"] == pytest.approx(nll[is_text].mean() / math.log(2), rel=1e-6)


def test_a_word_is_right_only_if_all_its_tokens_are(model):
    def greedy(tokens):
        return [*tokens, int(model.logits([tokens])[0, -1].argmax())]

    right = greedy(greedy([1, 2, 3]))
    first_wrong = greedy([1, 2, 3, (right[3] + 1) % 256])
    metrics = score_lambada(model.scorer, [Request(right, 2), Request(first_wrong, 2)])
    assert (metrics["lambada_acc"], metrics["lambada_last_token_acc"]) == (0.5, 1.0)
    nll = [reference_scores(x[:-1], x[-2:])[:, 0].sum() for x in (right, first_wrong)]
    assert metrics["lambada_ppl"] == pytest.approx(math.exp(np.mean(nll)), rel=1e-5)


def test_requests_are_batched_by_length_and_answered_in_order():
    shapes = []

    def echo(tokens, labels):
        shapes.append(tokens.shape)
        return dict.fromkeys(("nll", "correct", "mean_logit"), labels)

    requests = [Request([n] * n, 1) for n in (5, 60, 6, 61)]
    assert [x.nll.tolist() for x in Scorer(echo, 100, 2).score(requests)] == [[5], [60], [6], [61]]
    assert shapes == [(2, 64), (2, 8)]


def test_bad_passages_and_empty_text_are_refused(model, tmp_path):
    (tmp_path / "lambada.jsonl").write_text('{"text": "a b"}\n{"text": "word"}\n')
    with pytest.raises(InputError, match=r"lambada\.jsonl: line 2"):
        model.lambada(tmp_path / "lambada.jsonl")
    with pytest.raises(InputError, match="no text to score"):
        model.score([""])


def test_a_word_gets_no_second_space_from_a_tokenizer_that_puts_one_first(tmp_path):
    vocab = {"</s>": 0, "▁": 1, "a": 2, "b": 3, "▁a": 4, "▁b": 5}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("▁", "a"), ("▁", "b")]))
    steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    inner.normalizer = tokenizers.normalizers.Sequence(steps)
    (tmp_path / "lambada.jsonl").write_text('{"text": "a ba"}\n')
    assert read_lambada(str(tmp_path / "lambada.jsonl"), Tokenizer(inner)) == [([4, 5, 2], 2)]
