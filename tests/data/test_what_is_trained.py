"""What `prepare` makes of the files that people really bring, as read back from its records."""

import itertools
import json
import shutil

import pytest

from gptmesh.data.manifest import RecordFile
from gptmesh.data.record_index import RecordSet
from gptmesh.errors import InputError
from gptmesh.tokenizer import load_tokenizer
from tests.chat_data import CHATML, save_chat_tokenizer, turn
from tests.tokenizer.hf_folders import byte_level, save_tokenizer
from tests.tokenizer.test_spans import NEMO, R1, folder_for

ASKED, GOOD, BAD = turn("user", "Q"), turn("assistant", "good"), turn("assistant", "bad")
PAIR = {"prompt": "Q", "chosen": "good", "rejected": "bad"}


class Refused(Exception):
    pass


@pytest.fixture
def prepared(cli, write, tmp_path, request):
    """Gives each record's text, with its trained parts in [[ ]]."""

    def make(content, *flags, name="a.jsonl", template=None):
        folder, tokenizer = tmp_path / "data", save_chat_tokenizer(tmp_path / "tokenizer")
        if template:
            [path] = request.getfixturevalue("test_data").glob(f"*templates/{template}.jinja")
            tokenizer = folder_for(path.read_text("utf-8"), tmp_path / "tokenizer")
        shutil.rmtree(folder, ignore_errors=True)
        command = "prepare", write(name, content), "--output", folder, "--tokenizer", tokenizer
        status, _, make.said = cli(*command, *flags)
        if status:
            assert status == 2 and make.said.count("\n") == 1
            raise Refused(make.said)
        decode = load_tokenizer(str(folder / "tokenizer.json")).decode
        records = RecordSet([RecordFile(str(folder / "train-00000.tfrecords"))], 10**6, 0, None)
        make.ids = [records.read(i).tolist() for i in range(len(records.lengths))]
        runs = (itertools.groupby(ids, lambda token: token >= 0) for ids in make.ids)
        return [
            "".join(f"[[{decode(x)}]]" if on else decode(~i for i in x) for on, x in own)
            for own in runs
        ]

    return make


def answers(records):
    return [
        x.partition("]]")[0].removesuffix("<|im_end|>") for r in records for x in r.split("[[")[1:]
    ]


@pytest.mark.parametrize(
    "sizes", [[200, 20_000], [20_000, 200, 200], [500] * 24], ids=["two", "three", "many"]
)
@pytest.mark.parametrize("suffix", ["txt", "jsonl"])
def test_about_the_fraction_is_held_out_and_some_of_each_file_is_trained(
    cli, write, tmp_path, read_with_tensorflow, sizes, suffix
):
    texts = [chr(97 + i) * size for i, size in enumerate(sizes)]
    files = [write(f"{x[0]}.{suffix}", x if suffix == "txt" else [{"text": x}]) for x in texts]
    cli("prepare", *files, "--output", tmp_path / "o", "--tokenizer=bytes", "--eval-fraction=0.05")
    train, held = (
        list(itertools.chain(*read_with_tensorflow(tmp_path / f"o/{part}-*")))
        for part in ("train", "eval")
    )
    assert 0.035 < len(held) / sum(sizes) < 0.065
    assert set(train) >= {ord(text[0]) for text in texts}


@pytest.mark.parametrize("as_files", [False, True])
def test_most_short_texts_keep_their_endings(cli, write, tmp_path, read_with_tensorflow, as_files):
    texts = [f"Tale {i} ends ever after." for i in range(60)]
    files = [write(f"{i}.txt", x) for i, x in enumerate(texts)]
    files = files if as_files else [write("a.jsonl", [{"text": x} for x in texts])]
    cli("prepare", *files, "--output", tmp_path / "o", "--tokenizer=bytes", "--eval-fraction=0.01")
    [train] = read_with_tensorflow(tmp_path / "o/train-*")
    assert 57 <= train.count(ord(".")) < 60


SHAPES = {
    "completion": lambda answer: {"prompt": "Is 9 prime?", "completion": answer},
    "alpaca": lambda answer: {"instruction": "Is 9 prime?", "output": answer},
    "messages": lambda answer: {"messages": [ASKED, turn("assistant", answer)]},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_label_is_the_answer_a_verdict_or_ambiguous(prepared, shape):
    def trained(labels, *flags):
        rows = [SHAPES[shape](answer) | {"label": label} for answer, label in labels.items()]
        return answers(prepared(rows, "--preferred-shape=conversations", *flags))

    assert trained({"yes": "yes", "No": "no"}) == ["yes", "No"]
    assert trained({"1": 1, "0": 0}) == ["1", "0"]
    assert trained({"True": True, "False": False}) == ["True", "False"]
    assert trained({"good": True, "bad": False, "false": False}) == ["good"]
    assert trained({"a": "math", "b": 2}) == ["a", "b"]
    for doubtful in ({"a": 1, "b": 0}, {"a": "yes", "b": "no"}, {"a": 1, "0": 0}):
        with pytest.raises(Refused, match=r"line 2: .*--columns label=label.*--columns label= "):
            trained(doubtful)
        assert trained(doubtful, "--columns", "label=label") == ["a"]
        assert trained(doubtful, "--columns", "label=") == list(doubtful)


def test_a_classifiers_table_is_refused_until_its_columns_are_named(prepared):
    table, flag = "id,text,category\n1,Fine,glad\n", "--preferred-shape=conversations"
    with pytest.raises(Refused, match="--columns prompt=text,completion="):
        prepared(table, flag, name="a.csv")
    records = prepared(table, flag, "--columns=prompt=text,completion=Category", name="a.csv")
    assert records == [
        "<|im_start|>user\nFine<|im_end|>\n<|im_start|>assistant\n[[glad<|im_end|>]]"
    ]
    [line] = prepared.said.splitlines()
    assert 'conversations (prompt="text", completion="category")' in line and '"id"' in line


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        ({"messages": [ASKED, GOOD], "images": ["a.png"]}, [], '"images".*--columns images='),
        ({"question": "Q", "answer": "a", "response": "b"}, [], "--columns completion="),
        ({"a": "Q", "b": "a"}, ["--columns=prompt=a,completion=c"], 'no field "c"'),
        ({"a": "Q", "b": "a"}, ["--columns=prompt=a,answer=b"], "'answer' is none of"),
        ({"a": "Q", "b": "a"}, ["--columns=prompt=a,completion=b,system=c"], 'no field "c"'),
        ({"a": "Q", "b": "a"}, ["--columns=prompt=a,text=b"], "no whole shape"),
        (SHAPES["completion"]("a") | {"system": "S"}, ["--preferred-shape=text"], "needs a chat"),
        ({"messages": [ASKED | {"images": ["a.png"]}, GOOD]}, [], 'message 1 has "images"'),
        ({"messages": [ASKED, turn("assistant", [{"text": "a", "train": False}])]}, [], "a part"),
        ({"messages": [ASKED], "response": "a"}, [], "--columns prompt=messages,completion=resp"),
        (PAIR | {"cot": "Hm."}, ["--columns=reasoning=cot"], "one last answer"),
        ({"text": "a <SQL>"}, ["--new-tokens=<SQL>"], "special_tokens_in_text"),
        (SHAPES["alpaca"]("a") | {"context": {"a": 1}}, [], "--columns input=$"),
        (SHAPES["alpaca"]("a") | {"good": "?"}, ["--columns=label=good"], "Make it true or false"),
        (SHAPES["completion"]("a<|im_end|>"), [], "special_tokens_in_text"),
        ({"messages": [ASKED, GOOD | {"loss_weight": 0.5}]}, [], '"loss_weight" is 0.5'),
    ],
)
def test_a_field_that_bears_on_training_is_never_passed_over(prepared, row, flags, message):
    with pytest.raises(Refused, match=message):
        prepared([row], *flags)


def test_openais_older_functions_are_tools_and_calls(prepared):
    function, call = {"name": "add", "parameters": {}}, {"name": "add", "arguments": '{"a": 1}'}
    messages = [
        ASKED,
        turn("assistant", None) | {"function_call": call},
        turn("function", "2"),
        GOOD,
    ]
    [record] = prepared([{"functions": [function], "messages": messages}], template="qwen2_5")
    assert '{"type": "function", "function": {"name": "add"' in record
    assert "<tool_response>\n2\n" in record
    called = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    assert answers([record]) == [called, "good"]


@pytest.mark.parametrize(
    "flag",
    [{"loss": False}, {"loss_weight": 0}, {"loss_mask": 0}, {"weight": 0.0}, {"masked": True}],
)
def test_a_turn_that_is_flagged_is_shown_but_not_trained(prepared, flag):
    [record] = prepared([{"messages": [ASKED, BAD | flag, ASKED, GOOD | {"loss": True}]}])
    assert "bad" in record and answers([record]) == ["good"]


def test_template_variables_come_from_the_row_or_else_the_command(prepared):
    def is_off(records):
        return ["</think>\n\n[[good" in record for record in records]

    row = {"messages": [ASKED, GOOD]}
    rows = [row, *(row | {"chat_template_kwargs": {"enable_thinking": x}} for x in (False, True))]
    assert is_off(prepared(rows, template="qwen3")) == [False, True, False]
    flag = '--chat-template-kwargs={"enable_thinking": false}'
    assert is_off(prepared(rows, flag, template="qwen3")) == [True, True, False]


def test_text_that_holds_the_templates_markers_needs_a_choice(prepared):
    text = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    for row in ({"text": text}, {"prompt": text, "completion": "good"}):
        with pytest.raises(Refused, match=r"line 1: .*special_tokens_in_text"):
            prepared([row])
        prepared([row], "--special-tokens-in-text=true")
        assert [max(i, ~i) for i in prepared.ids[0][:8]] == [257, *b"user\nQ", 258]
    prepared([{"text": text}], "--special-tokens-in-text=false")
    assert prepared.ids == [[*text.encode()]]


def test_a_preference_of_strings_is_asked_as_chat_asks(prepared):
    asked = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    for row in (PAIR, PAIR | {"system": None}):
        assert prepared([row]) == [f"{asked}[[{x}<|im_end|>]]" for x in ("good", "bad")]
        assert prepared([row], "--preferred-shape=text")[0] == "Q[[good<|im_end|>]]"


def test_a_preference_scores_the_assistants_turns_alone(prepared):
    records = prepared([PAIR | {"system": "Be brief."}], template=NEMO)
    assert records == [f"<s>[INST]Be brief.\n\nQ[/INST][[{x}</s>]]" for x in ("good", "bad")]
    row = {"prompt": [ASKED], "chosen": [GOOD, turn("user", "More"), GOOD], "rejected": [BAD]}
    whole = {"prompt": [turn("system", "S")], "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}
    assert prepared([whole])[0].startswith("<|im_start|>system\nS")
    assert answers(prepared([row])) == ["good", "good", "bad"]


def test_answers_that_differ_in_reasoning_alone_stay_different(prepared):
    sides = {x: [GOOD | {"reasoning_content": x}] for x in ("chosen", "rejected")}
    records = prepared([{"prompt": [ASKED]} | sides], template=R1)
    assert [x.partition("\n")[0] for x in answers(records)] == ["chosen", "rejected"]


def test_pairs_that_are_equal_or_are_cut_until_they_are_equal_are_left_out(
    prepared, corpus_of, tmp_path, caplog
):
    long = {side: "x" * 99 + side for side in ("chosen", "rejected")}
    prepared([PAIR | long, PAIR, PAIR | {"rejected": "good"}], "--preferred-shape=text")
    corpus = corpus_of(tmp_path / "data", objective="dpo", n_ctx=64, train_batch_size=1)
    assert corpus.steps_for(1) == 1
    labels = corpus.train_batch(0).labels
    assert bytes(labels[(labels >= 0) & (labels < 256)].tolist()) == b"goodbad"


def test_packed_completions_cannot_see_one_another(prepared, corpus_of, tmp_path):
    prepared([{"prompt": "abc", "completion": "d"}] * 4, "--preferred-shape=text")
    batch = corpus_of(tmp_path / "data", n_ctx=8).train_batch(0)
    assert batch.features["positions"].tolist() == [[0, 1, 2, 3] * 2] * 2


def test_a_reasoning_column_belongs_to_the_answer(prepared):
    row = {"question": "Q", "reasoning": "Hm.", "answer": "good"}
    assert answers(prepared(json.dumps([row]), name="a.json")) == ["<think>\nHm.\n</think>\n\ngood"]
    assert answers(prepared([row], "--columns=reasoning=")) == ["good"]
    [record] = prepared([{"messages": [ASKED, GOOD], "cot": "Hm."}], "--columns=reasoning=cot")
    assert "[[<think>\nHm." in record


def test_an_input_may_be_brackets_and_a_users_new_token_is_told_to_be_text(prepared):
    row = {"instruction": "<SQL>", "input": "[]", "output": "0"}
    assert "<SQL>\n\n[]" in prepared([row], "--new-tokens=<SQL>")[0]
    assert "only in the assistant's turns" in prepared.said


def test_a_row_of_another_shape_is_not_taken_for_an_empty_one(prepared):
    with pytest.raises(Refused, match="line 2: is empty, though the file is read as text"):
        prepared([{"text": "a", "messages": None}, {"text": "", "messages": [ASKED, GOOD]}])
    with pytest.raises(Refused, match=r"line 2: .*tool calls"):
        prepared([{"messages": x} for x in ([], [ASKED, GOOD | {"tool_calls": [{"name": "f"}]}])])


def test_formatted_chats_are_never_spelled_out_or_cut_at_their_turns(prepared, corpus_of, tmp_path):
    text = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    with pytest.raises(Refused, match="special_tokens_in_text"):
        prepared(text, name="a.txt")
    flag = "--special-tokens-in-text=true"
    assert prepared([{"instruction": text, "output": "a"}], flag) == [f"{text}[[a<|im_end|>]]"]
    prepared([{"text": text}] * 9, flag)
    for keys in ({"pack_examples": False}, {"mask_documents": True}):
        with pytest.raises(InputError, match="cannot be kept apart"):
            corpus_of(tmp_path / "data", **keys)


def test_a_tokenizers_own_template_gets_its_markers_and_need_not_work_for_text(
    cli, write, tmp_path
):
    def vocabulary(template, row):
        folder = save_tokenizer(tmp_path / "t", byte_level(), chat_template=template)
        shutil.rmtree(tmp_path / "o", ignore_errors=True)
        cli("prepare", write("a.jsonl", [row]), "--output", tmp_path / "o", "--tokenizer", folder)
        return load_tokenizer(str(tmp_path / "o/tokenizer.json")).n_vocab

    plain = vocabulary("{{ raise_exception('No') }}", {"text": "a"})
    assert vocabulary(CHATML, {"messages": [ASKED, GOOD]}) == plain + 2


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": "Q", "output": "good", "history": [["q", "a"]]}, ["a", "good"]),
        ({"messages": [ASKED, GOOD | {"tool_calls": "[]"}], "tools": "[]"}, ["good"]),
        (PAIR | {"response": "good"}, ["good", "bad"]),
    ],
)
def test_every_answer_of_a_row_is_found(prepared, row, expected):
    assert answers(prepared([row])) == expected
