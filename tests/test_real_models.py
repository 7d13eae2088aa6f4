"""Released weights, against transformers, lm-evaluation-harness and published figures."""

import contextlib
import gc
import json

import numpy as np
import pytest
import torch
import transformers

import gptmesh
from gptmesh.sampling.options import SamplingOptions
from tests.helpers import on_mesh, sampled
from tests.sizes import sized

NEO, GPT2, DISTILLED = "EleutherAI/gpt-neo-125m", "openai-community/gpt2", "distilbert/distilgpt2"
GRANITE = "ibm-granite/granite-3.3-2b-instruct"
TEXTS = ["Déjà vu: a naïve façade. " * 12, "日本語のテキストと中文。", "Emoji 😀👩‍🚀 end", "x"]
QUESTIONS = [
    {
        "question": "The capital of France is",
        "choices": ["Paris", "a potato", "Tokyo"],
        "answer": 0,
    },
    {"question": "Cats like to drink", "choices": ["granite slabs", "milk"], "answer": 1},
    {"question": "Two plus two is", "choices": ["the", "four", "café"], "answer": 1},
]


@pytest.mark.parametrize("name", sized(slow=[DISTILLED], release=[NEO, GPT2]))
def test_logits_and_greedy_tokens_match_transformers(name, test_data):
    text = (test_data / "tinyshakespeare.txt").read_text()[:4000]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[
        :, :600
    ]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        logits = theirs(tokens).logits.numpy()
        greedy = theirs.generate(tokens[:, :240], max_new_tokens=50, do_sample=False)[
            :, 240:
        ].tolist()
    assert logits.shape[1] == 600 and len(greedy[0]) == 50
    for mesh in ("x:1", "x:2 heads:x,vocab:x"):
        with contextlib.closing(gptmesh.load(name, **on_mesh(mesh))) as model:
            assert model.tokenizer.encode(text)[:600] == tokens[0].tolist()
            error = model.logits(tokens.numpy()) - logits
            if name == GPT2:
                # At a few positions float32 shifts all of GPT-2's logits alike, which no
                # probability sees. transformers' own are up to 4e-3 from its float64 ones here.
                shift = error.mean(-1, keepdims=True)
                assert np.abs(shift).max() <= 8e-3 and np.median(np.abs(shift)) <= 1e-3
                error -= shift
            assert np.abs(error).max() <= 1e-3
            options = SamplingOptions(max_tokens=50, temperature=0)
            assert sampled(model, tokens[:, :240].tolist(), options) == greedy


@pytest.mark.release
def test_granite_has_transformers_ids_logits_and_answer(test_data):
    """One float32 copy is loaded at a time. Even so, this needs 16 GB."""
    text = " ".join([*TEXTS[1:], (test_data / "tinyshakespeare.txt").read_text()[:600], "1859"])
    chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "What is the capital of France?"},
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    tokens = tokenizer(text, return_tensors="pt").input_ids
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    with torch.no_grad():
        logits = theirs(tokens).logits.numpy()
        whole = theirs.generate(**prompt, max_new_tokens=30, do_sample=False)[0].tolist()
    del theirs
    gc.collect()
    *answer, end = whole[prompt.input_ids.shape[1] :]
    assert end == tokenizer.eos_token_id and "Paris" in tokenizer.decode(answer)
    with contextlib.closing(gptmesh.load(GRANITE, n_ctx=512, **on_mesh("x:1"))) as model:
        assert model.tokenizer.with_bos(model.tokenizer.encode(text)) == tokens[0].tolist()
        assert np.abs(model.logits(tokens.numpy()) - logits).max() <= 1e-3
        reply = model.chat(chat, max_tokens=30, temperature=0)
    assert reply.text == tokenizer.decode(answer)


@pytest.mark.release
@pytest.mark.parametrize(
    ("name", "expected"), [(NEO, (0.34, 34.827, 0.43)), (GPT2, (0.36, 45.220, 0.47))]
)
def test_the_first_hundred_lambada_passages_give_the_reference_figures(
    name, expected, test_data, cli
):
    _, output, _ = cli(
        "eval", name, "--lambada", test_data / "lambada_test.jsonl", "--limit", 100, "--json"
    )
    found = [json.loads(output)[f"lambada_{key}"] for key in ("acc", "ppl", "last_token_acc")]
    assert found == pytest.approx(expected, abs=2e-3)


def local_task(folder, name, rows, **settings):
    path = folder / f"{name}.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = {"data_files": {"test": str(path)}, "cache_dir": str(folder / "cache")}
    return {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": files,
        "test_split": "test",
    } | settings


@pytest.mark.release
def test_harness_tasks_score_the_same_as_with_its_own_back_end(tmp_path):
    import lm_eval
    import lm_eval.tasks
    from lm_eval.models.huggingface import HFLM

    from gptmesh.harness import HarnessModel

    def results(model):
        asked = {"doc_to_text": "question"}
        tasks = [
            local_task(
                tmp_path,
                "rolling",
                [{"text": text} for text in TEXTS],
                output_type="loglikelihood_rolling",
                doc_to_text="",
                doc_to_target="text",
            ),
            local_task(
                tmp_path,
                "choice",
                QUESTIONS,
                output_type="multiple_choice",
                doc_to_choice="choices",
                doc_to_target="answer",
                **asked,
            ),
            local_task(
                tmp_path,
                "writing",
                QUESTIONS,
                output_type="generate_until",
                doc_to_target="question",
                generation_kwargs={"until": ["."], "max_gen_toks": 12},
                **asked,
            ),
        ]
        manager = lm_eval.tasks.TaskManager(include_defaults=False)
        return lm_eval.simple_evaluate(model, tasks=tasks, task_manager=manager, bootstrap_iters=0)

    def answers(result, task):
        return [sample["filtered_resps"] for sample in result["samples"][task]]

    adapter = HarnessModel(DISTILLED, n_ctx=64, mesh_shape="x:2", layout="heads:x+vocab:x")
    ours, theirs = (
        results(adapter),
        results(HFLM(DISTILLED, max_length=64, device="cpu", dtype="float32")),
    )
    assert ours["results"]["choice"] == theirs["results"]["choice"]
    assert answers(ours, "writing") == answers(theirs, "writing")
    for task in ("choice", "rolling"):
        found, expected = (np.concatenate(answers(x, task)) for x in (ours, theirs))
        np.testing.assert_allclose(found, expected, rtol=1e-4)
    metrics = gptmesh.load(DISTILLED, n_ctx=64).score(TEXTS)
    assert metrics["bits_per_byte"] == pytest.approx(
        theirs["results"]["rolling"]["bits_per_byte,none"], abs=1e-4
    )
    perplexity = np.exp(-np.sum(answers(theirs, "rolling")) / metrics["tokens"])
    assert metrics["perplexity"] == pytest.approx(perplexity, abs=1e-4)
