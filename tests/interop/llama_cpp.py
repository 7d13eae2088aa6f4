"""llama.cpp's programs, as the judge of a GGUF file."""

import contextlib
import http.client
import json
import re
import shutil
import socket
import subprocess
import time

import numpy as np
import pytest

# Left to itself, it rounds keys and values to 16 bits.
EXACT = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1, "--no-warmup", "-fit", "off")


def require(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not on the PATH")


def run(program, model, *options):
    require(program)
    command = [program, "-m", *map(str, (model, *options))]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=300)
    output, log = (x.decode(errors="replace") for x in (done.stdout, done.stderr))
    assert done.returncode == 0, log[-2000:]
    return output, log


def run_until_it_prints(ending, *command):
    """llama.cpp prints from a thread that it does not wait for, so a busy machine loses the end."""
    for _ in range(10):
        output, log = run(*command)
        if ending in output + log:
            return output, log
    pytest.fail(f"{ending!r} was never printed: {log[-2000:]}")


def token_ids(model, text):
    return json.loads(run("llama-tokenize", model, "--ids", "--no-escape", "-p", text)[0])


def knows_architecture(model):
    require("llama-tokenize")
    command = "llama-tokenize", "-m", model, "-p", "a"
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=300)
    return b"unknown model architecture" not in done.stderr


def last_logits(model, text, context=256):
    """The ids of the text, and the logits that follow it."""
    folder = model.with_suffix(".logits")
    saving = "--save-logits", "--logits-output-dir", folder, "--tensor-filter", "none"
    run("llama-debug", model, "-p", text, "-c", context, *saving, *EXACT)
    stem = folder / f"llamacpp-{model.stem}"
    return np.fromfile(f"{stem}-tokens.bin", np.int32), np.fromfile(f"{stem}.bin", np.float32)


def greedy_text(model, text, count, *options):
    sampling = "-n", count, "--temp", 0, "--no-display-prompt", "-c", 256
    command = "llama-completion", model, "-p", text, *sampling, *EXACT, *options
    output, _ = run_until_it_prints("sampling time", *command)
    return output.removesuffix("\n\n").removesuffix(" [end of text]\n")


def perplexity(model, text_file, context):
    command = "llama-perplexity", model, "-f", text_file, "-c", context, "-b", context, *EXACT
    texts = run_until_it_prints("PPL = ", *command)
    return float(re.search(r"PPL = ([\d.]+)", "".join(texts))[1])


def chat_ids(model, question):
    """The ids that the model is given for a question, under the file's own template."""
    chat = "--jinja", "-st", "--verbose-prompt", "-n", 1, "-c", 128
    command = "llama-completion", model, "-p", question, *chat, *EXACT
    _, log = run_until_it_prints("sampling time", *command)
    return [int(x) for x in re.findall(r"(\d+) -> '", log)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _is_ready(port):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as client:
        try:
            client.request("GET", "/health")
            return client.getresponse().status == 200
        except OSError:
            return False


@contextlib.contextmanager
def serving(command, port):
    """Runs a `llama-server` command, and waits until it has loaded the model."""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + 300
            while not _is_ready(port):
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            yield
        finally:
            server.kill()
