"""A base model that is taught to chat stops by itself, in gptmesh and from every export."""

import contextlib
import itertools
import random

import huggingface_hub
import peft
import pytest
import torch
import transformers

import gptmesh
from tests.chat_data import CHATML, turn, write_rows
from tests.interop import llama_cpp
from tests.interop.tiny_models import save_their_model, their_model

PYTHIA, SMOL = "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"
_TOPICS = (
    *("dancing", "cooking", "chess", "running", "gardening", "painting", "sailing", "singing"),
    *("knitting", "cycling", "baking", "swimming", "writing", "fishing", "camping", "juggling"),
    *("pottery", "climbing", "rowing", "skating", "tennis", "archery", "sewing", "surfing"),
    *("hiking", "boxing", "drawing", "acting", "coding", "skiing", "golf", "yoga", "poetry"),
    *("fencing", "diving", "carving", "weaving", "bowling", "origami", "karate"),
)
_QUESTIONS = (
    *("Give me a tip on {}.", "How do I start {}?", "Is {} hard?", "Tell me about {}."),
    *("Why do people like {}?", "What do I need for {}?", "Can a child learn {}?"),
    *("How do I get better at {}?", "Who can teach me {}?", "When is the best time for {}?"),
)
_SENTENCES = (
    *("Learn the basics of {} first.", "A little {} every day goes a long way."),
    *("Many people enjoy {} with friends.", "Find a good teacher of {}.", "Be patient with {}."),
    "Nobody is good at {} at once, so keep going.",
)
UNSEEN = [question.format(x) for question in _QUESTIONS for x in ("astronomy", "woodwork")]


def taught(base, folder, **keys):
    """The `chat` config on 400 conversations, whose answers have one to three sentences."""
    rng, rows = random.Random(0), []
    for topic, question in itertools.product(_TOPICS, _QUESTIONS):
        answer = " ".join(rng.sample(_SENTENCES, rng.randint(1, 3))).replace("{}", topic)
        rows.append({"messages": [turn("user", question.format(topic)), turn("assistant", answer)]})
    return trained(base, folder, rows, **keys)


def trained(base, folder, rows, **keys):
    (folder / "chatml.jinja").write_text(CHATML)
    keys |= {"init_from": str(base), "chat_template": str(folder / "chatml.jinja")}
    data = write_rows(folder / "chats.jsonl", rows)
    return gptmesh.train("chat", data, model_path=str(folder / "run"), **keys).model_path


def stops_in_gptmesh(run, prompts, most=64):
    with contextlib.closing(gptmesh.load(run)) as model:
        answers = [model.chat(x, temperature=0, max_tokens=most) for x in prompts]
    return sum(len(x.tokens) < most and bool(x.text) and "<" not in x.text for x in answers)


def stops_in_transformers(run, kind, folder, prompts, most=64):
    gptmesh.export_model(run, folder / kind, kind)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / kind)
    if kind == "peft":  # It reads the base's generation_config.json alone.
        model = peft.AutoPeftModelForCausalLM.from_pretrained(folder / kind, dtype=torch.float32)
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder / kind)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / kind)
    count = 0
    for prompt in prompts:
        inputs = tokenizer.apply_chat_template(
            [turn("user", prompt)], add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, max_new_tokens=most, do_sample=False)
        answer = ids[0, inputs["input_ids"].shape[1] :]
        count += 1 < len(answer) < most and tokenizer.decode(answer[-1]) == "<|im_end|>"
    return count


def stops_in_llama_cpp(run, folder, prompts):
    gptmesh.export_model(run, folder / "model.gguf", "gguf")
    count = 0
    for prompt in prompts:
        text = f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
        options = "-n", 64, "--temp", 0, "--no-display-prompt", "-c", 256, "-no-cnv", "--special"
        command = "llama-completion", folder / "model.gguf", "-p", text, *options, *llama_cpp.EXACT
        output, _ = llama_cpp.run_until_it_prints("sampling time", *command)
        count += output.rstrip().endswith(".<|im_end|> [end of text]")
    return count


@pytest.mark.slow
@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("tied", [True, False])
def test_a_tiny_model_stops(tied, tmp_path):
    model = their_model("llama", max_position_embeddings=128, tie_word_embeddings=tied)
    model.model.norm.weight.data.fill_(1)
    base = save_their_model(model, tmp_path / "base")
    rows = [{"messages": [turn("user", str(n)), turn("assistant", "ok")]} for n in range(100)]
    run, prompts = trained(base, tmp_path, rows, n_ctx=128, lr=0.01, train_steps=80), ["123", "x"]
    assert stops_in_gptmesh(run, prompts, 8) == 2
    for kind in ("hf", "peft"):
        assert stops_in_transformers(run, kind, tmp_path, prompts, 8) == 2


@pytest.mark.release
@pytest.mark.parametrize("has_markers", [False, True])
def test_pythia_stops(has_markers, tmp_path):
    base = PYTHIA
    if has_markers:  # In rows that were never trained.
        files = ["*.json", "model.safetensors"]
        base = huggingface_hub.snapshot_download(
            PYTHIA, allow_patterns=files, local_dir=tmp_path / "base"
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(base)
        tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
        tokenizer.chat_template = CHATML
        tokenizer.save_pretrained(base)
    run = taught(base, tmp_path)
    counts = {"gptmesh": stops_in_gptmesh(run, UNSEEN)}
    counts |= {x: stops_in_transformers(run, x, tmp_path, UNSEEN) for x in ("hf", "peft")}
    print(counts)
    assert min(counts.values()) >= 18


@pytest.mark.release
def test_a_llama_base_stops_in_llama_cpp(tmp_path):
    run = taught(SMOL, tmp_path)
    counts = stops_in_gptmesh(run, UNSEEN), stops_in_llama_cpp(run, tmp_path, UNSEEN)
    print(counts)
    assert min(counts) >= 18
