"""Each trained turn follows the ids that `chat` sends, holds the whole turn, and then ends."""

import collections
import importlib.util
import itertools
import json
import random
import re
from pathlib import Path

import pytest
import transformers
from tokenizers import AddedToken

from gptmesh.errors import InputError
from gptmesh.sampling.prompts import chat_prompt
from gptmesh.tokenizer import jinja_sandbox, load_tokenizer, spans
from gptmesh.tokenizer.chat import ChatTemplate, Conversation
from gptmesh.tokenizer.messages import normalized
from tests.chat_data import CHATML, turn
from tests.tokenizer.hf_folders import byte_level, random_texts, save_tokenizer, spaced, write_files

MARKER = re.compile(r"<[|｜][^\s<>'\"]*>|<\w+\|>|<\w+_of_turn>|</?think>|\[/?[A-Z_]{4,}\]")
SCHEMA = {"type": "object", "properties": {"to": {"type": "string", "description": "Where"}}}
TOOLS = [
    {"type": "function", "function": {"name": "walk", "description": "Go", "parameters": SCHEMA}}
]
R1, GLM = "deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "GLM-4.6"
R7B, NEMO = "CohereForAI-c4ai-command-r7b-12-2024-tool_use", "mistralai-Mistral-Nemo-Instruct-2407"
SMOLLM3, MINISTRAL = "HuggingFaceTB-SmolLM3-3B", "mistralai-Ministral-3-14B-Reasoning-2512"
NO_CALLS, NO_TEXT = "leaves out the tool calls", "leaves out the text"
# The tokens that end its turns, and what it cannot hold.
PUBLISHED = {
    "gemma": (["<end_of_turn>"], {NO_CALLS, "refuses"}),
    "gemma3": (["<end_of_turn>"], {NO_CALLS, "refuses"}),
    "lfm2": (["<|im_end|>"], {NO_CALLS}),
    "llama3": (["<|eot_id|>"], {NO_CALLS}),
    "llama3_2": (["<|eot_id|>"], {NO_TEXT}),
    "phi3": (["<|end|>"], {NO_CALLS}),
    "phi3_5": (["<|end|>"], {NO_CALLS}),
    "qwen2_5": (["<|im_end|>"], set()),
    "qwen3": (["<|im_end|>"], set()),
    "qwen3_instruct_2507": (["<|im_end|>"], set()),
    R7B: (["<|END_OF_TURN_TOKEN|>"], {NO_TEXT}),
    GLM: (["<|user|>", "<|observation|>"], set()),
    SMOLLM3: (["<|im_end|>"], {NO_CALLS}),
    "LFM2.5-Instruct": (["<|im_end|>"], {NO_CALLS}),
    "Qwen3.5-4B": (["<|im_end|>"], set()),
    R1: (["<｜end▁of▁sentence｜>"], {NO_CALLS}),
    "google-gemma-4-31B-it": (["<turn|>"], set()),
    "ibm-granite-granite-4.1": (["<|end_of_text|>"], set()),
    MINISTRAL: (["</s>"], set()),
    NEMO: (["</s>"], {NO_TEXT}),
}


def folder_for(source, folder, kind=byte_level):
    """A base model's tokenizer: it has the template's markers, and declares none as an end."""
    inner = kind()
    markers = sorted(set(MARKER.findall(source)))
    inner.add_special_tokens([AddedToken(marker, normalized=False) for marker in markers])
    return save_tokenizer(folder, inner, chat_template=source)


@pytest.fixture
def published(test_data, tmp_path):
    def load(name, kind=byte_level):
        [path] = test_data.glob(f"*templates/{name}.jinja")
        return load_tokenizer(folder_for(path.read_text("utf-8"), tmp_path, kind))

    return load


def conversations(count, seed=0):
    """Every text has a word of its own, such as w12w."""
    rng, fillers = random.Random(seed), itertools.cycle(random_texts(499, seed))
    texts = (
        f"{rng.choice(['', '', ' ', chr(10)])}w{i}w {next(fillers)}" for i in itertools.count()
    )
    for _ in range(count):
        calls, reasons = rng.random() < 0.3, rng.random() < 0.4
        messages = [turn("system", next(texts))] * rng.randint(0, 1)
        for _ in range(rng.choice([1, 2, 3, 10])):
            messages.append(turn("user", next(texts)))
            while calls and rng.random() < 0.4:
                function = {"name": "walk", "arguments": {"to": next(texts)}}
                call = {"id": f"{len(messages):09}", "type": "function", "function": function}
                said = turn("assistant", next(texts) if rng.random() < 0.1 else "")
                result = turn("tool", next(texts)) | {"tool_call_id": call["id"], "name": "walk"}
                messages += [said | {"tool_calls": [call]}, result]
            messages.append(turn("assistant", next(texts)))
        for message in messages:
            if message["role"] == "assistant" and reasons and rng.random() < 0.6:
                if rng.random() < 0.5 or "tool_calls" in message:
                    message["reasoning_content"] = next(texts)
                else:
                    message["content"] = f"<think>{next(texts)}</think>{message['content']}"
        thinks = True if reasons else rng.choice([None, False, True])
        variables = {} if thinks is None else {"enable_thinking": thinks}
        yield messages, TOOLS if calls else None, variables


def trained_turns(template, messages, tools=None, variables=None):
    """The ids before each trained run of tokens, and the run's."""
    indices = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    [records] = template.encode_for_training(
        [Conversation(normalized(messages), indices, tools, variables)]
    )
    for record in records:
        ids, start = [max(token, ~token) for token in record.tolist()], 0
        for is_trained, run in itertools.groupby(record >= 0):
            start, end = start, start + len(list(run))
            if is_trained:
                yield ids[:start], ids[start:end]
            start = end


def targets(tokenizer, messages, tools=None, **variables):
    turns = trained_turns(ChatTemplate.of(tokenizer), messages, tools, variables)
    return [tokenizer.decode(target) for _, target in turns]


def check(tokenizer, count):
    """Gives the tokens that ended turns, and counts the conversations by their outcome."""
    template, ends, outcomes = ChatTemplate.of(tokenizer), set(), collections.Counter()
    for messages, tools, variables in conversations(count):
        try:
            turns = list(trained_turns(template, messages, tools, variables))
        except InputError as error:
            outcomes[re.match(r"the chat template (leaves .*?(?= of)|\w+)", str(error))[1]] += 1
            continue
        answers = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        for i, (before, target) in zip(answers, turns, strict=True):
            sent, _ = chat_prompt(template, messages[:i], tools, 10**6, 1, variables)
            assert before == list(sent.ids)
            assert target[-1] in {*sent.end_ids, *tokenizer.eos_ids}
            assert {*sent.end_ids, *tokenizer.eos_ids}.isdisjoint(target[:-1])
            own = re.findall(r"w\d+w", json.dumps(messages[i]))
            assert sorted(re.findall(r"w\d+w", tokenizer.decode(target))) == sorted(own)
            ends.add(tokenizer.decode(target[-1:]))
        outcomes["trained"] += 1
    return ends, outcomes


def test_every_published_template_is_listed(test_data):
    assert {path.stem for path in test_data.glob("*templates/*.jinja")} == PUBLISHED.keys()


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_turn_is_trained_whole_behind_the_ids_that_chat_sends(published, name):
    kind = spaced if name in ("phi3_5", "gemma3", NEMO) else byte_level
    ends, outcomes = check(published(name, kind), 30)
    assert sorted(ends) == sorted(PUBLISHED[name][0])
    assert outcomes.keys() - {"trained"} <= PUBLISHED[name][1] and outcomes["trained"] >= 8


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_prompts_are_transformers_own(published, tmp_path, name):
    assert_prompts_are_transformers(published(name), tmp_path)


@pytest.mark.parametrize(
    ("name", "declared", "trained", "unfit"),
    [
        ("gemma4", ["</s>", "<turn|>", "<|tool_response>"], {"<turn|>", "<|tool_response>"}, set()),
        ("lfm3", ["<|im_end|>"], {"<|im_end|>"}, set()),
        ("olmo3_instruct", ["<|im_end|>", "</s>"], {"</s>"}, set()),
        ("phi4_mini", ["<|end|>", "</s>"], {"<|end|>"}, {NO_CALLS}),
        ("qwen3_5_nothink", ["</s>"], {"<|im_end|>"}, set()),
    ],
)
def test_a_small_models_template_works_with_the_ends_that_it_declares(
    name, declared, trained, unfit, tmp_path
):
    """TRL's package has a copy of each. "</s>" stands for the model's end-of-text token."""
    path = Path(importlib.util.find_spec("trl").origin).parent / f"chat_templates/{name}.jinja"
    base = load_tokenizer(folder_for(path.read_text("utf-8"), tmp_path))
    ends = {"eos_token_id": [*map(base.id_of, declared)]}
    tokenizer = load_tokenizer(write_files(tmp_path, {"generation_config.json": ends}))
    found, outcomes = check(tokenizer, 30)
    assert (found, outcomes.keys() - {"trained"}) == (trained, unfit)
    assert_prompts_are_transformers(tokenizer, tmp_path)


def assert_prompts_are_transformers(tokenizer, folder):
    template = ChatTemplate.of(tokenizer)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    messages = [turn(role, f"red {i}") for i, role in enumerate(["user", "assistant"] * 3)]
    for i, (before, _) in enumerate(trained_turns(template, messages)):
        asked = theirs.apply_chat_template(messages[: 2 * i + 1], add_generation_prompt=True)
        assert before == asked["input_ids"]


ASKED = turn("user", "Seven and five?")
INLINE = turn("assistant", "<think>Carry the one.</think>12")
APART = turn("assistant", "12") | {"reasoning_content": "Carry the one."}


@pytest.mark.parametrize(
    ("name", "answer", "target"),
    [
        (R1, INLINE, "Carry the one.</think>12<｜end▁of▁sentence｜>"),
        (R1, APART, "Carry the one.\n</think>\n\n12<｜end▁of▁sentence｜>"),
        (R1, turn("assistant", "12"), "\n</think>\n\n12<｜end▁of▁sentence｜>"),
        ("qwen2_5", APART, "<think>\nCarry the one.\n</think>\n\n12<|im_end|>"),
        ("qwen3", INLINE, "<think>\nCarry the one.\n</think>\n\n12<|im_end|>"),
        ("Qwen3.5-4B", APART, "Carry the one.\n</think>\n\n12<|im_end|>"),
        (GLM, APART, "\n<think>Carry the one.</think>\n12<|user|>"),
        (MINISTRAL, APART, "[THINK]Carry the one.[/THINK]12</s>"),
        (MINISTRAL, INLINE, "[THINK]Carry the one.[/THINK]12</s>"),
        ("qwen2_5", APART | INLINE, "<think>\nCarry the one.\n</think>\n\n12<|im_end|>"),
        (NEMO, turn("assistant", "12"), "12</s>"),
        (R7B, turn("assistant", "12"), "<|START_RESPONSE|>12<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"),
    ],
)
def test_every_answer_has_its_reasoning_and_its_end(published, name, answer, target):
    messages = [turn("system", "Be brief."), ASKED, answer, ASKED | {"id": 2}, answer]
    assert targets(published(name), messages) == [target] * 2


def test_reasoning_is_refused_where_the_prompt_has_closed_it(published):
    tokenizer = published("qwen3")
    with pytest.raises(InputError, match=r"turns reasoning off, but message 2.*enable_thinking"):
        targets(tokenizer, [ASKED, APART], enable_thinking=False)
    assert targets(tokenizer, [ASKED, turn("assistant", "12")], enable_thinking=False) == [
        "12<|im_end|>"
    ]


@pytest.mark.parametrize(
    ("name", "own", "frame"),
    [(SMOLLM3, "<think>", "<|im_start|>"), (MINISTRAL, "[THINK]", "[INST]")],
)
def test_the_assistant_writes_any_token_but_those_that_frame_turns(published, name, own, frame):
    tokenizer = published(name)
    text = f"{own} <end_of_turn> {frame} </s>"  # The template never mentions the second.
    messages = [turn("user", text), turn("assistant", text)]
    [(before, target)] = trained_turns(ChatTemplate.of(tokenizer), messages)
    [(plain, _)] = trained_turns(ChatTemplate.of(tokenizer), [ASKED, messages[1]])
    added = tokenizer.added_tokens()
    assert [added[i].content for i in target[:-1] if i in added] == [own, "<end_of_turn>"]
    assert [i for i in before if i in added] == [i for i in plain if i in added]


ARGUMENTS = {"to": 'the "sea"'}


@pytest.mark.parametrize(
    "call",
    [
        {
            "tool_calls": [
                {"type": "function", "function": {"name": "walk", "arguments": ARGUMENTS}}
            ]
        },
        {"tool_calls": [{"name": "walk", "arguments": json.dumps(ARGUMENTS)}]},
        {
            "tool_calls": [
                {"function": {"name": "walk", "arguments": json.dumps(json.dumps(ARGUMENTS))}}
            ]
        },
        {"function_call": {"name": "walk", "arguments": json.dumps(ARGUMENTS)}},
    ],
    ids=["usual", "flat", "twice", "older"],
)
def test_a_call_is_trained_with_its_arguments_encoded_once_or_refused(published, call):
    messages = [ASKED, turn("assistant", None) | call]
    for name in (R1, "qwen2_5"):
        [target] = targets(published(name), messages)
        assert "walk" in target and json.dumps(ARGUMENTS) in target
    with pytest.raises(InputError, match="leaves out the tool calls of message 2"):
        targets(published("llama3"), messages)


def test_another_roles_text_inside_a_turn_is_refused(tmp_path):
    quoting = CHATML.replace("{{ m.content }}", "{{ m.content }}{{ messages[0].content[:99] }}")
    with pytest.raises(InputError, match="another role's text into message 2"):
        targets(load_tokenizer(folder_for(quoting, tmp_path)), [ASKED, INLINE])
    echo = turn("assistant", ASKED["content"])
    assert targets(load_tokenizer(folder_for(CHATML, tmp_path)), [ASKED, echo]) == [
        "Seven and five?<|im_end|>"
    ]


INST = (
    "{% for m in messages %}{% if m.role == 'user' %}[Inst] {{ m.content }} [/Inst]"
    "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
)


@pytest.mark.parametrize("source", [INST, CHATML], ids=["inst", "chatml"])
def test_the_work_grows_in_proportion_to_the_turns(source):
    template, sizes = jinja_sandbox._environment().from_string(source), []

    def render(messages, prompted):
        sizes.append(len(messages))
        return template.render(messages=messages, add_generation_prompt=prompted)

    def rendered(n_turns):
        messages, settings = (
            [ASKED, INLINE] * (n_turns // 2),
            (["</s>", "<|im_end|>"], "", "", "<think>", "</think>", 0),
        )
        sizes.clear()
        assert len(spans.cut_into_examples(render, messages, range(1, n_turns, 2), settings)) == 1
        return sum(sizes)

    assert rendered(1000) < 11 * rendered(100)


@pytest.mark.parametrize("kind", [byte_level, spaced])
@pytest.mark.parametrize(
    "source",
    [
        INST,
        INST.replace("[/Inst]", "[/Inst] ").replace(" {{ m.content }}</s>", "{{ m.content }}</s>"),
        INST.replace("[Inst]", "[Round {{ loop.index }}]"),
        INST.replace("</s>", "\n"),
    ],
    ids=["plain", "a space ends the prompt", "counts its turns", "no end token"],
)
def test_templates_without_markers_follow_the_same_rule(tmp_path, source, kind):
    ends, outcomes = check(load_tokenizer(folder_for(source, tmp_path, kind)), 12)
    assert ends == {"</s>"} and outcomes.keys() <= {"trained", NO_CALLS} and outcomes["trained"]
