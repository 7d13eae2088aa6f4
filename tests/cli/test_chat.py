"""`chat`, `predict --chat` and `model.chat`, against transformers' greedy answers."""

import contextlib
import io
import json
import os
import pty
import signal
import subprocess
from types import SimpleNamespace

import pytest
import torch
import transformers

import gptmesh
from gptmesh.errors import InputError
from gptmesh.language_model import LanguageModel
from tests.chat_data import CHATML, save_chat_model, turn, write_rows
from tests.helpers import command
from tests.processes import in_private_network

pytestmark = pytest.mark.usefixtures("uncompiled")

CONTEXT = 256
GREEDY = ("--temperature", 0, "--max-tokens", 6)
QUESTIONS = ["Where did the cat sit?", "And the café?", "Why"]
SYSTEM = turn("system", "Be brief.")


class Theirs:
    def __init__(self, source):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)

    def tokens(self, messages, max_tokens=6, **options):
        prompt = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", **options
        )
        whole = self.model.generate(**prompt, max_new_tokens=max_tokens, do_sample=False)[0]
        new = whole[prompt.input_ids.shape[1] :].tolist()
        return [token for token in new if token != self.tokenizer.eos_token_id]

    def answer(self, messages, max_tokens=6, **options):
        return self.tokenizer.decode(self.tokens(messages, max_tokens, **options))

    def converse(self, questions, messages=(), max_tokens=6):
        messages = list(messages)
        for question in questions:
            messages.append(turn("user", question))
            messages.append(turn("assistant", self.answer(messages, max_tokens)))
        return messages


def printed(messages):
    return "".join(m["content"] + "\n" for m in messages if m["role"] == "assistant")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory, uncompiled):
    folder = save_chat_model(tmp_path_factory.mktemp("chat"), max_position_embeddings=CONTEXT)
    with contextlib.closing(gptmesh.load(folder)) as model:
        yield SimpleNamespace(folder=folder, ours=model, theirs=Theirs(folder))


@pytest.fixture
def talk(tiny, cli, monkeypatch):
    """Runs a command on the model that is loaded already, with bytes as its input."""
    monkeypatch.setattr(LanguageModel, "of", lambda *_: tiny.ours)
    monkeypatch.setattr(tiny.ours, "close", lambda: None)

    def run(name, *arguments, typed=b""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed), "utf-8", newline="\n"))
        return cli(name, tiny.folder, *GREEDY, *arguments)

    return run


def test_model_chat_answers_as_transformers_does(tiny):
    messages, pieces = [SYSTEM], []
    for question in QUESTIONS:
        messages.append(turn("user", question))
        answer = tiny.ours.chat(
            messages, max_tokens=6, temperature=0, on_text=lambda _, piece: pieces.append(piece)
        )
        assert answer.tokens == tiny.theirs.tokens(messages)
        messages.append(turn("assistant", answer.text))
    assert "".join(pieces) == "".join(message["content"] for message in messages[2::2])
    assert tiny.ours.chat("Why", max_tokens=0).prompt == (
        "<|im_start|>user\nWhy<|im_end|>\n<|im_start|>assistant\n"
    )
    with pytest.raises(InputError, match="ends with the assistant's message"):
        tiny.ours.chat(messages)


def test_piped_lines_are_the_turns_of_one_conversation(tiny, talk):
    typed = "\r\n\r\n".join(QUESTIONS).encode("utf-8-sig")
    status, output, _ = talk("chat", "--system", SYSTEM["content"], typed=typed)
    assert (status, output) == (0, printed(tiny.theirs.converse(QUESTIONS, [SYSTEM])))


def test_a_conversation_that_outgrows_the_context_keeps_its_system_message(tiny, talk):
    questions = ["a cat " * 25, "So?", "Why", "No"]
    typed = "\n".join(questions).encode()
    _, output, messages = talk("chat", "--system", SYSTEM["content"], typed=typed)
    whole = tiny.theirs.converse(questions[:2], [SYSTEM])
    shortened = tiny.theirs.converse(questions[2:], [SYSTEM, *whole[3:]])
    assert output == printed(whole[:3] + shortened)
    assert messages.count("its 2 oldest messages are left out") == 1


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        (b"a" * CONTEXT, "leaves no room in the context of 256"),
        ("café".encode("latin-1"), "not UTF-8"),
        ("cat".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_a_line_that_cannot_be_answered_is_refused(typed, message, talk):
    status, output, error = talk("chat", typed=typed)
    assert (status, output) == (2, "") and message in error


def test_predict_answers_prompts_and_the_messages_of_a_file(tiny, talk, tmp_path):
    longer = [turn("user", "a"), turn("assistant", "b"), turn("user", "c")]
    own_system = [turn("system", "Sing."), turn("user", "d")]
    rows = [{"messages": longer}, {"messages": own_system}, {"prompt": "e"}, {"prompt": longer}]
    file = write_rows(tmp_path / "prompts.jsonl", rows)
    arguments = "--chat", "--system", SYSTEM["content"], "--prompt", "Why", "--prompt-file", file
    asked = [[turn("user", "Why")], longer, own_system, [turn("user", "e")], longer]
    expected = [tiny.theirs.answer(x if x is own_system else [SYSTEM, *x]) for x in asked]
    assert talk("predict", *arguments)[1] == "\n\n".join(expected) + "\n"
    lines = talk("predict", *arguments, "--json")[1].splitlines()
    assert [json.loads(line)["text"] for line in lines] == expected


@pytest.mark.parametrize(
    ("messages", "flags", "message"),
    [
        ([turn("user", "a")], ["--system", "b", "--prompt", "c"], "Add --chat"),
        ([turn("robot", "a")], [], "line 1: in \"messages\", message 1 has the role 'robot'"),
        ([turn("assistant", "a")], [], 'line 1: "messages" is not a list of messages, or is empty'),
    ],
)
def test_a_bad_prompt_file_is_named_with_its_line(messages, flags, message, talk, tmp_path):
    file = write_rows(tmp_path / "prompts.jsonl", [{"messages": messages}])
    status, _, error = talk("predict", "--prompt-file", file, *flags)
    assert status == 2 and message in error


def test_an_answer_ends_at_a_closing_token_that_is_none_of_the_models_end_tokens(tiny, tmp_path):
    free = tiny.theirs.tokens([turn("user", "Why")])
    closing = tiny.theirs.tokenizer.convert_tokens_to_ids("<|im_end|>")
    model = Theirs(tiny.folder).model
    table = model.lm_head.weight.data = model.lm_head.weight.data.clone()
    table[closing] = table[free[-1]] * 1.01
    model.config.tie_word_embeddings = False
    model.config.eos_token_id = model.generation_config.eos_token_id = 256
    save_chat_model(tmp_path)
    model.save_pretrained(tmp_path)
    with contextlib.closing(gptmesh.load(tmp_path)) as ours:
        assert closing not in ours.tokenizer.eos_ids
        answer = ours.chat("Why", max_tokens=20, temperature=0)
    assert answer.tokens == free[: free.index(free[-1])]
    assert answer.text == tiny.theirs.tokenizer.decode(answer.tokens)


def test_a_template_can_be_given_to_a_model_that_has_none(tiny, tmp_path, cli):
    folder = save_chat_model(tmp_path / "base")
    (tmp_path / "base/tokenizer_config.json").write_text("{}")
    status, _, error = cli("chat", folder)
    assert status == 2 and "--set chat_template=FILE" in error
    (tmp_path / "own.jinja").write_text("Hello. " + CHATML, "utf-8-sig")
    with contextlib.closing(gptmesh.load(folder, chat_template=tmp_path / "own.jinja")) as model:
        assert model.chat_template.render([turn("user", "a")]).startswith("Hello. <|im_start|>")


@pytest.mark.slow
def test_in_a_terminal_ctrl_c_ends_an_answer_and_ctrl_d_the_chat(tmp_path):
    folder = save_chat_model(tmp_path, max_position_embeddings=2**16)
    arguments = command("chat", folder, "--temperature", 0, "--max-tokens", 60_000)
    keyboard, terminal = pty.openpty()
    streams = {"stdin": terminal, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # A shell makes its background jobs, as this test may be, ignore Ctrl-C.
    streams["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(arguments, bufsize=0, **streams) as chat, contextlib.ExitStack() as stack:
        stack.callback(chat.kill)
        os.write(keyboard, b"Why\n")
        assert chat.stdout.read(1)
        chat.send_signal(signal.SIGINT)
        os.write(keyboard, b"\xff\n\x04")
        output, messages = chat.communicate(timeout=120)
    assert chat.returncode == 0 and output.endswith(b"\n")
    assert b"not UTF-8" in messages and b"cut off" not in messages and len(output) < 30_000


@pytest.mark.slow
def test_several_processes_hold_the_same_conversation(tiny):
    mesh = "--set", "mesh_shape=x:2", "--set", "layout=heads:x"
    launch = command("launch", "--processes", 2, "chat", tiny.folder, *GREEDY, *mesh)
    result = subprocess.run(
        in_private_network(launch), input="\n".join(QUESTIONS).encode(), capture_output=True
    )
    assert result.stdout.decode() == printed(tiny.theirs.converse(QUESTIONS)), result.stderr


@pytest.mark.release
def test_smollm2_answers_as_in_transformers_and_stops_by_itself(cli, monkeypatch):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    questions = ["What is the capital of France?", "And what is the capital of Italy?"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(questions)))
    _, output, messages = cli("chat", name, "--temperature", 0, "--max-tokens", 40)
    assert output == printed(Theirs(name).converse(questions, max_tokens=40))
    assert "Paris" in output and "Rome" in output and "cut off" not in messages
