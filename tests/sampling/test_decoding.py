import dataclasses
import functools

import numpy as np
import pytest

from gptmesh.data.readers.prompts import GivenPrompt
from gptmesh.errors import InputError
from gptmesh.sampling.engine import Sample
from gptmesh.sampling.options import SamplingOptions
from tests.helpers import language_model, on_mesh, random_weights, sampled, small_config
from tests.sampling.checks import assert_decoding_equals_the_full_pass, full_pass

CONFIG = small_config(eos_id=None, predict_batch_size=3)
ARRAYS = random_weights(CONFIG, std=0.5)
PROMPTS = [np.random.default_rng(n).integers(0, 37, n).tolist() for n in (0, 15, 16, 40, 3)]


@functools.cache
def model_on(mesh):
    return language_model(CONFIG.replace(**on_mesh(mesh)), ARRAYS)


def greedy_by_the_documented_rule(prompt, n_tokens, config=CONFIG, arrays=ARRAYS):
    context, new = prompt[-config.n_ctx :] or [0], []
    for _ in range(n_tokens):
        new.append(int(full_pass(config, arrays, [context])[0, -1].argmax()))
        context = context + new[-1:]
        context = context[-config.n_ctx // 2 :] if len(context) > config.n_ctx else context
    return new


def test_cached_logits_equal_the_full_pass_for_every_layer_type_past_the_local_window():
    kinds = ["global", "local", "linear", "none"]
    config = small_config(n_ctx=20, n_layer=4, attention_types=[[kinds, 1]])
    arrays = random_weights(config)
    prompts = [PROMPTS[1][:5], PROMPTS[2][:2], PROMPTS[4][:1]]
    assert_decoding_equals_the_full_pass(language_model(config, arrays), arrays, prompts, 12)


@pytest.mark.parametrize(
    "mesh",
    [
        "x:1",
        "x:2,y:2 batch:x,heads:y,vocab:y,intermediate_expanded:y",
        pytest.param("x:2,y:2 embd:x,memory_length:x,features_per_head:y", marks=pytest.mark.slow),
    ],
)
def test_prompts_of_any_length_follow_the_documented_rule_on_any_mesh(mesh):
    found = sampled(model_on(mesh), PROMPTS, SamplingOptions(max_tokens=20, temperature=0))
    assert found == [greedy_by_the_documented_rule(prompt, 20) for prompt in PROMPTS]


def test_a_sample_depends_on_the_seed_and_not_on_the_mesh_or_the_batch():
    options = SamplingOptions(12, 3.0, top_k=20, top_p=0.95, repetition_penalty=1.5, seed=5)
    expected = sampled(model_on("x:1"), PROMPTS, options)
    split = model_on("x:2,y:2 batch:x,heads:y,vocab:y,intermediate_expanded:y")
    assert sampled(split, PROMPTS, options) == expected
    assert sampled(model_on("x:1"), PROMPTS[3:], options, first_number=3) == expected[3:]
    # The loop inside the graph, which a SavedModel and `Estimator.predict` run.
    tokens, lengths = np.zeros((5, 40), np.int32), np.int32(list(map(len, PROMPTS)))
    for row, prompt in zip(tokens, PROMPTS, strict=True):
        row[: len(prompt)] = prompt
    features = {"tokens": tokens, "lengths": lengths} | vars(options)
    assert [x["tokens"].tolist() for x in split.estimator.predict(lambda: [features])] == expected
    other = dataclasses.replace(options, seed=6)
    assert sampled(model_on("x:1"), PROMPTS, other) != expected


def test_a_row_stops_at_end_of_text_and_the_others_go_on():
    prompts = PROMPTS[1:]
    free = [greedy_by_the_documented_rule(prompt, 10) for prompt in prompts]
    eos_id = next(t for row in free for t in row if not all(t in other for other in free))
    model = language_model(CONFIG.replace(eos_id=eos_id), ARRAYS)
    found = sampled(model, prompts, SamplingOptions(max_tokens=10, temperature=0))
    assert found == [row[: row.index(eos_id)] if eos_id in row else row for row in free]
    assert sampled(model, prompts, SamplingOptions(max_tokens=0)) == [[]] * 4


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize(
    ("kernels", "keys"),
    [
        ("native_kernels", {"rotary_emb": True, "n_kv_head": 2, "num_mem_kv": 2}),
        ("tensorflow_kernels", {}),
        pytest.param(
            "native_kernels", on_mesh("x:2,y:2 batch:x,heads:y,vocab:y"), marks=pytest.mark.slow
        ),
        pytest.param("native_kernels", on_mesh("x:2 features_per_head:x"), marks=pytest.mark.slow),
        pytest.param(
            "native_kernels", {"attention_types": [[["linear"], 2]]}, marks=pytest.mark.slow
        ),
    ],
)
def test_a_kept_state_gives_the_tokens_of_recomputation(kernels, keys, request, monkeypatch):
    request.getfixturevalue(kernels)
    config = CONFIG.replace(n_ctx=150, **keys)
    arrays, rng = random_weights(config, std=0.5), np.random.default_rng(0)
    model, reused = language_model(config, arrays), []
    device, prefill = model._engine._device, model._engine._device.prefill
    monkeypatch.setattr(device, "prefill", lambda *args: reused.append(args[3]) or prefill(*args))
    history = []
    # The history grows, is rewritten in the middle, repeated, outgrows the context, and is cut.
    for n_kept, n_added in (
        (0, 28),
        (36, 58),
        (102, 5),
        (70, 3),
        (73, 0),
        (81, 66),
        (40, 1),
        (49, 1),
    ):
        history = history[:n_kept] + rng.integers(0, 37, n_added).tolist()
        options = SamplingOptions(max_tokens=8, temperature=0)
        [new] = sampled(model, [history], options, keep_state=True)
        assert new == greedy_by_the_documented_rule(history, 8, config, arrays)
        history += new
    # Where each prefill began. A recurrent state serves only a prompt that goes on from it.
    recurrent, cached = [0, 35, 101, 0, 0, 80, 0, 0, 48], [0, 32, 96, 64, 80, 0, 0, 48]
    assert reused == (recurrent if "attention_types" in keys else cached)


@pytest.fixture(scope="module")
def byte_model():
    config = small_config(
        n_vocab=384, eos_id=None, predict_batch_size=100, **on_mesh("x:2 vocab:x")
    )
    return language_model(config, random_weights(config, std=0.02), "bytes")


def test_ids_that_only_pad_the_vocabulary_are_never_sampled(byte_model):
    tokens = [
        t for sample in byte_model.generate(["a"] * 100, max_tokens=10) for t in sample.tokens
    ]
    assert len(tokens) == 1000 and 250 < max(tokens) < 257


def test_streamed_pieces_make_up_the_text_and_a_stop_string_ends_it(byte_model):
    pieces = []
    [whole] = byte_model.generate("a", max_tokens=60, on_text=lambda _, piece: pieces.append(piece))
    assert "".join(pieces) == whole.text == byte_model.tokenizer.decode(whole.tokens)
    stop = next(letter for letter in whole.text[5:] if letter.isascii())
    [cut] = byte_model.generate("a", max_tokens=60, stop=stop)
    assert cut.text == whole.text.partition(stop)[0] and len(cut.tokens) < 60
    assert (whole.finish_reason, cut.finish_reason, cut.logprobs) == ("length", "stop", None)


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("kernels", ["native_kernels", "tensorflow_kernels"])
def test_a_sample_that_overflows_does_not_spoil_the_next_in_its_slot(kernels, request):
    request.getfixturevalue(kernels)
    kinds = [[["global", "linear"], 1]]
    config = CONFIG.replace(predict_batch_size=1, no_weight_tie=True, attention_types=kinds)
    arrays = random_weights(config, std=0.5)
    arrays["wte"][36], arrays["head"][36] = np.nan, 0
    model, options = language_model(config, arrays), SamplingOptions(4, temperature=0)
    prompts = [[1] * 9 + [36, 2], [3, 4], [1, 36, 36], [5]]
    samples = list(model.sample(map(Sample, prompts, range(4)), options, logprobs=True))
    assert np.isnan([x.logprobs for x in samples[::2]]).all()
    expected = [greedy_by_the_documented_rule(x, 4, config, arrays) for x in prompts[1::2]]
    assert [x.tokens for x in samples[1::2]] == expected


def test_a_model_with_no_state_decodes():
    config = CONFIG.replace(attention_types=[[["none"], 2]])
    arrays = random_weights(config)
    assert_decoding_equals_the_full_pass(language_model(config, arrays), arrays, PROMPTS[4:], 3)


def test_an_error_in_a_callback_comes_out_as_itself(byte_model):
    with pytest.raises(ZeroDivisionError):
        byte_model.generate("a", on_text=lambda *_: 1 / 0)


@pytest.mark.parametrize("option", [{"temperature": -1}, {"top_p": 0}, {"temperature": np.nan}])
def test_a_senseless_option_is_refused_by_name(option):
    with pytest.raises(InputError, match=next(iter(option))):
        SamplingOptions(**option)


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("kernels", ["native_kernels", "tensorflow_kernels"])
def test_an_answers_entropy_counts_every_draw_and_its_end(kernels, request):
    request.getfixturevalue(kernels)
    config = small_config(n_vocab=264, eos_id=256, logit_soft_cap=4, predict_batch_size=3)
    arrays = random_weights(config)
    arrays["wte"][256] = arrays["ln_f/b"] * 2.5  # End-of-text is likely.
    model = language_model(config, arrays, "bytes")
    given = (GivenPrompt("a row", text) for text in ("a", "bc", "def", "ghijklmnopq", "r", "s"))
    questions = list(map(model.question, given))
    options = SamplingOptions(6, temperature=0.7, top_k=9, repetition_penalty=1.2)
    answers = list(model.answers(questions, options, entropy=True))
    assert {x.stopped for x in answers} == {True, False}
    for answer in answers:
        row = [*answer.question.prompt.ids, *answer.tokens]
        logits = np.float64(full_pass(config, arrays, [row[:-1]])[0, -len(answer.tokens) :]) / 0.7
        logprobs = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
        assert answer.entropy == pytest.approx(-(np.exp(logprobs) * logprobs).sum(), abs=1e-4)
    assert list(model.answers(questions, options)) == [x._replace(entropy=0) for x in answers]
