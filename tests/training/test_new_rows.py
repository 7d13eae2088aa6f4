"""Which tokens a run adds, and which rows it trains beside its adapters."""

import json
import logging
import math
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import transformers

import gptmesh
from gptmesh.cluster.job import ONE_PROCESS
from gptmesh.config import read_config_values
from gptmesh.data import Recipe, prepare
from gptmesh.model.new_rows import untrained_ids
from gptmesh.runs.sources import open_model
from gptmesh.training.run_setup import set_up
from tests.chat_data import CHATML, conversations, preferences, save_chat_model, write_rows
from tests.helpers import StopAt, assert_same_bits, logged, stored_arrays
from tests.interop.tiny_models import TOKENS, save_their_model, their_logits, their_model
from tests.sizes import sized

pytestmark = pytest.mark.usefixtures("uncompiled")

SHORT = {"n_ctx": 128, "train_steps": 2, "lr": 0.02, "warmup_steps": 0, "mesh_shape": "all:1"}
SHORT |= {"lora_rank": 2, "lora_alpha": 3, "eval_steps": 0, "log_every": 1}
SHORT["precision"] = "float32"  # Losses are compared more closely than a narrower one rounds.
MARKERS = (257, 258)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "chatml.jinja").write_text(CHATML)
    write_rows(tmp_path / "chats.jsonl", conversations(20))
    write_rows(tmp_path / "pairs.jsonl", preferences(20))


def save_base(folder="base", **settings):
    model = their_model("llama", max_position_embeddings=128, num_hidden_layers=1, **settings)
    return save_their_model(model, Path(folder))


def train(folder="run", config="chat", data="chats.jsonl", **keys):
    return gptmesh.train(config, data, **SHORT | {"model_path": folder} | keys)


def settled(data=("chats.jsonl",), eval_data=(), **keys):
    """The run, before it takes a step."""
    overrides = [f"{k}={json.dumps(x)}" for k, x in (SHORT | {"model_path": "run"} | keys).items()]
    return set_up(ONE_PROCESS, read_config_values("chat", overrides), data, eval_data=eval_data)


def from_base(**keys):
    return {"init_from": save_base(**keys), "chat_template": "chatml.jinja"}


def test_the_tables_grow_with_rows_like_those_of_the_markers_pieces():
    run = settled(**from_base(), new_tokens=["<|x|>"], eval_data=["chats.jsonl"])
    assert (run.config.n_vocab, run.config.lora_token_ids) == (260, (*MARKERS, 259))
    assert run.note_on_tokens == (
        "New tokens: <|im_start|> <|im_end|> <|x|>. "
        "Rows trained beside the adapters: <|im_start|> <|im_end|> <|x|>."
    )
    base, weights = open_model("base", job=ONE_PROCESS).snapshot.weights, run.start.weights
    wte, head = weights.read("wte"), weights.read("head")
    assert (wte[:257] == base.read("wte")).all() and not weights.read("wte_change").any()
    np.testing.assert_allclose(wte[259], wte[list(b"<|x|>")].mean(0), rtol=2**-7)
    np.testing.assert_allclose(head[258], head[256], rtol=2**-7)
    assert (weights.read("head", np.s_[258:260, 16:32]) == head[258:, 16:]).all()


def test_an_import_grows_in_its_own_folder():
    gptmesh.import_model(save_base(), "run")
    train(config="run", chat_template="chatml.jinja", train_batch_size=1)
    assert stored_arrays("run")["wte"].shape == (259, 32)


def test_spare_rows_are_used_first():
    run = settled(**from_base(vocab_size=264))
    assert (run.config.n_vocab, run.config.lora_token_ids) == (264, MARKERS)
    with pytest.raises(gptmesh.InputError, match='"n_vocab" is 300'):
        settled(**from_base(), n_vocab=300)


def test_a_chat_model_has_no_rows_to_train_unless_it_never_learned_its_markers(tmp_path):
    base = save_chat_model(tmp_path / "base", eos_token_id=256)
    for keys in ({}, {"chat_template": "chatml.jinja"}):
        run = settled(init_from=base, **keys)
        assert (run.config.lora_token_ids, run.note_on_tokens) == ((), "")
    for table, row, expected in (
        ("lm_head", 257, ()),
        ("lm_head", 258, MARKERS),
        ("model.embed_tokens", 257, MARKERS),
    ):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            save_chat_model(tmp_path / "base", eos_token_id=256)
        )
        weight = model.get_submodule(table).weight.data
        weight[row] = weight[3] + 0.001
        model.save_pretrained(tmp_path / "twin")
        shutil.copy(tmp_path / "twin/model.safetensors", base)
        run = settled(init_from=base)
        assert run.config.lora_token_ids == expected
        head = run.start.weights.read("head")
        assert (head[258] == head[256]).all() == (row == 258) == ("never" in run.note_on_tokens)


@pytest.mark.parametrize(
    ("name", "ids", "expected"),
    [
        pytest.param(
            "HuggingFaceTB/SmolLM2-135M-Instruct", {0, 1, 2}, set(), marks=pytest.mark.slow
        ),
        pytest.param("HuggingFaceTB/SmolLM2-135M", {0, 1, 2}, {1, 2}, marks=pytest.mark.release),
        pytest.param("EleutherAI/pythia-70m", {0, 50277}, {50277}, marks=pytest.mark.release),
    ],
)
def test_a_released_models_untrained_rows_are_found(name, ids, expected):
    weights = open_model(name, job=ONE_PROCESS).snapshot.weights
    assert untrained_ids(weights, "wte", ids, eos_id=-1) == expected


def test_an_own_template_that_no_token_closes_gets_its_markers_only_for_conversations(tmp_path):
    base = save_base()
    (tmp_path / "base/chat_template.jinja").write_text(CHATML)
    run = settled(init_from=base)
    assert run.config.lora_token_ids == MARKERS
    head = run.start.weights.read("head")
    np.testing.assert_allclose(head[258], head[256], rtol=2**-7)
    (tmp_path / "text.txt").write_text("The cat sat. " * 100)
    assert settled(["text.txt"], init_from=base).tokenizer.n_vocab == 257
    assert prepare(["chats.jsonl"], "chats", base).n_vocab == 259
    assert prepare(["text.txt"], "text", base).n_vocab == 257


@pytest.mark.parametrize("tokenizer", ["bytes", "chars"])
def test_a_model_from_nothing_has_them(tokenizer):
    run = settled(tokenizer=tokenizer, chat_template="chatml.jinja", lora_rank=0, lora_alpha=None)
    assert run.tokenizer.id_of("<|im_end|>") == run.config.n_vocab - 1
    assert run.note_on_tokens == "New tokens: <|im_start|> <|im_end|>."


def test_a_run_adopts_the_tokens_of_prepared_data_and_can_add_no_others():
    keys = {"init_from": save_base(), "datasets": ["prepared"]}
    prepare(["chats.jsonl"], "prepared", "base", recipe=Recipe(chat_template=CHATML))
    run = settled((), ["chats.jsonl"], **keys)
    assert (run.config.n_vocab, run.config.lora_token_ids) == (259, MARKERS)
    assert run.tokenizer.eos_ids == (256, 258)
    with pytest.raises(gptmesh.InputError, match="the data was prepared without it"):
        settled((), **keys, new_tokens=["<|x|>"])


@pytest.mark.parametrize("more", sized([{}], slow=[{"train_embeddings": True}]))
def test_a_run_resumes_bit_for_bit_and_passes_on_what_it_has(more, tmp_path, caplog):
    keys = from_base() | {"train_steps": 4} | more
    first = {"chat_template_kwargs": {"a": 1}, "new_tokens": ["<|x|>"], "lora_token_ids": [5]}
    with caplog.at_level(logging.INFO, "gptmesh"):
        train("whole", **keys, **first)
    assert sum("New tokens: <|im_start|>" in x for x in caplog.messages) == 1
    train(**keys, **first, hooks=[StopAt(2)])
    with pytest.raises(gptmesh.InputError, match="the run began without it"):
        train(**keys, new_tokens=["<|y|>"])
    train(**keys, lora_token_ids=[5])
    arrays = stored_arrays("run")
    assert_same_bits(arrays, stored_arrays("whole"))
    assert "wte/adam_m" not in arrays and arrays["head_change"].any(1).all()
    assert len(arrays["wte_change/adam_m"]) == (260 if more else 4)
    assert gptmesh.load_config("run").to_dict()["chat_template_kwargs"] == {"a": 1}
    after = settled(init_from="run", model_path="next")
    assert (after.config.n_vocab, after.config.lora_token_ids) == (260, ())
    assert after.config.to_dict()["chat_template_kwargs"] == {"a": 1}
    own = settled(init_from="run", model_path="next", chat_template_kwargs={"b": 2})
    assert own.config.to_dict()["chat_template_kwargs"] == {"b": 2}


def test_a_run_that_has_its_markers_as_text_resumes_so(monkeypatch, tmp_path):
    keys = from_base()
    with monkeypatch.context() as earlier:
        earlier.setattr("gptmesh.tokenizer.new_tokens.missing_markers", lambda *_: [])
        train(**keys)
    (tmp_path / "moved.jinja").write_text(CHATML)
    for template in ("chatml.jinja", "moved.jinja"):
        run = settled(eval_data=["chats.jsonl"], **keys | {"chat_template": template})
        assert (run.start.step, run.tokenizer.n_vocab, run.config.lora_token_ids) == (2, 257, ())
    assert gptmesh.load("base", chat_template="chatml.jinja").tokenizer.n_vocab == 257


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys", [{}, {"train_embeddings": True}, {"lora_rank": 0, "lora_alpha": None}]
)
def test_dpo_starts_from_its_reference(keys, tmp_path):
    keys = from_base() | keys
    train(config="dpo", data="pairs.jsonl", **keys)
    shutil.rmtree("run/reference", ignore_errors=True)  # It is made again from the source.
    train(config="dpo", data="pairs.jsonl", **keys, train_steps=3)
    first, *_, last = (line["loss"] for line in logged(tmp_path / "run", "train"))
    assert first == pytest.approx(math.log(2), abs=1e-5) and abs(last - first) > 1e-3


@pytest.mark.slow
def test_a_teacher_without_the_new_tokens_teaches_the_rest(tmp_path):
    teacher, losses = save_base("teacher", vocab_size=264), []
    keys_of_both = from_base()
    ends = [{"messages": [{"role": x, "content": ""} for x in ("user", "assistant")]}] * 20
    for keys in ({}, {"objective": "distill", "teacher": teacher}):
        train(
            f"run{len(keys)}",
            data=write_rows(tmp_path / "ends.jsonl", ends),
            **keys_of_both,
            **keys,
        )
        losses.append(logged(tmp_path / f"run{len(keys)}", "train")[0]["loss"])
    assert losses[1] == pytest.approx(losses[0], abs=1e-5)


def assert_peft_gives_its_logits(run, atol=1e-4):
    tokens = np.concatenate([TOKENS, [MARKERS] * 2], 1)
    gptmesh.export_model(run, f"{run}-hf", "hf")
    expected = their_logits(transformers.AutoModelForCausalLM.from_pretrained(f"{run}-hf"), tokens)
    gptmesh.export_model(run, f"{run}-peft", "peft")
    found = their_logits(peft.AutoPeftModelForCausalLM.from_pretrained(f"{run}-peft"), tokens)
    np.testing.assert_allclose(found, expected, atol=atol)


@pytest.mark.slow
def test_adapters_on_earlier_adapters_export_as_peft():
    keys = from_base() | {"lora_targets": ["q", "c_fc"], "steps_per_checkpoint": 2}
    train("first", **keys)
    assert_peft_gives_its_logits("first")
    train("second", "dpo", "pairs.jsonl", init_from="first", lora_rank=3, lora_targets=["q", "v"])
    train("first", **keys, train_steps=3)  # Its newest checkpoint is no longer the base.
    assert_peft_gives_its_logits("second")
    train("third", init_from="second", new_tokens=["<|x|>"])
    assert_peft_gives_its_logits("third")
    train("fourth", init_from="second-peft", train_embeddings=True)
    assert_peft_gives_its_logits("fourth")
    shutil.rmtree("first/checkpoints/step-2")
    with pytest.raises(gptmesh.InputError, match="still as it found them"):
        gptmesh.export_model("second", "refused", "peft")
