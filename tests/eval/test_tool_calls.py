"""Tool calls as each published template writes them, rendered by transformers."""

import os

import pytest
import tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from gptmesh.eval.reasoning import after_reasoning
from gptmesh.eval.tool_calls import Call, CallMatcher
from gptmesh.tokenizer import Tokenizer, load_tokenizer
from gptmesh.tokenizer.chat import with_template_text
from tests.chat_data import turn

ARGUMENTS = {"name": "n, two  spaces", "n": 2, "city": 'Zoë\'s "x"', "o": {"z": True, "n": [1, 2]}}
REORDERED = {"o": {"n": [1, 2], "z": True}, "city": 'Zoë\'s "x"', "n": 2, "name": "n, two  spaces"}
WRONG = [
    ARGUMENTS | {"n": 22},
    ARGUMENTS | {"more": 1},
    ARGUMENTS | {"name": "n,two spaces"},
    ARGUMENTS | {"name": ARGUMENTS["city"], "city": ARGUMENTS["name"]},
    ARGUMENTS | {"o": {"z": 1, "n": [1, 2]}},
    ARGUMENTS | {"o": {"z": True, "n": [2, 1]}},
    {"n": 2},
]
# Each with its end tokens, of which the first ends a call.
TEMPLATES = {
    "chat-templates/llama3_2": ["<|eot_id|>"],
    "chat-templates/qwen3": ["<|im_end|>"],
    "more-chat-templates/CohereForAI-c4ai-command-r7b-12-2024-tool_use": ["<|END_OF_TURN_TOKEN|>"],
    "more-chat-templates/GLM-4.6": ["<|observation|>", "<|user|>"],
    "more-chat-templates/Qwen3.5-4B": ["<|im_end|>"],
    "more-chat-templates/google-gemma-4-31B-it": ["<|tool_response>", "<turn|>"],
    "more-chat-templates/ibm-granite-granite-4.1": ["<|end_of_text|>"],
    "more-chat-templates/mistralai-Ministral-3-14B-Reasoning-2512": ["</s>"],
    "more-chat-templates/mistralai-Mistral-Nemo-Instruct-2407": ["</s>"],
}


def matcher_of(source, markers):
    inner = tokenizers.Tokenizer.from_str(load_tokenizer("bytes").to_json())
    inner.add_special_tokens(markers)
    tokenizer = Tokenizer.from_json(inner.to_str(), inner.token_to_id(markers[-1]))
    tokenizer = tokenizer.with_settings(eos_ids=tokenizer.end_ids(*map(inner.token_to_id, markers)))
    return CallMatcher(with_template_text(tokenizer, source))


@pytest.mark.parametrize("name", TEMPLATES)
def test_calls_are_judged_in_each_templates_format(name, test_data):
    source, markers = (test_data / f"{name}.jinja").read_text("utf-8"), TEMPLATES[name]
    matches = matcher_of(source, markers).matches
    schema = {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}
    variables = {"chat_template": source, "bos_token": "", "eos_token": markers[-1]}

    def rendered(*turns):
        given = [turn("user", "Q"), *turns]
        tools = [{"type": "function", "function": schema}]
        return render_jinja_template([given], tools, add_generation_prompt=not turns, **variables)

    def written(*calls):
        entries = [{"id": "abcdefghi", "type": "function", "function": x._asdict()} for x in calls]
        [prompt], [text] = (
            rendered()[0],
            rendered(turn("assistant", "") | {"tool_calls": entries})[0],
        )
        start = len(os.path.commonprefix([prompt, text]))  # noqa: RUF071
        start -= 2 * text[:start].endswith("<|")  # Gemma's prompt goes on with another marker.
        return after_reasoning(text[start:].partition(markers[0])[0])

    call, other = Call("find", ARGUMENTS), Call("stop", {})
    assert matches(written(call), [call]) and matches(written(other), [other])
    assert matches("Let me see.\n" + written(Call("find", REORDERED)), [call])
    assert not any(matches(written(Call("find", x)), [call]) for x in WRONG)
    assert not matches(written(Call("finder", ARGUMENTS)), [call])
    assert not matches("find", [call]) and not matches(written(call), "No need.")
    assert matches('{"name": "Bob"}', "No need.") and matches(written(call), written(call))
    if "llama" not in name:  # It takes one call a turn.
        assert matches(written(Call("find", REORDERED), other), [call, other])
        assert not matches(written(call, other), [call])
        assert not matches(written(call), [call, other])


def test_a_template_that_sorts_keys_does_not_ask_the_answer_to(test_data):
    name = "more-chat-templates/google-gemma-4-31B-it"
    matcher = matcher_of((test_data / f"{name}.jinja").read_text("utf-8"), TEMPLATES[name])
    call = Call("f", {"a": 1, "b": {"a": "b", "c": 2}})
    assert matcher.matches('<|tool_call>call:f{b:{c:2, a:<|"|>b<|"|>}, a:1}<tool_call|>', [call])
    assert not matcher.matches('<|tool_call>call:f{b:{c:1,a:<|"|>b<|"|>},a:2}<tool_call|>', [call])


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>{"arguments":{"b":true,"a":2.0},"name":"m.f"}</tool_call>',
        r'{"function": {"name": "m.f", "arguments": "{\"a\": 2, \"b\": true}"}}',
        "<|tool_call_start|>[m.f(b=True, a=2)]<|tool_call_end|>",
        "[m.f(a=2, b=true)]",
    ],
)
def test_json_and_python_are_read_with_no_template(text):
    matches = CallMatcher(None).matches
    assert matches(text, [Call("m.f", {"a": 2, "b": True})])
    assert matches(text, '{"name": "m.f", "parameters": {"a": 2, "b": true}}')
    assert not matches(text, [Call("m.f", {"a": 2, "b": 1})]) and not matches(text, "Hello")


def test_a_format_that_cannot_be_read_is_warned_of_once(caplog):
    matches = CallMatcher(None).matches
    assert not matches("Hello", [Call("find", {})]) and not caplog.messages
    assert not any(matches("CALL find WITH nothing", [Call("find", {})]) for _ in range(2))
    [message] = caplog.messages
    assert "names the tool 'find'" in message
