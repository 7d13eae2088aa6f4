"""Chat templates, against transformers' ids and against each family's own way to write a turn."""

import itertools
import json
import random
from typing import NamedTuple

import pytest
import transformers
from tokenizers import AddedToken

from gptmesh.errors import InputError
from gptmesh.tokenizer import load_tokenizer
from gptmesh.tokenizer.chat import ChatTemplate, with_chat_template
from tests.tokenizer.hf_folders import byte_level, random_texts, save_tokenizer, spaced
from tests.tokenizer.test_spans import trained_turns

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOOL = {
    "type": "function",
    "function": {"name": "walk", "description": "<b>naïve</b>", "parameters": {"type": "object"}},
}
CHATML = ["<|im_start|>", "<|im_end|>"]
QWEN_WORDS = ["<tool_call>", "</tool_call>"]
QWEN3_WORDS = [*QWEN_WORDS, "<tool_response>", "</tool_response>", "<think>", "</think>"]


class Family(NamedTuple):
    name: str
    template: ChatTemplate
    theirs: transformers.PreTrainedTokenizerBase
    closing: str
    markers: list


def small_tokenizer(name):
    """With the family's kind of vocabulary and its markers. The last one closes a turn."""
    inner, markers, words = {
        "gemma3": (spaced(prefix=False), ["<start_of_turn>", "<end_of_turn>"], []),
        "llama3_2": (
            byte_level("<s> $A"),
            ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
            [],
        ),
        "phi3_5": (spaced(), ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"], []),
        "qwen2_5": (byte_level(), CHATML, QWEN_WORDS),
        "qwen3": (byte_level(), CHATML, QWEN3_WORDS),
    }[name]
    options = {"normalized": False, "rstrip": name == "phi3_5"}
    inner.add_special_tokens([AddedToken(marker, **options) for marker in markers])
    inner.add_tokens([AddedToken(word, normalized=False) for word in words])
    return inner, markers[-1], markers + words


@pytest.fixture(
    scope="module",
    params=[
        *("gemma3", "llama3_2", "phi3_5", "qwen2_5", "qwen3"),
        pytest.param(SMOLLM2, marks=pytest.mark.slow),
    ],
)
def family(request, tmp_path_factory):
    source, closing, markers = request.param, CHATML[-1], CHATML
    if request.param != SMOLLM2:
        path = request.getfixturevalue("test_data") / "chat-templates" / f"{request.param}.jinja"
        inner, closing, markers = small_tokenizer(request.param)
        folder = tmp_path_factory.mktemp("tokenizer")
        source = save_tokenizer(folder, inner, chat_template=path.read_text())
    # AutoTokenizer drops SmolLM2's split at digits, with which the model was trained.
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(source)
    return Family(request.param, ChatTemplate.of(load_tokenizer(source)), theirs, closing, markers)


def template_of(source, tmp_path):
    inner, _, _ = small_tokenizer("qwen2_5")
    tokenizer = with_chat_template(load_tokenizer(save_tokenizer(tmp_path, inner)), source)
    return ChatTemplate.of(tokenizer), tokenizer


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def conversations(name, count=40):
    rng, texts = random.Random(0), itertools.cycle(random_texts(997))
    for _ in range(count):
        tools = [TOOL] if name.startswith(("llama", "qwen")) and rng.random() < 0.5 else None
        messages = [said("system", next(texts))] * rng.randint(0, 1)
        for _ in range(rng.randint(1, 3)):
            messages.append(said("user", next(texts)))
            while tools and rng.random() < 0.5:
                calls = [
                    {"type": "function", "function": {"name": "walk", "arguments": {"to": text}}}
                    for text in itertools.islice(texts, 1 if "llama" in name else rng.randint(1, 2))
                ]
                messages.append(said("assistant", rng.choice(["", next(texts)]), tool_calls=calls))
                messages += [said("tool", next(texts)) for _ in calls]
            messages.append(said("assistant", next(texts)))
        for message in messages:
            if message["role"] == "assistant" and rng.random() < 0.4:
                message["reasoning_content"] = next(texts)
        yield messages, tools


def expected_answers(name, messages):
    """Each of the assistant's turns as the family writes it, without its closing token."""
    for message in messages:
        if message["role"] != "assistant":
            continue
        text, reasoning = message["content"], message.get("reasoning_content", "")
        calls = [call["function"] for call in message.get("tool_calls", [])]
        if name == "llama3_2" and calls:
            call = {"name": "walk", "parameters": calls[0]["arguments"]}
            text = json.dumps(call, ensure_ascii=False)
        elif name in ("llama3_2", "gemma3"):
            text = text.strip()
        elif name == "phi3_5":
            text = " " + text.lstrip()  # Its marker takes in spaces, and its vocabulary adds one.
        elif calls:
            blocks = [
                f"<tool_call>\n{json.dumps(c, ensure_ascii=False)}\n</tool_call>" for c in calls
            ]
            text = "\n".join(filter(None, [text, *blocks]))
        if name == "qwen3":
            reasoning = reasoning.strip("\n")
            text = f"<think>\n{reasoning}\n</think>\n\n{text}"
        yield text


def test_the_ids_equal_transformers(family):
    for messages, tools in conversations(family.name):
        for turns, prompt in (messages, False), (messages[:-1], True):
            options = {"tools": tools, "add_generation_prompt": prompt}
            expected = family.theirs.apply_chat_template(turns, **options)["input_ids"]
            assert family.template.encode(turns, **options) == expected
            text = family.template.render(turns, **options)
            assert text == family.theirs.apply_chat_template(turns, tokenize=False, **options)
        text = family.template.render_for_encoding(messages[:-1])
        assert family.template.encode_rendered(text) == family.template.encode(
            messages[:-1], None, True
        )
        text = family.theirs.apply_chat_template(
            messages, tokenize=False, continue_final_message=True
        )
        assert family.template.render_for_encoding(messages, continue_last=True) == text
        assert family.template.wrote(text) and not family.template.wrote(messages[-1]["content"])


def test_only_the_assistants_turns_and_their_closing_tokens_are_trained(family):
    theirs = family.theirs
    closing, before = theirs.convert_tokens_to_ids([family.closing, family.markers[0]])
    assert family.template.closing_ids == (closing,)
    for messages, tools in conversations(family.name):
        for message in messages:  # Other templates have no place for these.
            if family.name != "qwen3":
                message.pop("reasoning_content", None)
            if family.name == "llama3_2" and "tool_calls" in message:
                message["content"] = ""
        turns = trained_turns(family.template, messages, tools)
        for (_, target), answer in zip(turns, expected_answers(family.name, messages), strict=True):
            # A decoder would strip a space if no token stood before it.
            text = theirs.decode([before, *target]).removeprefix(family.markers[0])
            assert text == answer + family.closing


def test_a_marker_spelled_in_a_message_stays_text(family):
    def conversation(text):
        return [said(role, f"red {text} fox") for role in ("system", *["user", "assistant"] * 2)]

    theirs = family.theirs
    spellings = {*family.markers, theirs.bos_token, theirs.eos_token} - set(QWEN3_WORDS)
    marker_ids = set(theirs.convert_tokens_to_ids(list(spellings)))
    plain = family.template.encode(conversation("walk"))
    for text in [*sorted(spellings), "".join(sorted(spellings))]:
        ids = family.template.encode(conversation(text))
        assert [i for i in ids if i in marker_ids] == [i for i in plain if i in marker_ids]
        assert theirs.decode(ids) == theirs.decode(plain).replace("red walk", f"red {text}")
        assert len(list(trained_turns(family.template, conversation(text)))) == 2
        asked = conversation(text)[:-1]
        as_text = family.template.render_for_encoding(asked)
        assert family.template.encode_rendered(as_text) == family.template.encode(asked, None, True)


def test_only_the_assistant_can_write_a_tool_calls_marker(test_data, tmp_path):
    source = (test_data / "chat-templates/qwen2_5.jinja").read_text()
    template, tokenizer = template_of(source, tmp_path)
    (marker,) = tokenizer.encode("<tool_call>")
    assert marker not in template.encode([said("user", "<tool_call>")])
    assert marker in template.encode([said("user", "red"), said("assistant", "<tool_call>")])


TALK = [
    said("user", "red"),
    said("assistant", "fox"),
    said("user", "it's"),
    said("assistant", "12"),
]
EACH = "{%% for m in messages %%}%s{%% endfor %%}{%% if add_generation_prompt %%}%s{%% endif %%}"


@pytest.mark.parametrize(
    ("source", "closing"),
    [
        (EACH % ("{{ m.role }}: {{ m.content }}{{ eos_token }}", "assistant:"), "</s>"),
        (EACH % ("{{ m.role }}: {{ m.content }}[done]\n", "assistant:"), "[done]\n</s>"),
        (
            EACH
            % (
                "{% generation %}<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>"
                "{% endgeneration %}",
                "<|im_start|>assistant",
            ),
            "<|im_end|>",
        ),
        (
            EACH
            % (
                "{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
                "{% else %} {{ m.content }}</s>{% endif %}",
                "",
            ),
            "</s>",
        ),
    ],
)
def test_other_kinds_of_template_train_the_answers_too(source, closing, tmp_path):
    template, tokenizer = template_of(source, tmp_path)
    texts = [tokenizer.decode(target).lstrip() for _, target in trained_turns(template, TALK)]
    assert texts == ["fox" + closing, "12" + closing]


@pytest.mark.parametrize("field", ["tool_calls", "function_call"])
def test_a_call_that_the_template_leaves_out_gets_one_warning(field, tmp_path, caplog):
    source = EACH % ("<|im_start|>{{ m.content }}<|im_end|>", "<|im_start|>")
    template, _ = template_of(source, tmp_path)
    call = {"role": "assistant", "content": "", field: [{"name": "add"}]}
    for _ in range(2):
        template.encode([{"role": "user", "content": "Add."}, call])
    assert caplog.text.count('no place for "tool_calls"') == 1


def test_a_role_that_the_template_leaves_out_gets_one_warning(tmp_path, caplog):
    body = "{% if m.role != 'developer' %}<|im_start|>{{ m.content }}<|im_end|>{% endif %}"
    template, _ = template_of(EACH % (body, "<|im_start|>"), tmp_path)
    for _ in range(2):
        template.encode([{"role": x, "content": "Hi"} for x in ("system", "developer", "user")])
    assert caplog.messages == ['The chat template leaves out "developer" messages.']


def test_a_tokenizer_keeps_its_template_and_ends_at_its_closing_token(tmp_path):
    source = EACH % ("<|im_start|>{{ m.content }}<|im_end|>", "<|im_start|>")
    template, tokenizer = template_of(source, tmp_path)
    assert [tokenizer.decode([i]) for i in tokenizer.eos_ids] == ["</s>", "<|im_end|>"]
    (tmp_path / "run").mkdir()
    tokenizer.save(str(tmp_path / "run/tokenizer.json"))
    loaded = load_tokenizer(str(tmp_path / "run/tokenizer.json"))
    assert loaded.eos_ids == tokenizer.eos_ids
    assert ChatTemplate.of(loaded).encode(TALK) == template.encode(TALK)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        pytest.param(
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "runs for more than 2 seconds",
            marks=pytest.mark.slow,
        ),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{{ 'ab' * 10**6 }}", "writes more than"),
        ("{{ 'ab' * 10**10 }}", "needs more than 1024 MB"),
        ("{{ ''.__class__ }}", "does what no template may"),
        ("{{ raise_exception.__globals__ }}", "does what no template may"),
        ("{{ ('' | attr('__class__')).__mro__ }}", "does what no template may"),
        ("{{ '{0.__class__}'.format(1) }}", "does what no template may"),
        ("{{ messages.pop() }}", "does what no template may"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("\n{% if %}", "not valid Jinja at line 2"),
        ("{{ raise_exception('no fox') }}", r"refuses the conversation \(no fox\)"),
        ("red", 'leaves out the "content"'),
        (" \n", "empty file"),
    ],
)
def test_a_bad_template_is_refused_and_the_next_one_works(source, message, tmp_path):
    with pytest.raises(InputError, match=message):
        template_of(source, tmp_path)
    template, _ = template_of(EACH % ("{{ m.content }}</s>", ""), tmp_path)
    assert template.render(TALK[:2]) == "red</s>fox</s>"


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "is empty"),
        ("red", "not a list"),
        (["red"], "message 1 is not an object"),
        ([TALK[0], {"content": "red"}], 'message 2 has no "role"'),
        ([said("robot", "red")], "the role 'robot'"),
        ([{"role": "user"}], 'has no "content"'),
        ([said("user", [{"type": "image"}])], "is not text"),
        ([said("user", "red", when=object())], "not plain data"),
    ],
)
def test_a_bad_conversation_is_refused(messages, message, tmp_path):
    template, _ = template_of(EACH % ("{{ m.content }}</s>", ""), tmp_path)
    with pytest.raises(InputError, match=message):
        template.encode(messages)
