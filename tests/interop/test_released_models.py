"""Real weights: held to transformers, and a tuned chat model held to all that it is shipped to."""

import contextlib
import json
import os
from typing import NamedTuple

import numpy as np
import peft
import pytest
import torch
import transformers

import gptmesh
from gptmesh.config import Config
from gptmesh.interop.hf_config import choose_family
from gptmesh.interop.hf_tensors import hf_tensors
from tests.helpers import gradients, on_mesh
from tests.interop import llama_cpp
from tests.interop.tiny_models import open_pretrained, their_logits

pytestmark = pytest.mark.release

PYTHIA, SMOLLM = "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "It was the best of times, it was the worst of times: naïve, 日本語, 1859. " * 2
QUESTIONS = ["What is the capital of France?", "Is  1859 a prime?"]
ANSWER_TOKENS = 12


class Reference(NamedTuple):
    """What transformers computes in float64, and how near to it float32 must come."""

    name: str
    ids: np.ndarray
    logits: np.ndarray
    gradients: dict
    logit_limit: float
    gradient_limit: float


def load(source, dtype=torch.float32, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype, **options)


def logits_and_gradients(model, ids):
    tokens = torch.from_numpy(ids).long()
    logits = model(tokens[:, :-1]).logits
    torch.nn.functional.cross_entropy(logits[0], tokens[0, 1:]).backward()
    # transformers renames Pythia's output table as it loads it.
    return logits.detach().numpy(), {
        name.replace("lm_head", "embed_out"): parameter.grad.float().numpy()
        for name, parameter in model.named_parameters()
    }


def largest_difference(found, expected):
    assert found.keys() == expected.keys()
    return np.max([np.abs(found[name] - expected[name]).max() for name in expected])


@pytest.fixture(scope="module", params=[PYTHIA, SMOLLM])
def reference(request):
    name = request.param
    ids = np.array([transformers.AutoTokenizer.from_pretrained(name).encode(TEXT)], np.int32)
    logits, exact = logits_and_gradients(load(name, torch.float64), ids)
    if name == SMOLLM:
        return Reference(name, ids, logits, exact, 1e-3, 1e-4)
    # Pythia magnifies rounding so much that transformers' own float32 misses those limits, by
    # about ten times in the logits. So its error sets the scale for ours.
    rounded = [
        logits_and_gradients(load(name, attn_implementation=kind), ids)
        for kind in ("sdpa", "eager")
    ]
    logit_error = max(np.abs(found - logits).max() for found, _ in rounded)
    gradient_error = max(largest_difference(found, exact) for _, found in rounded)
    assert 1e-3 < logit_error < 0.05 and 1e-4 < gradient_error < 0.2
    return Reference(name, ids, logits, exact, 3 * logit_error, 3 * gradient_error)


@pytest.fixture(params=["whole", "split"])
def mesh(request, reference):
    split = f"x:{3 if reference.name == SMOLLM else 2} heads:x,intermediate_expanded:x,vocab:x"
    return on_mesh(split if request.param == "split" else "x:1")


def test_logits_are_transformers_and_cached_sampling_equals_recomputation(reference, mesh):
    with contextlib.closing(gptmesh.load(reference.name, **mesh)) as ours:
        [sample] = ours.generate(TEXT, max_tokens=12, temperature=0)
        logits = ours.logits([ours.tokenizer.encode(TEXT) + sample.tokens])
    assert np.abs(logits[:, :-13] - reference.logits).max() <= reference.logit_limit
    assert logits[0, -13:-1].argmax(-1).tolist() == sample.tokens


def test_gradients_are_transformers(reference, mesh):
    pretrained, ids = open_pretrained(reference.name), reference.ids
    keys = mesh | {"train_batch_size": 1, "n_ctx": ids.shape[1] - 1}
    config = Config.from_dict(pretrained.values | keys)
    arrays = {x: pretrained.weights.read(x) for x in pretrained.weights.shapes}
    _, ours = gradients(config, arrays, lambda *_: ({"tokens": ids[:, :-1]}, ids[:, 1:]))
    found = {
        name: tensor.join([ours[part.weight] for part in tensor.parts])
        for name, tensor in hf_tensors(*choose_family(config)).items()
    }
    assert largest_difference(found, reference.gradients) <= reference.gradient_limit


def test_an_export_has_the_same_ids_and_logits_in_transformers(reference, tmp_path):
    gptmesh.export_model(reference.name, tmp_path, "hf")
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path).encode(TEXT)
    assert [ids] == reference.ids.tolist()
    found, expected = (their_logits(load(x), reference.ids) for x in (tmp_path, reference.name))
    np.testing.assert_array_equal(found, expected)


@pytest.fixture(scope="module")
def chat_run(tmp_path_factory):
    if run := os.environ.get("GPTMESH_TEST_CHAT_RUN"):
        return run
    folder = tmp_path_factory.mktemp("chat")
    with open(folder / "chats.jsonl", "w") as file:
        for n in range(40):
            turns = {"user": f"What follows {n}?", "assistant": f"Ahoy! It is {n + 1}."}
            messages = [{"role": role, "content": text} for role, text in turns.items()]
            print(json.dumps({"messages": messages}), file=file)
    keys = {"n_ctx": 128, "train_steps": 4, "warmup_steps": 0, "lr": 1e-3, "eval_steps": 0}
    gptmesh.train(
        "chat", folder / "chats.jsonl", init_from=SMOLLM, model_path=folder / "run", **keys
    )
    return folder / "run"


@pytest.fixture(scope="module")
def float32_file(chat_run, tmp_path_factory):
    file = tmp_path_factory.mktemp("gguf") / "float32.gguf"
    gptmesh.export_model(chat_run, file, "gguf")
    yield file
    file.unlink()


def answers_of(model, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for question in QUESTIONS:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**prompt, max_new_tokens=ANSWER_TOKENS, do_sample=False)
        yield tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def test_a_tuned_chat_model_answers_the_same_wherever_it_is_shipped(
    chat_run, float32_file, tmp_path
):
    with contextlib.closing(gptmesh.load(chat_run)) as model:
        chats = ([{"role": "user", "content": question}] for question in QUESTIONS)
        ours = [model.chat(x, max_tokens=ANSWER_TOKENS, temperature=0).text for x in chats]
    for kind in ("hf", "peft"):
        gptmesh.export_model(chat_run, tmp_path / kind, kind)
    assert list(answers_of(load(tmp_path / "hf"), tmp_path / "hf")) == ours
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "peft", dtype=torch.float32)
    assert list(answers_of(adapted, tmp_path / "peft")) == ours
    with adapted.disable_adapter():
        assert list(answers_of(adapted, tmp_path / "peft")) != ours
    chatting = "-cnv", "--single-turn", "--jinja"  # llama.cpp renders the file's own template.
    answers = [llama_cpp.greedy_text(float32_file, x, ANSWER_TOKENS, *chatting) for x in QUESTIONS]
    assert answers == ours


def test_q8_0_keeps_llama_cpps_perplexity_within_2_percent(
    chat_run, float32_file, test_data, tmp_path
):
    text, narrow = tmp_path / "text.txt", tmp_path / "q8_0.gguf"
    text.write_bytes((test_data / "tinyshakespeare.txt").read_bytes()[:2000])
    gptmesh.export_model(chat_run, narrow, "gguf", dtype="q8_0")
    exact, rounded = (llama_cpp.perplexity(x, text, 128) for x in (float32_file, narrow))
    assert rounded == pytest.approx(exact, rel=0.02)
    assert narrow.stat().st_size < 0.28 * float32_file.stat().st_size
