"""Every shape of conversation and preference, in every container."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from gptmesh.data import Reading, Recipe, prepare
from gptmesh.data.readers.documents import EntryReader
from gptmesh.data.readers.prompts import read_prompts
from gptmesh.errors import InputError
from gptmesh.tokenizer import load_tokenizer
from tests.chat_data import save_chat_tokenizer, turn
from tests.data.reading import read_entries
from tests.data.test_tables import CONTAINERS

QUESTION, ANSWER, WRONG = 'Say "é",\n\nplease', "Yes; é 🙂", "No\t007"
ASKED, ANSWERED, REFUSED = (
    turn("user", QUESTION),
    turn("assistant", ANSWER),
    turn("assistant", WRONG),
)
SYSTEM = turn("system", "Be brief.")
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}


def share_gpt(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


def in_parts(message):
    parts = message["content"][:3], message["content"][3:]
    return message | {"content": [{"type": "text", "text": text} for text in parts]}


CONVERSATIONS = {
    "messages": {"messages": [SYSTEM, ASKED, ANSWERED], "id": "7"},
    "parts": {"messages": [*map(in_parts, (SYSTEM, ASKED, ANSWERED))]},
    "ShareGPT": {
        "conversations": share_gpt(("system", "Be brief."), ("Human ", QUESTION), ("gpt", ANSWER))
    },
    "Alpaca": {
        "system": "Be brief.",
        "instruction": 'Say "é",',
        "input": "please",
        "output": ANSWER,
    },
    "context": {
        "system": "Be brief.",
        "instruction": 'Say "é",',
        "context": "please",
        "output": ANSWER,
    },
    "empty input": {"system": "Be brief.", "instruction": QUESTION, "input": "", "output": ANSWER},
    "no input": {"System": "Be brief.", "Instruction": QUESTION, "Output": ANSWER},
    "completion": {"prompt": [SYSTEM, ASKED], "completion": [ANSWERED]},
    "question": {"system_prompt": "Be brief.", "question": QUESTION, "answer": ANSWER},
    "response": {"system": "Be brief.", "instruction": QUESTION, "response": ANSWER},
    "parts with a value": {
        "messages": [
            x | {"content": [{"type": "text", "value": x["content"]}]}
            for x in (SYSTEM, ASKED, ANSWERED)
        ]
    },
    "strings": {"system": "Be brief.", "prompt": QUESTION, "completion": ANSWER},
}
AS_TURNS, AS_TEXT = ([ASKED], [ANSWERED], [REFUSED]), (QUESTION, f" {ANSWER}", f" {WRONG}")
PREFERENCES = {
    "messages": ({"prompt": [ASKED], "chosen": [ANSWERED], "rejected": [REFUSED]}, AS_TURNS),
    "no prompt": (
        {"chosen": [ASKED, ANSWERED], "rejected": [ASKED | {"id": 2}, REFUSED]},
        AS_TURNS,
    ),
    "prompt twice": (
        {"prompt": QUESTION, "chosen": [ASKED, ANSWERED], "rejected": [ASKED, REFUSED]},
        AS_TURNS,
    ),
    "question and input": (
        {"question": 'Say "é",', "input": "please", "chosen": ANSWER, "rejected": WRONG},
        AS_TURNS,
    ),
    "strings and tools": (
        {"prompt": QUESTION, "chosen": ANSWER, "rejected": WRONG, "tools": [TOOL]},
        AS_TURNS,
    ),
    "strings": (dict(zip(("prompt", "chosen", "rejected"), AS_TEXT, strict=True)), AS_TEXT),
    "whole strings": (
        {"chosen": f"{QUESTION} {ANSWER}", "rejected": f"{QUESTION} {WRONG}"},
        AS_TEXT,
    ),
}


def read(path, preferred="conversations", **reading):
    return list(read_entries([path], preferred_shape=preferred, **reading))


def messages_of(example):
    return example.prompt + example.answers[0]


def sides_of(example):
    sides = example.prompt, *example.answers
    return tuple(side[0]["content"] for side in sides) if example.is_plain else sides


def saved(write, name, row, to_cell=json.dumps, all_text=False):
    if all_text or name.lower().endswith("sv"):
        row = {key: x if isinstance(x, str) else to_cell(x) for key, x in row.items()}
    return write(name, CONTAINERS[name]([row, row]))


@pytest.mark.parametrize("all_text", [False, True], ids=["lists", "strings of JSON"])
@pytest.mark.parametrize("shape", CONVERSATIONS)
def test_every_shape_gives_the_same_conversation_in_every_container(write, shape, all_text):
    for name in CONTAINERS:
        first, second = read(saved(write, name, CONVERSATIONS[shape], all_text=all_text))
        assert messages_of(first) == messages_of(second) == [SYSTEM, ASKED, ANSWERED], name


@pytest.mark.parametrize("all_text", [False, True], ids=["lists", "strings of JSON"])
@pytest.mark.parametrize("shape", PREFERENCES)
def test_a_preference_is_divided_into_prompt_and_answers_in_every_container(write, shape, all_text):
    row, expected = PREFERENCES[shape]
    for name in CONTAINERS:
        preferred = "text" if expected == AS_TEXT else "conversations"
        found, _ = read(saved(write, name, row, all_text=all_text), preferred)
        assert sides_of(found) == expected, name


@pytest.mark.parametrize("key", ["text", "dialogue"])
def test_the_text_field_may_hold_its_messages_as_a_string(write, key):
    path = write("a.jsonl", [{key: json.dumps([ASKED, ANSWERED])}])
    [found] = read(path, columns={"text": key})
    assert messages_of(found) == [ASKED, ANSWERED]


@pytest.mark.parametrize(
    ("row", "preferred"),
    [
        ({"prompt": [ASKED], "completion": json.dumps([ANSWERED])}, "text"),
        ({"prompt": QUESTION, "completion": json.dumps([ANSWERED])}, "conversations"),
        ({"prompt": json.dumps([ASKED]), "completion": ANSWER}, "conversations"),
        ({"instruction": QUESTION, "output": json.dumps([ANSWERED])}, "text"),
    ],
)
def test_one_side_alone_may_be_a_string_of_messages(write, row, preferred):
    [found] = read(write("a.jsonl", [row]), preferred)
    assert messages_of(found) == [ASKED, ANSWERED]


@pytest.mark.parametrize("key", ["prompt", "question", "instruction", "input"])
def test_a_preferences_prompt_may_be_a_string_of_messages_under_any_name(write, key):
    row = {key: json.dumps([ASKED]), "chosen": ANSWER, "rejected": WRONG}
    [found] = read(write("a.jsonl", [row]), "text")
    assert sides_of(found) == AS_TURNS


@pytest.mark.parametrize(
    "prompt",
    [
        f"{json.dumps([ASKED, ANSWERED])}\nSummarise this chat.",
        json.dumps([{"from": "Rome", "to": "Ulm", "value": 5}]),
    ],
)
def test_a_prompt_that_only_resembles_messages_is_text(write, prompt):
    [found] = read(write("a.jsonl", [{"prompt": prompt, "completion": ANSWER}]))
    assert messages_of(found) == [turn("user", prompt), ANSWERED]
    [pair] = read(
        write("b.jsonl", [{"prompt": prompt, "chosen": ANSWER, "rejected": WRONG}]), "text"
    )
    assert sides_of(pair) == (prompt, ANSWER, WRONG)


def test_a_text_that_spells_messages_stays_text_if_that_is_preferred(write):
    [found] = read(write("a.jsonl", [{"text": (text := json.dumps([ASKED]))}]), "text")
    assert found.whole() == [text]


def test_an_answer_to_a_plain_prompt_may_spell_messages(write):
    answer = json.dumps([ASKED, ANSWERED])
    rows = [{"prompt": QUESTION, "completion": answer}, {"instruction": QUESTION, "output": answer}]
    for [found] in (read(write("a.jsonl", [row])) for row in rows):
        assert messages_of(found) == [ASKED, turn("assistant", answer)]


@pytest.mark.parametrize("messages", [[ASKED, ANSWERED], share_gpt(("human", "a"), ("gpt", "b"))])
def test_a_bare_list_of_messages_is_refused_with_the_shape_to_give(write, messages):
    with pytest.raises(InputError, match=r'line 1: .*is one message.*\{"messages": \[\.\.\.\]\}'):
        read(write("a.jsonl", f"{json.dumps(messages)}\n" * 2))


@pytest.mark.parametrize("to_cell", [json.dumps, repr], ids=["json", "pandas"])
def test_tools_come_with_the_messages(write, to_cell):
    for name in ("a.jsonl", "a.csv", "a.parquet"):
        found, _ = read(
            saved(write, name, {"messages": [ASKED, ANSWERED], "tools": [TOOL]}, to_cell)
        )
        assert (messages_of(found), found.tools) == ([ASKED, ANSWERED], [TOOL])


def test_a_calls_arguments_become_an_object_and_a_weight_is_0_or_1(write):
    def calling(arguments, weight):
        call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
        return {"messages": [ASKED, ANSWERED | {"tool_calls": [call], "weight": weight}]}

    found, _ = read(saved(write, "a.jsonl", calling('{"a": 1}', "0")))
    assert messages_of(found) == calling({"a": 1}, 0)["messages"]
    with pytest.raises(InputError, match=r'line 1: in "messages", a "weight" is 0\.5'):
        read(saved(write, "a.jsonl", calling({}, 0.5)))


def test_a_cell_may_hold_messages_as_numpy_prints_them(write):
    for messages in ([turn("user", "a"), turn("assistant", "} {")], [SYSTEM, ASKED, ANSWERED]):
        found, _ = read(saved(write, "a.csv", {"messages": np.array(messages)}, str))
        assert messages_of(found) == messages


@pytest.mark.parametrize("answer", [{"name": "Ann", "role": "cook"}, {"from": "Rome", "to": "Ulm"}])
def test_an_answer_in_a_cell_may_be_json_that_is_no_messages(write, answer):
    found, _ = read(saved(write, "a.csv", {"instruction": QUESTION, "output": [answer]}))
    assert messages_of(found) == [ASKED, turn("assistant", json.dumps([answer]))]


def test_a_number_is_an_answer_and_a_prompt_may_be_empty(write):
    rows = [{"instruction": "Half", "input": 7, "output": 3.5}, {"instruction": "", "output": "4"}]
    found = [[x["content"] for x in messages_of(row)] for row in read(write("a.jsonl", rows))]
    assert found == [["Half\n\n7", "3.5"], ["", "4"]]


@pytest.mark.parametrize("number_type", [pa.float32(), pa.float64()])
def test_a_fraction_is_written_in_its_shortest_decimal_form(tmp_path, number_type):
    answers = ["0.1", "0.00001", "-2.75", "4.0"]
    table = {"instruction": answers, "output": pa.array(map(float, answers), number_type)}
    pyarrow.parquet.write_table(pa.table(table), path := str(tmp_path / "a.parquet"))
    assert [messages_of(row)[1]["content"] for row in read(path)] == answers


def test_a_prompt_file_gives_the_system_message_as_training_data_does(write):
    rows = [{"prompt": QUESTION}, {"messages": [ASKED]}, {"messages": [SYSTEM, ASKED]}]
    path = write("a.jsonl", [row | {"system": SYSTEM["content"]} for row in rows])
    reader = EntryReader(Reading(wants_prompts=True, wants_chat=True), print)
    assert [prompt.asked for prompt in read_prompts(path, reader)] == [[SYSTEM, ASKED]] * 3


@pytest.mark.parametrize("preferred", [None, "text", "conversations"])
def test_a_row_of_two_shapes_is_text_for_a_model_without_a_template(write, caplog, preferred):
    caplog.set_level("INFO", "gptmesh")
    [found] = read(write("a.jsonl", [{"text": "T", "messages": [ASKED, ANSWERED]}]), preferred)
    unused = "text" if preferred == "conversations" else "messages"
    assert found.shape == (preferred or "text") and f'Not used: "{unused}".' in caplog.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [turn("robot", "a")]}, "message 1 has the role 'robot'"),
        ({"messages": [ASKED, {"role": "assistant"}]}, 'message 2 has no "content"'),
        ({"messages": [turn("user", [{"type": "image"}])]}, "is not text"),
        ({"messages": "Hello"}, "which is not JSON"),
        ({"prompt": json.dumps([ASKED])[:-3], "completion": json.dumps([ANSWERED])}, "not JSON"),
        ({"prompt": json.dumps([ASKED]), "completion": json.dumps([ANSWERED])[:-3]}, "not JSON"),
        ({"messages": None}, '"messages" is null'),
        ({"instruction": "a", "output": True}, '"output" is of type bool'),
        ({"instruction": "a", "output": float("nan")}, '"output" is of type float'),
        ({"instruction": "a", "output": float("inf")}, '"output" is of type float'),
        ({"prompt": None, "chosen": "Yes", "rejected": "No"}, "after one prompt"),
        ({"query": "Well?", "chosen": "Yes", "rejected": "No"}, "after one prompt"),
        ({"instruction": "a"}, "its fields: 'instruction'.*columns="),
        ({"chosen": [ASKED, ANSWERED], "rejected": [SYSTEM, REFUSED]}, "one prompt"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_row_is_named_by_file_and_line(write, row, message):
    with pytest.raises(InputError, match=rf"a\.jsonl, line 2: .*{message}"):
        read(write("a.jsonl", f"\n{json.dumps(row)}"), "text")


def test_a_file_and_a_data_set_have_one_shape(write):
    first, second = CONVERSATIONS["messages"], {"text": "a"}
    with pytest.raises(InputError, match=r'line 2: has no field "messages", though the file is'):
        read(write("a.jsonl", [first, second]))
    with pytest.raises(InputError, match=r"b\.jsonl, line 1: is read as text, but .* as conv"):
        list(read_entries([write("a.jsonl", [first]), write("b.jsonl", [second])]))


@pytest.fixture
def prepared(write, tmp_path):
    def make(rows):
        tokenizer = save_chat_tokenizer(tmp_path / "tokenizer")
        prepare(write("a.jsonl", rows), tmp_path / "data", tokenizer)
        return tmp_path / "data"

    return make


def trained_text(batch):
    return load_tokenizer("bytes").decode(
        [x for x in batch.labels.ravel().tolist() if 0 <= x < 256]
    )


def test_answers_inside_a_prompt_are_not_trained(prepared, corpus_of):
    data = prepared([{"prompt": [ASKED, REFUSED, ASKED], "completion": [ANSWERED]}])
    assert trained_text(corpus_of(data, n_ctx=128).train_batch(0)) == ANSWER


def test_what_is_cut_or_dropped_is_counted(prepared, corpus_of, caplog):
    caplog.set_level("INFO", "gptmesh")
    long_prompt = [turn("user", "q" * 200), turn("assistant", "kept")]
    rows = [{"messages": x} for x in ([ASKED, ANSWERED], [ASKED], long_prompt)]
    corpus = corpus_of(prepared(rows), n_ctx=64)
    corpus.log_examples(corpus.tokenizer)
    corpus.log_notes(corpus.tokenizer)
    assert "dropped 1 example(s) with no answer to train on" in caplog.text
    assert "a.jsonl, line 2" in caplog.text
    assert "2 conversations (1 cut, 1 dropped)" in caplog.text
    assert 'An "n_ctx" of 223 keeps all' in caplog.text
    assert trained_text(corpus.train_batch(0)) in (f"{ANSWER}kept", f"kept{ANSWER}")


def test_empty_answers_that_are_trained_are_counted(prepared, corpus_of, caplog):
    empty = turn("assistant", " ")
    rows = [
        {"prompt": [ASKED], "completion": [empty | {"weight": 0}, ASKED, ANSWERED]},
        {"prompt": [ASKED, empty, ASKED], "completion": [ANSWERED]},
        {"prompt": [ASKED], "completion": [empty | {"reasoning_content": "Hush."}]},
        {"prompt": QUESTION, "completion": ""},
        {"prompt": [ASKED], "completion": [empty | {"reasoning_content": ""}, ASKED, ANSWERED]},
    ]
    corpus = corpus_of(prepared(rows), n_ctx=128)
    corpus.log_notes(corpus.tokenizer)
    [note] = {message for message in caplog.messages if "empty answer" in message}
    assert "2 conversation(s)" in note and "a.jsonl, line 4" in note


def test_the_chars_tokenizer_is_made_from_the_preferred_shape(write, tmp_path):
    path = write("a.jsonl", [{"text": "T", "messages": [ASKED, ANSWERED]}])
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}"
    data = tmp_path / "data"
    prepare(path, data, "chars", recipe=Recipe(chat_template=template))
    tokenizer = load_tokenizer(str(data / "tokenizer.json"))
    assert tokenizer.decode(tokenizer.encode(ANSWER)) == ANSWER


def test_a_row_that_the_template_refuses_is_named(write, tmp_path):
    template = (
        "{% for m in messages %}{{ raise_exception('No') if m.role == 'system' else m.content }}"
    )
    path = write("a.jsonl", [{"messages": [ASKED, ANSWERED]}, CONVERSATIONS["messages"]])
    with pytest.raises(InputError, match=r"a\.jsonl, line 2: the chat template .*No"):
        prepare(
            path,
            tmp_path / "data",
            "bytes",
            recipe=Recipe(chat_template=template + "\n{% endfor %}"),
        )
    assert not (tmp_path / "data").exists()
