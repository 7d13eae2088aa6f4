"""The markers of a template, and the user's own, become special tokens."""

import pytest
import tokenizers

from gptmesh import InputError
from gptmesh.tokenizer import load_tokenizer
from gptmesh.tokenizer.builders import chars_tokenizer
from gptmesh.tokenizer.chat import ChatTemplate, with_chat_template, with_template_text
from gptmesh.tokenizer.new_tokens import missing_markers, with_new_tokens
from tests.chat_data import CHATML, turn

BYTES = load_tokenizer("bytes")
INST = (
    "{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content + eos_token }}"
    "{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}"
)


def added(tokenizer, before=BYTES):
    return [tokenizer.decode([i]) for i in range(before.n_vocab, tokenizer.n_vocab)]


@pytest.mark.parametrize(
    ("name", "markers", "closing"),
    [
        ("chat-templates/qwen3", "<|im_start|> <|im_end|>", "<|im_end|>"),
        ("chat-templates/gemma", "<start_of_turn> <end_of_turn>", "<end_of_turn>"),
        (
            "chat-templates/llama3_2",
            "<|start_header_id|> <|end_header_id|> <|eot_id|>",
            "<|eot_id|>",
        ),
        ("chat-templates/phi3_5", "<|system|> <|end|> <|user|> <|assistant|>", "<|end|>"),
        ("more-chat-templates/google-gemma-4-31B-it", "<|turn> <turn|>", "<turn|>"),
        (
            "more-chat-templates/mistralai-Mistral-Nemo-Instruct-2407",
            "[INST] [/INST]",
            "<|endoftext|>",
        ),
    ],
)
def test_a_published_templates_markers_are_added_once(name, markers, closing, test_data):
    template = (test_data / f"{name}.jinja").read_text("utf-8")
    tokenizer = with_new_tokens(BYTES, template, ["<|mine|>"])
    assert added(tokenizer) == [*markers.split(), "<|mine|>"]
    assert tokenizer.id_of(closing) in tokenizer.eos_ids
    again = with_new_tokens(tokenizer, template, ["<|mine|>"])
    assert (again.to_json(), again.settings) == (tokenizer.to_json(), tokenizer.settings)


@pytest.mark.parametrize("base", [BYTES, chars_tokenizer([CHATML, "Hi user"])])
def test_a_marker_is_one_token_from_the_template_and_text_in_a_document(base):
    tokenizer = with_new_tokens(base, CHATML, ())
    template, turns = ChatTemplate.of(tokenizer), [turn("user", "Hi")]
    theirs = tokenizers.Tokenizer.from_str(tokenizer.to_json()).encode(template.render(turns)).ids
    assert template.encode(turns) == theirs and len(theirs) == len("_user\nHi_\n")
    assert tokenizer.encode_to_arrays(["<|im_end|>"])[0].tolist() == base.encode("<|im_end|>")


def test_what_a_chat_model_knows_as_text_stays_text():
    chat_model = with_chat_template(BYTES, INST)
    assert missing_markers(chat_model) == []
    assert added(with_new_tokens(chat_model, INST + "<|more|>", ())) == ["<|more|>"]
    never_closes = with_template_text(BYTES, CHATML)
    assert missing_markers(never_closes) == ["<|im_start|>", "<|im_end|>"]
    assert added(with_new_tokens(never_closes, CHATML, ())) == ["<|im_start|>", "<|im_end|>"]


@pytest.mark.parametrize("name", ["a", " "])
def test_an_ordinary_token_cannot_become_special(name):
    with pytest.raises(InputError, match="is ordinary text"):
        with_new_tokens(BYTES, None, [name])
