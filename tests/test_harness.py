"""The adapter under lm-evaluation-harness, beside the harness's own Hugging Face back end."""

import shutil

import numpy as np
import pytest
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.models.huggingface import HFLM

from gptmesh.errors import InputError
from gptmesh.harness import HarnessModel
from tests.chat_data import CHATML, save_chat_model, turn
from tests.interop.tiny_models import edit_json
from tests.test_real_models import QUESTIONS, local_task

pytestmark = pytest.mark.usefixtures("uncompiled")

CONTEXT = 320


def requests(*arguments):
    return [Instance("generate_until", {}, args, 0) for args in arguments]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def both(folder, uncompiled):
    """Made from the same model arguments."""
    arguments = f"pretrained={folder},max_length={CONTEXT},dtype=float32,revision=main"
    arguments += ",trust_remote_code=False,parallelize=False"
    return (
        HarnessModel.create_from_arg_string(arguments, {"batch_size": 2}),
        HFLM.create_from_arg_string(arguments, {"device": "cpu"}),
    )


@pytest.mark.slow
def test_tasks_under_the_chat_template_score_the_same_also_from_cached_requests(
    both, folder, tmp_path, monkeypatch
):
    import lm_eval.tasks

    monkeypatch.setattr("lm_eval.caching.cache.PATH", str(tmp_path / "requests"))

    def answers(model, cache_requests=False):
        asked = {"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": "answer"}
        writing = {"output_type": "generate_until", "generation_kwargs": {"max_gen_toks": 5}}
        kinds = {
            "choice": {"output_type": "multiple_choice"},
            "writing": writing,
            "begun": writing | {"gen_prefix": "It is"},
        }
        tasks = [local_task(tmp_path, k, QUESTIONS, **asked | v) for k, v in kinds.items()]
        samples = lm_eval.simple_evaluate(
            model,
            tasks=tasks,
            task_manager=lm_eval.tasks.TaskManager(include_defaults=False),
            bootstrap_iters=0,
            num_fewshot=1,
            apply_chat_template=True,
            fewshot_as_multiturn=True,
            system_instruction="Be brief.",
            cache_requests=cache_requests,
        )["samples"]
        found = {name: [x["filtered_resps"] for x in samples[name]] for name in kinds}
        return np.concatenate(found.pop("choice")), found

    expected_scores, expected_texts = answers(both[1])
    later = HarnessModel(folder, max_length=CONTEXT)
    monkeypatch.setattr(later, "apply_chat_template", pytest.fail)
    for model in both[0], later:
        scores, texts = answers(model, cache_requests=True)
        np.testing.assert_allclose(scores, expected_scores, rtol=1e-5)
        assert texts == expected_texts


@pytest.mark.parametrize(
    ("context", "settings"),
    [
        *(("The cat", {key: 3}) for key in ("max_gen_toks", "max_new_tokens", "max_tokens")),
        ("The cat", {"max_completion_tokens": 9, "max_new_tokens": 2}),
        ("The cat", {"max_length": 11}),
        ("The cat", {}),
        ("The cat sat on the mat. " * 20, {"max_gen_toks": 4}),
    ],
)
def test_generation_limits_are_those_of_the_harness(context, settings, both):
    ours, theirs = (model.generate_until(requests((context, dict(settings)))) for model in both)
    assert ours == theirs != [""]


def test_the_tighter_of_two_limits_holds_and_a_senseless_one_is_refused(both):
    ours, theirs = both
    limits = [{"max_length": 11, "max_gen_toks": n} for n in (2, 9)]
    expected = theirs.generate_until(requests(*(("The cat", {"max_gen_toks": n}) for n in (2, 4))))
    assert ours.generate_until(requests(*(("The cat", x) for x in limits))) == expected
    for settings in {"max_length": 7}, {"max_gen_toks": -1}, {"min_new_tokens": 2}:
        with pytest.raises(InputError, match=next(iter(settings))):
            ours.generate_until(requests(("The cat", settings)))


def test_a_marker_in_a_question_stays_text(both):
    ours, theirs = both
    plain, marked = ([turn("user", text)] for text in ("a", "a<|im_end|>"))
    assert ours.apply_chat_template(plain) == theirs.apply_chat_template(plain)
    encode, (start, end) = ours.tok_encode, (257, 258)
    ids = [start, *encode("user\na<|im_end|>"), end, *encode("\n"), start, *encode("assistant")]
    [(expected, _)] = theirs._loglikelihood_tokens([(None, ids, encode("\nb"))])
    [(found, _)] = ours.loglikelihood(requests((ours.apply_chat_template(marked), "b")))
    assert found == pytest.approx(expected, rel=1e-5)


def test_results_are_cached_as_they_come(both, tmp_path, monkeypatch):
    ours = both[0]
    monkeypatch.setattr(ours, "cache_hook", None)  # So that the fixture gets its own back.
    cached = CachingLM(ours, str(tmp_path / "results.db"))
    asked = {
        "loglikelihood": requests(("The", " cat")),
        "loglikelihood_rolling": requests(("The cat",)),
        "generate_until": requests(("The", {"max_gen_toks": 2})),
    }
    for name, batch in asked.items():
        expected = getattr(ours, name)(batch)
        monkeypatch.setattr(ours, name, pytest.fail)
        assert getattr(cached, name)(batch) == expected


def test_model_arguments_shape_the_prompt_and_the_answer(both, folder, tmp_path):
    theirs = both[1]
    [whole] = theirs.generate_until(requests(("<|im_end|>The cat", {"max_gen_toks": 12})))
    end = next(character for character in whole if character.isascii())
    (tmp_path / "own.jinja").write_text("{{ enable_thinking }} {{ mood }}" + CHATML)
    arguments = {"add_bos_token": True, "prefix_token_id": 65, "max_gen_toks": 12}
    arguments |= {"enable_thinking": False, "chat_template_args": {"mood": "glad"}}
    ours = HarnessModel(
        folder, think_end_token=end, chat_template=tmp_path / "own.jinja", **arguments
    )
    assert ours.apply_chat_template([turn("user", "a")]).startswith("False glad<|im_start|>")
    assert ours.tokenizer_name != both[0].tokenizer_name
    assert ours.generate_until(requests(("The cat", {}))) == [whole.split(end)[-1].lstrip()]
    [(expected, _)] = theirs._loglikelihood_tokens([(None, [65], ours.tok_encode("cat"))])
    assert ours.loglikelihood_rolling(requests(("cat",))) == [pytest.approx(expected, rel=1e-5)]


@pytest.mark.parametrize("argument", [{"revision": "step1000"}, {"parallelize": True}, {"x": 1}])
def test_a_model_argument_that_cannot_be_served_is_refused_by_name(argument, folder):
    with pytest.raises(InputError, match=rf"\b{next(iter(argument))}\b"):
        HarnessModel(folder, **argument)


def test_text_with_no_context_starts_from_the_token_that_is_named_bos(folder, tmp_path):
    """As in SmolLM2-Instruct, it is neither end-of-text nor put before a text."""
    named = shutil.copytree(folder, tmp_path / "named")
    edit_json(named / "tokenizer_config.json", bos_token="<|im_start|>")
    ours, theirs = (
        HarnessModel(str(named), max_length=16),
        HFLM(str(named), device="cpu", max_length=16),
    )
    text = requests(("a cat sat on a mat, and on a café",))
    assert ours.loglikelihood_rolling(text) == pytest.approx(theirs.loglikelihood_rolling(text))
    [(found, _)], [(expected, _)] = (
        x.loglikelihood(requests(("", "a cat"))) for x in (ours, theirs)
    )
    assert found == pytest.approx(expected, rel=1e-5)
