"""`train`, `eval` and `predict` read a file of rows by one rule."""

import json

import pytest

import gptmesh
from tests.chat_data import CHATML, save_chat_model, turn, write_rows

pytestmark = pytest.mark.usefixtures("uncompiled")

ROWS = [{"prompt": f"{i} + 1?", "completion": str(i + 1), "id": i} for i in range(8)]


def asked(text):
    return f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def predicted(cli, model):
    def run(path, *flags):
        command = "predict", model, "--prompt-file", path, "--json", "--max-tokens=1"
        status, output, errors = cli(*command, *flags)
        assert status == 0, errors
        return [json.loads(line) for line in output.splitlines()]

    return run


def test_a_base_and_its_fine_tune_are_scored_on_the_same_tokens(cli, model, tmp_path):
    renamed = [{"in": row["prompt"], "out": row["completion"]} for row in ROWS]
    data, run = write_rows(tmp_path / "own.jsonl", renamed), tmp_path / "run"
    keys = f"init_from={model}", f"model_path={run}", "n_ctx=64", "train_steps=1", "lr=1e-12"
    flags = "--columns=prompt=in,completion=out", "--set=eval_steps=0"
    assert cli("train", "chat", "--data", data, *flags, *(f"--set={key}" for key in keys))[0] == 0
    usual, figures = write_rows(tmp_path / "a.jsonl", ROWS), []
    for name, path in (model, usual), (run, usual), (run, data):  # A run keeps its columns.
        status, output, errors = cli("eval", name, "--data", path, "--json")
        figures.append([json.loads(output)[key] for key in ("tokens", "loss")])
        assert status == 0 and figures[-1] == pytest.approx([16, figures[0][1]], abs=1e-4)
        assert "Scored the assistant's turns alone, under the chat template." in errors
    _, output, errors = cli("eval", model, "--data", usual, "--json", "--set=preferred_shape=text")
    assert json.loads(output)["tokens"] == 16 and "Scored the completions alone" in errors


def test_each_row_of_a_table_is_a_prompt_and_keeps_its_other_fields(predicted, tmp_path):
    (tmp_path / "a.csv").write_text("id,prompt,tokens\n7,One,x\n8,Two,y\n")
    lines = predicted(tmp_path / "a.csv")
    assert [[x["prompt"], x["id"], x["row_tokens"]] for x in lines] == [
        ["One", "7", "x"],
        ["Two", "8", "y"],
    ]
    (tmp_path / "a.json").write_text(json.dumps(ROWS[:2]))
    lines = predicted(tmp_path / "a.json")
    assert [[x["prompt"], x["id"], x["expected"]] for x in lines] == [
        [asked("0 + 1?"), 0, "1"],
        [asked("1 + 1?"), 1, "2"],
    ]


def test_a_conversation_is_asked_without_its_last_answer_and_with_its_variables(
    predicted, tmp_path
):
    (tmp_path / "own.jinja").write_text("{{ mood }}" + CHATML)
    row = {"messages": [turn("user", "Hi"), turn("assistant", "Ahoy")]}
    path = write_rows(tmp_path / "a.jsonl", [row, row | {"chat_template_kwargs": {"mood": "B"}}])
    keys = f"chat_template={tmp_path / 'own.jinja'}", 'chat_template_kwargs={"mood": "A"}'
    lines = predicted(path, *(f"--set={key}" for key in keys))
    assert [(x["prompt"], x["expected"]) for x in lines] == [
        (x + asked("Hi"), "Ahoy") for x in "AB"
    ]


def test_a_program_gives_its_rows_as_a_list_or_a_dataset(model, tmp_path):
    import datasets

    keys = {"init_from": model, "n_ctx": 64, "train_steps": 1, "eval_fraction": 0.25}
    given = write_rows(tmp_path / "a.jsonl", ROWS), ROWS, datasets.Dataset.from_list(ROWS)
    results = [
        gptmesh.train("chat", data, model_path=tmp_path / str(i), **keys)
        for i, data in enumerate(given)
    ]
    assert results[0].metrics == results[1].metrics == results[2].metrics != {}
    assert gptmesh.train("chat", ROWS, model_path=tmp_path / "2", **keys).steps_taken == 0
    for bad, message in (
        ([*ROWS, {"prompt": "a"}], r"data\[8\]: has no field"),
        (datasets.DatasetDict(train=given[2]), r'splits\["train"\]'),
    ):
        with pytest.raises(gptmesh.InputError, match=message):
            gptmesh.train("chat", bad, model_path=tmp_path / "bad", **keys)


def test_prepared_data_needs_the_variables_that_it_was_prepared_with(cli, model, tmp_path):
    data, variables = write_rows(tmp_path / "a.jsonl", ROWS), '{"mood": "A"}'
    flags = "--tokenizer", model, "--chat-template-kwargs", variables
    assert cli("prepare", data, "--output", tmp_path / "data", *flags)[0] == 0
    keys = {"init_from": model, "datasets": [tmp_path / "data"], "model_path": tmp_path / "run"}
    with pytest.raises(gptmesh.InputError, match=f"prepared with .* {variables}"):
        gptmesh.train("chat", **keys)


def test_a_file_of_any_length_streams_through(cli, model, tmp_path, monkeypatch):
    """The rows before a bad one are answered, so the file was not read whole first."""
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "x" * (n % 5), "id": n} for n in range(40)])
    command = "predict", model, "--prompt-file", path, "--json", "--max-tokens=4", "--logprobs"
    whole = [json.loads(line) for line in cli(*command)[1].splitlines()]
    assert [line["id"] for line in whole] == list(range(40))
    for line in whole:
        assert line["finish_reason"] == ("length" if len(line["tokens"]) == 4 else "stop")
        assert len(line["logprobs"]) == len(line["tokens"])
    monkeypatch.setattr("gptmesh.cli.predict._CHUNK", 7)
    with open(path, "a") as file:
        file.write("{\n")
    status, output, errors = cli(*command, "--set=predict_batch_size=3")
    tokens = [json.loads(line)["tokens"] for line in output.splitlines()]
    assert status and "line 41" in errors
    assert tokens == [line["tokens"] for line in whole]


def test_samples_are_printed_in_order_whichever_ends_first(cli, model):
    prompts = [f"--prompt={n}" for n in range(9)]
    flags = (
        *prompts,
        "--max-tokens=30",
        "--set=predict_batch_size=3",
        *(f"--stop={x}" for x in "aeiou"),
    )
    lines = [json.loads(x) for x in cli("predict", model, *flags, "--json")[1].splitlines()]
    assert len({len(line["tokens"]) for line in lines}) > 3
    expected = "\n\n".join(line["prompt"] + line["text"] for line in lines) + "\n"
    assert cli("predict", model, *flags)[1] == expected
