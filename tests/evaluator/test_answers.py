"""`eval --generate`, and answers at each validation."""

import contextlib
import json
import logging
import shutil

import pytest

import gptmesh
from gptmesh.errors import InputError
from gptmesh.report import summarize, write_report
from tests.chat_data import save_chat_model, turn, write_rows
from tests.helpers import TEXT_RUN, logged
from tests.processes import launch

pytestmark = pytest.mark.usefixtures("uncompiled", "nothing_stays_registered")

TAUGHT = {"a": "1", "b": "222", "c": "3\x1b", "d": "44"}
EXPECTED = {"a": " 1", "b": "222", "c": "It is 3", "d": "5"}
KEYS = {
    **{"lr": 0.01, "n_ctx": 48, "train_batch_size": 4, "warmup_steps": 2, "mesh_shape": "all:1"},
    **{"train_steps": 120, "eval_every": 40, "predict_batch_size": 2, "eval_max_tokens": 6},
    **{"eval_tasks": ["answers"], "rewards": "last_number=2", "best_metric": "exact_match"},
}


def rows(answers):
    return [{"messages": [turn("user", q), turn("assistant", a)]} for q, a in answers.items()]


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("base"), intermediate_size=64)


@pytest.fixture(scope="module")
def run(base, tmp_path_factory, uncompiled):
    folder = tmp_path_factory.mktemp("answers") / "run"
    keys = KEYS | {"init_from": base, "model_path": folder}
    gptmesh.train(keys, rows(TAUGHT) * 4, eval_data=rows(EXPECTED))
    return folder


@pytest.fixture
def data(tmp_path):
    given = [{"q": q, "a": a, "text": "own"} for q, a in EXPECTED.items()]
    return "--data", write_rows(tmp_path / "rows.jsonl", given), "--columns=prompt=q,completion=a"


def test_eval_judges_greedy_answers_and_writes_each(run, data, tmp_path, cli):
    output = tmp_path / "new/answers.jsonl"
    status, printed, errors = cli("eval", run, *data, "--generate", "--json", "--output", output)
    assert status == 0 and "warning" not in errors
    assert json.loads(printed) == {
        **{"step": 120, "reward": 1.5, "exact_match": 0.5, "last_number": 0.75},
        **{"stopped": 1, "answers": 4},
    }
    lines = lines_of(output)
    assert [x["text"] for x in lines] == list(TAUGHT.values())
    assert lines[3] == {
        "prompt": "<|im_start|>user\nd<|im_end|>\n<|im_start|>assistant\n",
        **{"text": "44", "tokens": gptmesh.load(run).tokenizer.encode("44")},
        **{"finish_reason": "stop", "exact_match": False, "expected": "5"},
        **{"reward": 0, "rewards": {"last_number": 0}, "q": "d", "a": "5", "row_text": "own"},
    }
    assert cli("eval", run, "--generate", "--json")[1] == printed  # The run's own prompts.


def test_cut_off_answers_are_counted_and_told_of(run, data, cli):
    _, printed, errors = cli("eval", run, *data, "--generate", "--max-tokens=2", "--limit=2")
    assert "stopped      0.5000\nanswers      2\n" in printed
    assert "1 of 2 answers did not end by themselves, and were cut off after 2 tokens" in errors


def test_token_accuracy_is_labelled_and_points_to_answers(run, data, cli):
    _, printed, errors = cli("eval", run, *data, "--set=rewards=valid_json")
    assert "token_accuracy" in printed and "For that, use --generate." in errors
    assert '"rewards" has no effect without --generate' in errors
    plain = "--set=eval_tasks=[]", "--set=best_metric=loss"
    _, printed, errors = cli("eval", run, *plain, "--json")
    assert "accuracy" in json.loads(printed) and "use --data FILE with --generate." in errors


def test_a_program_evaluates_rows_with_its_own_rewards(run, caplog):
    gptmesh.register_reward("accuracy", lambda completions, size: [size[0], None])
    model = gptmesh.load(run, rewards="accuracy")
    metrics = model.evaluate([{"prompt": "a", "size": 3}, {"prompt": "b"}], generate=True)
    assert metrics == {"step": 120, "reward": 3, "rewards/accuracy": 3, "stopped": 1, "answers": 2}
    assert all(record.levelno < logging.WARNING for record in caplog.records)
    assert model.evaluate(rows(TAUGHT))["accuracy"] == 1
    with pytest.raises(InputError, match="`output` is for answers"):
        model.evaluate(rows(TAUGHT), output="x")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--output x", "--output goes with --generate"),
        ("--max-tokens 3", "--max-tokens goes with --generate"),
        ("--generate --watch", "Drop --generate"),
        ("--generate --output mine.txt", "mine.txt: already exists"),
        ("--generate", "keeps no validation prompts to answer. Give rows with --data FILE"),
        ("--generate --data mine.txt", "mine.txt: is a text, with no prompt"),
        ("--generate --data long.jsonl --output x", "long.jsonl, line 2: its prompt has"),
        ("--generate --data long.jsonl --set rewards=exact_match", "--columns completion=FIELD"),
    ],
)
def test_bad_input_is_refused_before_any_answer(base, words, message, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr("gptmesh.language_model.LanguageModel.answers")
    (tmp_path / "mine.txt").write_text("mine")
    write_rows(tmp_path / "long.jsonl", [{"prompt": "a"}, {"prompt": "a" * 3000}])
    status, _, errors = cli("eval", base, *words.split())
    assert status == 2 and message in errors and errors.count("\n") == 1
    assert {path.name for path in tmp_path.iterdir()} == {"mine.txt", "long.jsonl"}


def test_validation_judges_answers_and_the_best_follows_them(run, tmp_path):
    lines = logged(run, "eval")
    assert [x["step"] for x in lines] == [0, 40, 80, 120]
    assert (lines[0]["exact_match"], lines[-1]["exact_match"], lines[-1]["answers"]) == (0, 0.5, 4)
    best = max(lines, key=lambda line: line["exact_match"])
    assert [path.name for path in (run / "best").glob("step-*")] == [f"step-{best['step']}"]
    assert lines_of(run / "samples.jsonl")[-2] == {
        **{"step": 120, "row": 2, "prompt": "c", "text": "3\x1b", "expected": "It is 3"},
        **{"finish_reason": "stop", "exact_match": False, "reward": 2},
        "rewards": {"last_number": 1},
    }
    assert "Validation: reward 1.5000, exact_match 0.5000" in summarize(str(run), 120)
    write_report([str(run)], str(page := tmp_path / "report.html"))
    assert "<pre>44</pre></td><td><pre>5</pre></td><td>no" in page.read_text("utf-8")


def test_a_resumed_run_logs_answers_and_stops_early_on_a_reward(run, tmp_path, caplog):
    caplog.set_level(logging.INFO, "gptmesh")
    keys = {"best_metric": "last_number", "early_stopping_patience": 2, "eval_every": 1}
    copy = shutil.copytree(run, tmp_path / "run")
    result = gptmesh.train(copy, train_steps=130, lr=1e-9, eval_steps=1, **keys)
    assert (result.step, result.metrics["answers"]) == (123, 2)
    assert "  'b' -> '222' (expected '222', reward 2)" in caplog.messages
    assert "the answers to 2 of 4 prompts" in caplog.text and "token accuracy" in caplog.text


def test_a_metric_that_is_never_measured_is_refused_before_training(base, tmp_path):
    keys = KEYS | {"init_from": base, "model_path": tmp_path / "run"}
    with pytest.raises(InputError, match=r'never measured. Add "answers"'):
        gptmesh.load_config(keys | {"eval_tasks": []})
    with pytest.raises(InputError, match='"reward", which this run does not measure'):
        gptmesh.train(keys, rows(TAUGHT), eval_data=rows(TAUGHT), rewards=[], best_metric="reward")


def test_only_an_answer_that_training_would_learn_is_expected(run, caplog):
    bad = [{"prompt": "b", "completion": "BAD", "label": False}]
    unweighted = [{"messages": [turn("user", "b"), turn("assistant", "BAD") | {"weight": 0}]}]
    given = [{"prompt": "a", "completion": "1"}, *bad, *unweighted, {"prompt": "d", "label": False}]
    with contextlib.closing(gptmesh.load(run, rewards=[])) as model:
        metrics = model.evaluate(given, generate=True)
    assert (metrics["exact_match"], metrics["answers"]) == (1, 3)
    assert "2 of 3 rows have no answer" in caplog.text and "left out 1 row" in caplog.text


def test_a_plain_prompt_and_its_answer_are_read_as_in_training(tmp_path):
    given = [{"prompt": "sky: ", "completion": "blue<|endoftext|>"}]
    given.append({"prompt": "sea: ", "completion": "green"})
    text = [{"text": "sky: blue sea: green " * 9}]
    tokenizer = gptmesh.train_tokenizer(text, 280, tmp_path / "tokenizer.json")
    assert len(tokenizer.encode("sky: ")) == len(tokenizer.encode("sky: blue"))
    keys = TEXT_RUN | {"tokenizer": tmp_path / "tokenizer.json", "model_path": tmp_path / "run"}
    keys |= {"train_steps": 60, "steps_per_checkpoint": 60, "special_tokens_in_text": True}
    result = gptmesh.train(keys, given, eval_data=given, eval_tasks="answers", eval_max_tokens=3)
    assert (result.metrics["accuracy"], result.metrics["exact_match"]) == (1, 1)


def test_prompts_do_not_outlast_the_validation_set_that_they_are_from(base, tmp_path, cli):
    data, copy = write_rows(tmp_path / "all.jsonl", rows(EXPECTED)), tmp_path / "run"
    options = "--tokenizer", base, "--eval-fraction", 0.25, "--output", tmp_path / "prepared"
    assert cli("prepare", data, *options)[0] == 0
    keys = KEYS | {"init_from": base, "model_path": copy, "train_steps": 1, "best_metric": "loss"}
    long = rows({"a": "1", "b" * 60: "2", "c": "3", "d": "4"})
    assert gptmesh.train(keys, long, eval_fraction=0.5).metrics["answers"] == 1
    assert "answers" not in gptmesh.train(keys, new=True, datasets=tmp_path / "prepared").metrics


def test_the_best_loss_stays_when_answers_are_judged_otherwise(base, tmp_path):
    keys = KEYS | {"init_from": base, "model_path": tmp_path, "best_metric": "loss"}
    gptmesh.train(keys, rows(TAUGHT), eval_data=rows(TAUGHT), train_steps=4)
    gptmesh.train(tmp_path, train_steps=5, lr=9, rewards="valid_json", eval_max_tokens=2)
    assert [path.name for path in (tmp_path / "best").glob("step-*")] == ["step-4"]


def test_the_separate_evaluator_judges_answers_too(run, tmp_path, cli):
    copy = shutil.copytree(run, tmp_path / "run")
    status, printed, _ = cli("eval", copy, "--watch", "--json")
    assert status == 0 and json.loads(printed)["exact_match"] == 0.5
    assert lines_of(copy / "evaluator/samples.jsonl") == lines_of(run / "samples.jsonl")[-4:]


@pytest.mark.slow
def test_a_job_gives_one_processs_answers(run, data, tmp_path, cli):
    words = "eval", run, *data, "--generate", "--json", "--output"
    result = launch(2, *words, tmp_path / "two.jsonl")
    assert result.stdout == cli(*words, tmp_path / "one.jsonl")[1], result.stderr
    assert lines_of(tmp_path / "two.jsonl") == lines_of(tmp_path / "one.jsonl")


@pytest.mark.slow
def test_exact_match_is_the_harnesss_whatever_the_models_own_penalty(run, tmp_path):
    import lm_eval
    import lm_eval.tasks
    from lm_eval.models.huggingface import HFLM

    from tests.interop.tiny_models import edit_json
    from tests.test_real_models import local_task

    gptmesh.export_model(run, folder := tmp_path / "hf", "hf")
    given = [{"prompt": q, "completion": a.strip()} for q, a in (EXPECTED | {"e": "9"}).items()]
    task = local_task(
        *(tmp_path, "task", given),
        **{"doc_to_text": "prompt", "doc_to_target": "completion", "output_type": "generate_until"},
        generation_kwargs={"max_gen_toks": 6, "do_sample": False, "until": []},
        metric_list=[{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    )
    theirs = lm_eval.simple_evaluate(
        HFLM(str(folder), device="cpu", dtype="float32"),
        tasks=[task],
        apply_chat_template=True,
        task_manager=lm_eval.tasks.TaskManager(include_defaults=False),
    )
    edit_json(folder / "generation_config.json", repetition_penalty=100.0, do_sample=True)
    model, output = gptmesh.load(folder, eval_max_tokens=6), tmp_path / "answers.jsonl"
    ours = model.evaluate(tmp_path / "task.jsonl", generate=True, output=output)
    assert ours["exact_match"] == theirs["results"]["task"]["exact_match,none"] == 0.4
    texts = [sample["filtered_resps"][0] for sample in theirs["samples"]["task"]]
    assert [line["text"] for line in lines_of(output)] == texts
