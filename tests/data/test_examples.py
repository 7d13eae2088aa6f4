"""Prompts with completions, and BOS tokens, in every mode."""

import collections
import json
import random
from pathlib import Path

import numpy as np
import pytest

from gptmesh.data import prepare
from gptmesh.tokenizer import load_tokenizer

# SentencePiece-style: it marks a word's start, and puts <s> before a text.
SPACED = str(Path(__file__).with_name("stored") / "spaced-tokenizer.json")
BOS, EOS = 1, 2
MODES = [None, "chunks", "documents_fixed", "documents_random", "slices", "sequential_input"]
EXAMPLE_MODES = [None, "slices", "sequential_input"]


@pytest.fixture
def opened(write, tmp_path, corpus_of, monkeypatch):
    def open_in(mode, rows, tokenizer="bytes", fraction=0.0, record_tokens=2049, **keys):
        source, folder = write("a.jsonl", rows), tmp_path / "data"
        monkeypatch.setattr("gptmesh.data.part_writer.RECORD_TOKENS", record_tokens)
        prepare(source, folder, tokenizer, fraction)
        if mode == "sequential_input":
            return corpus_of(folder, input_fn=mode, **keys)
        return corpus_of([str(folder), None, mode, 1], **keys)

    return open_in


def rows_of(batches):
    return [np.concatenate(arrays) for arrays in zip(*batches, strict=True)][:2]


def training_rows(corpus, n_steps):
    return rows_of(map(corpus.train_batch, range(n_steps)))


def test_no_space_comes_between_a_prompt_and_its_completion(opened):
    corpus = opened("slices", [{"prompt": "2+2=", "completion": "4"}] * 2, SPACED, n_ctx=16)
    tokens, labels = (array[0] for array in corpus.train_batch(0)[:2])
    assert corpus.tokenizer.decode(tokens[tokens > EOS]) == "2+2=4"
    assert labels[labels >= 0].tolist() == [corpus.tokenizer.encode("2+2=4")[-1], EOS]


@pytest.mark.parametrize("mode", EXAMPLE_MODES)
def test_every_row_has_targets_however_long_the_prompts(opened, caplog, mode):
    rows = [{"prompt": "x" * 390 + "the answer", "completion": "YES"}] * 20
    corpus = opened(mode, rows, fraction=0.1, n_ctx=64)
    for _, labels in training_rows(corpus, 30), rows_of(corpus.eval_batches("data", 2)):
        assert (labels >= 0).any(axis=1).all()
        assert set(labels.flat) == {*b"YES", 256, -1}
    corpus.log_notes(corpus.tokenizer)
    cut = "18 of 18 examples are longer than a row of 64, so 6,102 tokens are cut"
    assert cut in caplog.text


@pytest.mark.parametrize("mode", EXAMPLE_MODES)
def test_a_cut_prompt_keeps_its_bos_and_its_end_beside_the_completion(opened, mode):
    prompt = "a b c " * 20 + "2+2="
    corpus = opened(mode, [{"prompt": prompt, "completion": "4"}] * 4, SPACED, record_tokens=7)
    for row in training_rows(corpus, 4)[0].tolist():
        assert row == [BOS, *corpus.tokenizer.encode(prompt + "4")[-7:]]


@pytest.mark.parametrize("tokenizer", ["bytes", SPACED], ids=["bytes", "bos"])
@pytest.mark.parametrize("mode", EXAMPLE_MODES)
def test_prompts_of_any_length_cost_no_target(opened, mode, tokenizer):
    rng = random.Random(0)
    rows = [
        {
            "prompt": "a" * rng.choice([*range(25), *range(50, 75)]),
            "completion": "4" * rng.randrange(1, 20),
        }
        for _ in range(60)
    ]
    corpus = opened(mode, rows, tokenizer, 0.5, n_ctx=48, train_batch_size=1)
    assert (training_rows(corpus, 300)[1] >= 0).any(axis=1).all()
    labels = rows_of(corpus.eval_batches("data", 4))[1]
    four = corpus.tokenizer.encode("a4")[-1]
    assert (labels == four).sum() == sum(len(row["completion"]) for row in rows[1::2])


def test_slices_draws_examples_that_fit_a_row_equally_often(opened):
    corpus = opened("slices", [{"text": "a" * 5}, {"text": "b" * 25}] * 10, n_ctx=32)
    labels = training_rows(corpus, 50)[1]
    assert collections.Counter(labels[:, 0].tolist()) == {ord("a"): 50, ord("b"): 50}


@pytest.mark.parametrize(
    ("mode", "prompt"), [*((x, "") for x in MODES), *((x, "c a") for x in EXAMPLE_MODES)]
)
def test_each_document_begins_with_bos_which_is_no_target(opened, mode, prompt):
    rows = [{"prompt": prompt, "completion": "4" + "b" * n} for n in range(12)]
    rows = rows if prompt else [{"text": row["completion"]} for row in rows]
    corpus = opened(mode, rows, SPACED, 0.25, n_ctx=24)
    first, second = corpus.tokenizer.encode(prompt + "4")[:2]
    for tokens, labels in training_rows(corpus, 20), rows_of(corpus.eval_batches("data", 2)):
        opens = (tokens[:, 1:-1] == first) & (tokens[:, 2:] == second)
        assert opens.any() and (tokens[:, :-2][opens] == BOS).all()
        assert BOS not in labels
        if mode in ("slices", "documents_fixed") and not prompt and len(tokens) == 40:
            assert (tokens[:, 0] == BOS).all()


@pytest.mark.parametrize("mode", ["slices", "documents_fixed"])
def test_a_bos_that_is_also_end_of_text_stands_once(opened, mode):
    corpus = opened(mode, [{"text": "a b"}] * 20, load_tokenizer(SPACED, eos_id=BOS))
    ids = corpus.tokenizer.encode("a b")
    for row in training_rows(corpus, 4)[0].tolist():
        assert row[: len(ids) + 2] == [BOS, *ids, BOS]


def test_a_masked_row_keeps_its_bos(opened):
    corpus = opened("slices", [{"text": "a b"}] * 4, SPACED, mlm_training=True, mlm_mask_prob=1)
    tokens, labels = corpus.train_batch(0)
    assert (tokens[:, 0] == BOS).all() and BOS not in labels


@pytest.mark.slow
def test_fine_tuning_has_transformers_loss_from_bos(write, tmp_path, uncompiled):
    import torch
    import transformers

    import gptmesh
    from tests.helpers import logged

    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=SPACED, bos_token="<s>", eos_token="</s>"
    )
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=1, initializer_range=0.5, **shape
    )
    model = transformers.LlamaForCausalLM(config)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "hf")
    ids = torch.tensor([[*tokenizer("a b 2+2=4").input_ids, EOS]])
    labels = torch.where(torch.arange(ids.shape[1]) < ids.shape[1] - 2, -100, ids)
    source = write("a.json", json.dumps([{"prompt": "a b 2+2=", "completion": "4"}] * 8))
    keys = {"init_from": str(tmp_path / "hf"), "model_path": str(tmp_path / "run"), "n_ctx": 16}
    keys["precision"] = "float32"
    gptmesh.train("finetune", source, train_steps=1, log_every=1, eval_steps=0, **keys)
    [step] = logged(tmp_path / "run", "train")
    assert step["loss"] == pytest.approx(model(ids, labels=labels).loss.item(), abs=1e-4)
