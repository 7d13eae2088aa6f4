"""A Hugging Face model's special tokens and settings, from import through use to export."""

import contextlib
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

import gptmesh
from gptmesh.errors import InputError
from gptmesh.harness import HarnessModel
from gptmesh.runtime import tf
from gptmesh.sampling.options import SamplingOptions
from gptmesh.tokenizer import load_tokenizer
from tests.helpers import sampled
from tests.interop.tiny_models import edit_json, their_model
from tests.tokenizer.hf_folders import (
    BOS,
    END_OF_TURN,
    EOS,
    UNK,
    byte_level,
    random_texts,
    save_tokenizer,
    spaced,
    write_files,
)

pytestmark = pytest.mark.usefixtures("uncompiled")

CONTEXT = 96
TEXTS = random_texts(6, unseen=())
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}<end_of_turn>{% endfor %}"
GENERATION = {"eos_token_id": [EOS, END_OF_TURN], "do_sample": True, "temperature": 0.6}


def save_model(folder, inner, architecture="llama", always=None, **settings):
    """With `always`, the model predicts that token whatever it reads."""
    shape = {"vocab_size": inner.get_vocab_size(), "max_position_embeddings": CONTEXT}
    ids = {"bos_token_id": BOS, "eos_token_id": EOS}
    model = their_model(architecture, num_hidden_layers=1, **shape | ids | settings).eval()
    if always:
        model.transformer.ln_f.weight.data[:], model.transformer.ln_f.bias.data[:] = 0, 1
        model.transformer.wte.weight.data[inner.token_to_id(always)] = 1
    model.save_pretrained(folder)
    save_tokenizer(folder, inner, pad_token="<unk>", padding_side="left")
    return model


def log_likelihood(model, ids, n_scored):
    with torch.no_grad():
        scores = model(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)
    return scores[range(len(ids) - 1), ids[1:]][-n_scored:].sum().item()


def greedy(model, ids):
    new = model.generate(torch.tensor([ids]), max_new_tokens=5, do_sample=False)[0, len(ids) :]
    return [token for token in new.tolist() if token not in (EOS, END_OF_TURN)]


def requests(*arguments):
    return [SimpleNamespace(args=args) for args in arguments]


@pytest.fixture(scope="module")
def source(tmp_path_factory, uncompiled):
    """A rotary model whose SentencePiece-style tokenizer adds a BOS token, and its import."""
    folder, run = (tmp_path_factory.mktemp(name) for name in ("source", "run"))
    theirs = save_model(folder, spaced(), pad_token_id=UNK)
    write_files(folder, {"chat_template.jinja": TEMPLATE, "generation_config.json": GENERATION})
    gptmesh.import_model(folder, run)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with contextlib.closing(gptmesh.load(run)) as ours:
        yield SimpleNamespace(folder=folder, run=run, theirs=theirs, tokenizer=tokenizer, ours=ours)


@pytest.fixture(scope="module")
def harness(source):
    return HarnessModel(str(source.run))


def test_a_sample_keeps_the_space_after_its_prompt(tmp_path, cli):
    save_model(tmp_path, spaced(), "gpt2", always="▁fox")
    pieces = ["", ""]

    def on_text(number, piece):
        pieces[number] += piece

    with contextlib.closing(gptmesh.load(tmp_path)) as model:
        samples = model.generate(["red", ""], max_tokens=2, temperature=0, on_text=on_text)
        assert [sample.text for sample in samples] == pieces == [" fox fox", "fox fox"]
        assert model.generate("red", temperature=0, stop=" fox")[0].text == ""
    printed = cli("predict", tmp_path, "--prompt", "red", "--max-tokens", 1, "--temperature", 0)
    assert printed[1] == "red fox\n"


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_any_of_a_models_eos_ids_ends_a_sample(file, tmp_path):
    save_model(tmp_path / "hf", byte_level(), "gpt2", always="<end_of_turn>")
    edit_json(tmp_path / "hf" / file, eos_token_id=[EOS, END_OF_TURN])
    gptmesh.import_model(tmp_path / "hf", tmp_path / "run")
    with contextlib.closing(gptmesh.load(tmp_path / "run")) as model:
        [sample] = model.generate("red", max_tokens=3, temperature=0)
    assert (sample.text, sample.tokens) == ("", [])


def test_scoring_starts_from_bos(source):
    encoded = source.tokenizer(TEXTS).input_ids
    total = sum(log_likelihood(source.theirs, ids, len(ids) - 1) for ids in encoded)
    found = source.ours.score(TEXTS)
    assert found["tokens"] == sum(len(ids) - 1 for ids in encoded)
    assert found["loss"] == pytest.approx(-total / found["tokens"], rel=1e-5)


def test_lambada_starts_from_bos(source, tmp_path):
    write_files(tmp_path, {"passages.jsonl": {"text": "walking red fox"}})
    expected = log_likelihood(source.theirs, source.tokenizer("walking red fox").input_ids, 1)
    found = source.ours.lambada(tmp_path / "passages.jsonl")
    assert found["lambada_log_ppl"] == pytest.approx(-expected, rel=1e-5)


def test_sampling_starts_from_bos(source):
    prompts = ["", *TEXTS]
    expected = [greedy(source.theirs, ids) for ids in source.tokenizer(prompts).input_ids]
    samples = source.ours.generate(prompts, max_tokens=5, temperature=0)
    assert [sample.tokens for sample in samples] == expected


@pytest.mark.parametrize("n_prompt", [CONTEXT - 2, CONTEXT + 9])
def test_a_sample_that_outgrows_the_context_keeps_its_bos(source, n_prompt):
    def likeliest(ids):
        with torch.no_grad():
            return source.theirs(torch.tensor([ids])).logits[0, -1].argmax().item()

    def continued(prompt):
        first, new = prompt[:1] if prompt[0] == BOS else [], []
        context = first + prompt[-CONTEXT:][len(first) :]
        while len(new) < 8 and (token := likeliest(context)) not in (EOS, END_OF_TURN):
            new.append(token)
            context = [*context, token]
            if len(context) > CONTEXT:
                context = first + context[-CONTEXT // 2 :][len(first) :]
        return new

    rows = np.random.default_rng(0).integers(END_OF_TURN + 1, len(source.tokenizer), (9, n_prompt))
    rows[1:, 0] = BOS  # The first row has none, as after the harness has cut a prompt.
    found = sampled(source.ours, rows.tolist(), SamplingOptions(max_tokens=8, temperature=0))
    assert found == [continued(row) for row in rows.tolist()]


def test_bos_never_replaces_the_only_token_of_a_context(tmp_path):
    theirs = save_model(tmp_path, spaced(), max_position_embeddings=1)
    tokens = list(range(END_OF_TURN + 1, END_OF_TURN + 9))
    with torch.no_grad():
        expected = theirs(torch.tensor(tokens)[:, None]).logits.argmax(-1).tolist()
    with contextlib.closing(gptmesh.load(tmp_path)) as ours:
        options = SamplingOptions(max_tokens=1, temperature=0)
        assert sampled(ours, [[BOS, token] for token in tokens], options) == expected


@pytest.mark.slow
def test_a_savedmodel_starts_from_one_bos_and_ends_at_any_eos(source, tmp_path):
    ids = source.tokenizer("red fox").input_ids
    expected = greedy(source.theirs, ids)
    gptmesh.export_model(source.run, tmp_path / "bos", "savedmodel")
    rows, lengths = tf.constant([ids, [*ids[1:], 0], ids]), tf.constant([3, 2, 0])
    model = tf.saved_model.load(str(tmp_path / "bos"))
    new = model.generate(rows, lengths, 5, 0.0)["tokens"]
    assert new.numpy().tolist() == [expected, expected, greedy(source.theirs, [BOS])]

    save_model(
        tmp_path / "hf", byte_level(), "gpt2", "<end_of_turn>", eos_token_id=[EOS, END_OF_TURN]
    )
    gptmesh.export_model(tmp_path / "hf", tmp_path / "eos", "savedmodel")
    model = tf.saved_model.load(str(tmp_path / "eos"))
    new = model.generate(rows, lengths, 5, 0.0)
    assert new["lengths"].numpy().tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("context", "continuation", "n_scored"),
    [("red walk", "ing", 1), ("walk", "ing fox", 2), ("red ", "fox", 1), ("", "red fox", 2)],
)
def test_the_harness_scores_every_token_that_holds_some_of_the_continuation(
    source, harness, context, continuation, n_scored
):
    ids = source.tokenizer(context + continuation).input_ids
    [(found, is_greedy)] = harness.loglikelihood(requests((context, continuation)))
    assert found == pytest.approx(log_likelihood(source.theirs, ids, n_scored), rel=1e-5)
    assert not is_greedy


def test_the_harness_scores_a_first_token_after_the_named_bos_if_none_is_added(tmp_path):
    inner = byte_level()
    theirs, ids = save_model(tmp_path, inner), inner.encode("walking").ids
    [(found, _)] = HarnessModel(str(tmp_path)).loglikelihood(requests(("walk", "ing")))
    assert len(ids) == 1
    assert found == pytest.approx(log_likelihood(theirs, [BOS, *ids], 1), rel=1e-5)


def test_the_harness_rolls_and_generates_from_bos(source, harness):
    ids = source.tokenizer("red fox").input_ids
    [found] = harness.loglikelihood_rolling(requests(("red fox",)))
    assert found == pytest.approx(log_likelihood(source.theirs, ids, 2), rel=1e-5)
    [expected] = source.ours.generate("red fox", max_tokens=5, temperature=0)
    assert harness.generate_until(requests(("red fox", {"max_tokens": 5}))) == [expected.text]


def test_a_sampling_option_that_would_be_ignored_is_refused(source, harness):
    with pytest.raises(InputError, match="num_beams"):
        harness.generate_until(requests(("red", {"max_gen_toks": 1, "num_beams": 4})))
    with pytest.raises(InputError, match=r"top_k is 0\.9"):
        source.ours.generate("red", top_k=0.9)
    with pytest.raises(InputError, match="`min_p` is not a sampling option"):
        source.ours.generate("red", min_p=0.1)
    with pytest.raises(InputError, match="`documents` is of type dict"):
        source.ours.score({"text": "red"})


def assert_settings_are_the_sources(folder, source):
    tokenizer, chat = transformers.AutoTokenizer.from_pretrained(folder), [{"content": "red"}]
    assert tokenizer(TEXTS, padding=True) == source.tokenizer(TEXTS, padding=True)
    assert tokenizer.special_tokens_map == source.tokenizer.special_tokens_map
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "<s>red<end_of_turn>"
    assert json.loads((folder / "generation_config.json").read_text()) == GENERATION
    config = transformers.AutoConfig.from_pretrained(folder)
    assert (config.bos_token_id, config.eos_token_id, config.pad_token_id) == (BOS, EOS, UNK)
    assert config.max_position_embeddings == CONTEXT <= tokenizer.model_max_length


def test_an_export_keeps_the_sources_settings(source, tmp_path):
    gptmesh.export_model(source.folder, tmp_path, "hf")
    assert_settings_are_the_sources(tmp_path, source)


def test_a_fine_tune_at_a_short_context_keeps_the_sources_settings(source, tmp_path):
    keys = {"init_from": str(source.folder), "model_path": str(tmp_path / "run"), "n_ctx": 8}
    keys |= {"train_steps": 1, "train_batch_size": 2, "eval_fraction": 0, "mesh_shape": "x:1"}
    write_files(tmp_path, {"tune.json": keys, "text.txt": "".join(TEXTS)})
    gptmesh.train(tmp_path / "tune.json", tmp_path / "text.txt")
    assert json.loads((tmp_path / "run/prepared-text/dataset.json").read_text())["bos_id"] == BOS
    gptmesh.export_model(tmp_path / "run", tmp_path / "out", "hf")
    assert_settings_are_the_sources(tmp_path / "out", source)


def test_an_export_obeys_keys_that_are_set_for_it(source, tmp_path):
    gptmesh.export_model(source.run, tmp_path, "hf", n_ctx=8, eos_id=UNK)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    assert (config.max_position_embeddings, config.eos_token_id) == (8, UNK)
    assert transformers.GenerationConfig.from_pretrained(tmp_path).eos_token_id == UNK
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).eos_token_id == UNK


def test_a_run_that_saw_no_bos_token_never_gets_one(tmp_path):
    """gptmesh 0.1.0 added none, whatever tokenizer.json said."""
    gptmesh.import_model(Path(__file__).with_name("fixtures") / "0.1.0-bos/run", tmp_path / "run")
    gptmesh.export_model(tmp_path / "run", tmp_path / "hf", "hf")
    ours = load_tokenizer(str(tmp_path / "run"))
    assert "TemplateProcessing" in ours.to_json() and ours.bos_id is None
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    assert theirs("the cat").input_ids == ours.encode("the cat")
