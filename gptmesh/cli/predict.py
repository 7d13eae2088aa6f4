"""`gptmesh predict`."""

import argparse
import contextlib
import dataclasses
import json
import signal
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from gptmesh.cli import arguments, terminal
from gptmesh.cli.job import in_job
from gptmesh.errors import InputError
from gptmesh.sampling.options import OPTION_TYPES, SamplingOptions
from gptmesh.waiting import waiting

if TYPE_CHECKING:
    from gptmesh.data.readers.prompts import GivenPrompt
    from gptmesh.language_model import LanguageModel
    from gptmesh.sampling.prompts import Prompt

HELP = "Continue prompts, or answer them as a chat model."
_OPTION_HELP = {
    "max_tokens": "most new tokens per prompt",
    "temperature": "0 is greedy",
    "top_k": "sample among this many likeliest tokens; 0 is off",
    "top_p": "sample among the likeliest tokens that have this much probability",
    "repetition_penalty": "above 1 discourages tokens that are already there",
    "seed": "the same seed gives the same text",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    parser.add_argument("--prompt", nargs="+", action="extend", default=[], metavar="TEXT")
    parser.add_argument(
        "--prompt-file",
        action="append",
        default=[],
        metavar="F",
        help="a text file is one prompt, and JSON Lines hold one a line; - is standard input, "
        "which is also read when no prompt is given",
    )
    parser.add_argument(
        "--chat", action="store_true", help="each prompt is a user's turn under the chat template"
    )
    parser.add_argument(
        "--system", metavar="TEXT", help="with --chat, the system message of prompts that have none"
    )
    add_sampling(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object per prompt")
    arguments.add_gpu_ids(parser)


def add_sampling(parser: argparse.ArgumentParser) -> None:
    for name, text in _OPTION_HELP.items():
        default = getattr(SamplingOptions(), name)
        flag, help_text = f"--{name.replace('_', '-')}", f"{text} (default: {default})"
        parser.add_argument(flag, type=type(default), metavar="N", help=help_text)
    parser.add_argument(
        "--stop", action="append", default=[], metavar="TEXT", help="end before this (repeatable)"
    )


def given_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in OPTION_TYPES if (value := getattr(args, name)) is not None}


@in_job
def run(args: argparse.Namespace) -> None:
    options = SamplingOptions(**given_options(args))
    if args.system is not None and not args.chat:
        raise InputError("--system is for conversations. Add --chat.")
    from gptmesh.cluster.members import find_cluster
    from gptmesh.runs.job import join_and_open

    chiefs_prompts = _read_prompts(args) if find_cluster().is_chief else []
    job, stored = join_and_open(args.model, args.overrides, args.step)
    given = job.from_chief("the prompts", lambda: chiefs_prompts)
    with waiting("Importing Mesh TensorFlow"):
        from gptmesh.language_model import LanguageModel

    with contextlib.closing(LanguageModel.of(stored, job)) as model, interruptible():
        prompts = _encoded(model, given, args, options.max_tokens)
        if args.json:
            for generation in model.iterate_samples(prompts, options, args.stop):
                terminal.write(json.dumps(dataclasses.asdict(generation)) + "\n")
        else:
            stream(model, prompts, options, args.stop, echo=not args.chat)
    job.barrier()


def _read_prompts(args: argparse.Namespace) -> list["GivenPrompt"]:
    from gptmesh.data.readers.prompts import GivenPrompt, read_prompts

    files = args.prompt_file or ([] if args.prompt or sys.stdin.isatty() else ["-"])
    prompts = [GivenPrompt(f"prompt {i}", text) for i, text in enumerate(args.prompt, 1)]
    prompts += [prompt for file in files for prompt in read_prompts(file, args.chat)]
    if not prompts:
        raise InputError('there is no prompt. Give --prompt TEXT; --prompt "" starts a document.')
    return prompts


def _encoded(
    model: "LanguageModel", given: list["GivenPrompt"], args: argparse.Namespace, max_tokens: int
) -> list["Prompt"]:
    from gptmesh.sampling.prompts import chat_prompt, text_prompts
    from gptmesh.tokenizer.messages import with_system

    if not args.chat:
        return text_prompts(model.tokenizer, [text for _, text, _ in given])
    template, n_ctx, prompts = model.chat_template, model.config.n_ctx, []
    for origin, asked, tools in given:
        messages = [{"role": "user", "content": asked}] if isinstance(asked, str) else asked
        messages = with_system(messages, args.system)
        try:
            prompts.append(chat_prompt(template, messages, tools, n_ctx, max_tokens)[0])
        except InputError as error:
            raise InputError(f"{origin}: {error}") from None
    return prompts


def stream(
    model: "LanguageModel",
    prompts: list["Prompt"],
    options: SamplingOptions,
    stop: list[str],
    echo: bool = True,
) -> None:
    """Prints in the prompts' order: a batch's first as it is made, and the others after it."""
    current, started = 0, False
    echo &= not model.config.remove_partial_sequences

    def start() -> None:
        nonlocal started
        if not started:
            shown = prompts[current].text if echo else ""
            terminal.write_sample(("\n" if current else "") + shown)
        started = True

    def on_text(number: int, piece: str) -> None:
        if number == current:
            start()
            terminal.write_sample(piece)

    for generation in model.iterate_samples(prompts, options, stop, on_text):
        rest = "" if started else generation.text
        start()
        terminal.write_sample(rest + "\n")
        current, started = current + 1, False


@contextlib.contextmanager
def interruptible(handler: Any = signal.SIG_DFL) -> Iterator[None]:
    """Python would see Ctrl-C only after the whole sampling loop, and there is nothing to save."""
    earlier = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, earlier)
