"""Rewards: the built-in ones, and a plug-in's as TRL would call it."""

import asyncio
import json
import sys

import numpy as np
import pytest
import torch

import gptmesh
from gptmesh.cluster.job import ONE_PROCESS, join
from gptmesh.data.readers.prompts import GivenPrompt
from gptmesh.errors import CollectiveError, InputError, naming_flags
from gptmesh.eval.rewards import Rewards
from gptmesh.sampling.answers import Answer, Question
from gptmesh.sampling.prompts import Prompt
from tests.chat_data import turn
from tests.helpers import small_config
from tests.processes import outcomes, record, run_in_job

pytestmark = pytest.mark.usefixtures("nothing_stays_registered")


def answer(text, asked="Q", in_text=True, origin="a.jsonl, line 1", stopped=True, **fields):
    given = GivenPrompt(origin, asked, fields=fields, asks_in_text=in_text)
    return Answer(Question(given, Prompt(str(asked), [1])), text, list(text.encode()), stopped)


def rewards(names, job=ONE_PROCESS):
    return Rewards(small_config(eval_tasks=["answers"], rewards=names), job)


def scored(function, *answers):
    gptmesh.register_reward("mine", function)
    return rewards("mine").score(answers)["mine"].tolist()


@pytest.mark.parametrize(
    ("name", "text", "expected", "score"),
    [
        ("exact_match", " yes\n", "yes ", 1),
        ("exact_match", "Yes", "yes", 0),
        ("exact_match", "4", 4, 1),
        ("exact_match", "yes", None, None),
        ("exact_match", "<think>no</think>\n\nyes", "<think>\nso\n</think>yes", 1),
        ("exact_match", "[THINK]no[/THINK]yes", "yes", 1),
        ("last_number", "It is $1234.", "3 + 4\n#### 1,234", 1),
        ("last_number", "1,234.50 in all", "1234.5", 1),
        ("last_number", r"\boxed{1{,}234}", "1234", 1),
        ("last_number", "\u20131\\,234", "-1234", 1),
        ("last_number", "1,2,3", "3", 1),
        ("last_number", "1,2345", "2345", 1),
        ("last_number", "12, or 13", "12", 0),
        ("last_number", "-5", "5", 0),
        ("last_number", "so \u22125, or -$5", "#### -5.0", 1),
        ("last_number", "10-3", "3", 1),
        ("last_number", "It is .5", "0.5", 1),
        ("last_number", "It is...5", "5", 1),
        ("last_number", "2e3", "2000", 1),
        ("last_number", "9007199254740993", "9007199254740992", 0),
        ("last_number", "none", "0", 0),
        ("last_number", "<think>12</think>I cannot say", "12", 0),
        ("last_number", "<think>12", "12", 0),
        ("last_number", "12", "twelve", None),
        ("valid_json", ' {"a": [1, null]}\n', None, 1),
        ("valid_json", "<think>so</think>[]", None, 1),
        *(("valid_json", x, None, 0) for x in ("12", '"a"', "[NaN]", "{} and", "[1,]", "{'a': 1}")),
        pytest.param("valid_json", "[" * 100_000, None, 0, id="deep"),
        ("tool_call", "Hello", None, None),
    ],
)
def test_a_built_in_reward(name, text, expected, score):
    [found] = rewards(name).score([answer(text, expected=expected)])[name]
    np.testing.assert_equal(found, np.nan if score is None else score)


def test_reasoning_that_the_prompt_opens_is_not_the_answer():
    texts = {"11</think>12": True, "12</think>11": True, "so 12": False}
    answers = [answer(x, "Q<think>\n", stopped=ends, expected="12") for x, ends in texts.items()]
    assert rewards("last_number").score(answers)["last_number"].tolist() == [1, 0, 0]


def test_the_total_is_weighted_and_skips_what_is_not_scored():
    chosen = rewards("exact_match=2,last_number=-0.5")
    answers = [answer("1", expected="1"), answer("a", expected="a"), answer("a")]
    np.testing.assert_equal(chosen.total(chosen.score(answers)), [1.5, 2, np.nan])


def test_a_function_gets_trls_keywords():
    seen, messages = {}, [turn("system", "S"), turn("user", "Q")]

    def note(**keywords):
        seen.update(keywords)
        return [True, np.float32(0.5), torch.tensor(2), None]

    scores = scored(
        note,
        answer("a", prompt="Q", level=1),
        answer("b", messages, expected="x"),
        answer("c", messages, in_text=False),
        answer("d", prompts="a column"),
    )
    np.testing.assert_equal(scores, [1, 0.5, 2, np.nan])
    assert seen == {
        "prompts": ["Q", "Q", messages, "Q"],
        "completions": ["a", "b", [turn("assistant", "c")], "d"],
        "completion_ids": [[97], [98], [99], [100]],
        "level": [1, None, None, None],
        "expected": [None, "x", None, None],
    }


@pytest.mark.parametrize("kind", [np.array, torch.tensor, tuple, lambda x: (y for y in x)])
def test_a_function_gets_only_what_it_takes_and_may_give_an_array(kind):
    answers = answer("a", level=3), answer("bb", level=4)
    assert scored(lambda level, other=1: kind([x * other for x in level]), *answers) == [3, 4]


def test_a_column_that_a_batch_lacks_is_none():
    gptmesh.register_reward("mine", lambda **columns: columns["level"])
    chosen = rewards("mine")
    chosen.require_answers([answer("", level=1).question.given])
    assert np.isnan(chosen.score([answer("a")])["mine"]).all()


def test_trls_own_functions_work_unchanged():
    trl = pytest.importorskip("trl.rewards")
    answers = [answer(x, [turn("user", "Q")], False) for x in ("<think>a</think>b", "aaaaaa")]
    assert scored(trl.think_format_reward, *answers) == [1, 0]
    assert scored(trl.get_soft_overlong_punishment(8, 4), *answers) == [-1, -0.5]


def test_an_async_function_keeps_its_loop_even_inside_a_running_one():
    loops = set()

    async def length(completions):
        loops.add(asyncio.get_running_loop())
        return [len(x) for x in completions]

    async def cell():
        return scored(length, answer("abc"))

    assert scored(length, answer("ab")) + asyncio.run(cell()) == [2, 3]
    assert len(loops) == 1


def test_a_function_cannot_change_the_rows():
    def greedy(prompts, completion_ids, tags):
        lists = [*prompts, *completion_ids, *tags]
        assert all(x.pop() for x in lists)
        return [0, 0]

    same = answer("a", [turn("user", "Q")], False, tags=["t"])
    assert scored(greedy, same, same) == scored(greedy, same, same)


def fails(completions):
    return json.loads(completions[0])


async def exits(completions):
    sys.exit(3)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (fails, f"raised JSONDecodeError at {__file__}, line {fails.__code__.co_firstlineno + 1}"),
        (exits, "raised SystemExit at"),
        (lambda: [1], "gave 1 values for 2 answers"),
        (lambda: 1.0, "gave 1.0, not a list"),
        (lambda: None, "gave null, not a list"),
        (lambda: [1, "2"], 'gave "2" for an answer to b.csv, row 7'),
        (lambda: [1, [2]], "gave [2] for an answer to b.csv, row 7"),
        (lambda: [1, 10**400], "for an answer to b.csv, row 7"),
        (lambda: np.array([1, np.nan]), "gave NaN for an answer to b.csv, row 7"),
        (lambda: [-np.inf, 1], "gave -Infinity for an answer to a.jsonl, line 1"),
    ],
)
def test_a_faulty_function_is_named(function, message):
    with pytest.raises(CollectiveError, match='the reward "mine"') as caught:
        scored(function, answer("a"), answer("b", origin="b.csv, row 7"))
    assert message in str(caught.value)


def test_what_cannot_be_scored_is_refused_beforehand():
    rows = [answer("", level=1).question.given, answer("", expected="yes").question.given]
    rewards("exact_match,valid_json,tool_call").require_answers(rows)
    gptmesh.register_reward("mine", lambda completions, solution: [])
    with naming_flags():
        with pytest.raises(InputError, match=r'mean "exact_match".*--plugin FILE'):
            rewards("exact_mach")
        with pytest.raises(InputError, match=r'"exact_match".*--columns completion=FIELD'):
            rewards("exact_match").require_answers(rows[:1])
        with pytest.raises(InputError, match="an answer that holds a number"):
            rewards("last_number").require_answers(rows)
        with pytest.raises(InputError, match=r'field "solution".*"mine".*level, expected'):
            rewards("mine").require_answers(rows)
    with pytest.raises(InputError, match="built-in reward"):
        gptmesh.register_reward("valid_json", len)


def _score_in_a_job(folder):
    job, calls = join({"all": 2}), []
    gptmesh.register_reward("counted", lambda: calls.append(1) or [0.1, None])
    gptmesh.register_reward("fails", fails)
    answers = [answer("a"), answer("b")]
    record(folder, "good", lambda: [str(rewards("counted", job).score(answers)), len(calls)])
    record(folder, "bad", lambda: rewards("fails", job).score(answers))
    job.barrier()


@pytest.mark.slow
def test_only_the_chief_calls_a_function_and_all_get_its_outcome(tmp_path):
    run_in_job(2, _score_in_a_job, tmp_path)
    scores = str({"counted": np.array([0.1, np.nan])})
    assert outcomes(tmp_path, "good") == [[scores, 1], [scores, 0]]
    first, second = outcomes(tmp_path, "bad")
    assert first == second and first.startswith('CollectiveError: the reward "fails" raised')
