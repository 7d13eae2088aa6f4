"""`gptmesh predict`."""

import argparse
import contextlib
import dataclasses
import json
import logging
import signal
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from gptmesh.cli import arguments, terminal
from gptmesh.cli.job import in_job
from gptmesh.errors import InputError
from gptmesh.sampling.options import OPTION_TYPES, SamplingOptions, answer_options
from gptmesh.waiting import waiting

if TYPE_CHECKING:
    from gptmesh.data.readers.prompts import GivenPrompt
    from gptmesh.language_model import LanguageModel
    from gptmesh.runs.sources import StoredModel
    from gptmesh.sampling.prompts import Prompt

logger = logging.getLogger(__name__)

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
        help="a text file is one prompt, and a table has one a row; - is standard input, "
        "which is also read when no prompt is given",
    )
    parser.add_argument(
        "--chat", action="store_true", help="each prompt is a user's turn under the chat template"
    )
    parser.add_argument(
        "--system", metavar="TEXT", help="with --chat, the system message of prompts that have none"
    )
    arguments.add_columns(parser)
    add_sampling(parser, SamplingOptions())
    parser.add_argument("--json", action="store_true", help="print one JSON object per prompt")
    arguments.add_gpu_ids(parser)


def add_sampling(parser: argparse.ArgumentParser, defaults: SamplingOptions) -> None:
    parser.epilog = "For a conversation, the model's own temperature and filters come before these."
    for name, text in _OPTION_HELP.items():
        default = getattr(defaults, name)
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
    if not (args.prompt or args.prompt_file) and sys.stdin.isatty():
        raise InputError('there is no prompt. Give --prompt TEXT; --prompt "" starts a document.')
    from gptmesh.cluster.members import find_cluster
    from gptmesh.data.readers.prompts import GivenPrompt
    from gptmesh.runs.job import join_and_open
    from gptmesh.text_files import open_input

    for path in args.prompt_file if find_cluster().is_chief else ():
        # How its rows are read depends on the model, which may take long to fetch.
        with open_input(path) if path != "-" else contextlib.nullcontext():
            pass
    job, stored = join_and_open(args.model, args.overrides, args.step)
    shared = job.from_chief("the prompts", lambda: _read_prompts(args, stored))
    given = [GivenPrompt(*prompt) for prompt in shared]  # Other processes are sent lists.
    is_chat = [not isinstance(prompt.asked, str) for prompt in given]
    if args.system is not None and not all(is_chat):
        raise InputError("--system is for conversations. Add --chat.")
    with waiting("Importing Mesh TensorFlow"):
        from gptmesh.language_model import LanguageModel

    with contextlib.closing(LanguageModel.of(stored, job)) as model, interruptible():
        if all(is_chat):
            limit = {"max_tokens": options.max_tokens}
            options = answer_options(model.tokenizer, given_options(args) | limit)
        prompts = [_encoded(model, prompt, args.system, options.max_tokens) for prompt in given]
        if args.json:
            samples = model.iterate_samples(prompts, options, args.stop)
            for prompt, sample in zip(given, samples, strict=True):
                terminal.write(_json_line(dataclasses.asdict(sample), prompt.fields))
        else:
            stream(model, prompts, options, args.stop, echo=not any(is_chat))
    job.barrier()


def _read_prompts(args: argparse.Namespace, stored: "StoredModel") -> list["GivenPrompt"]:
    from gptmesh.data.readers.data_files import log_layouts
    from gptmesh.data.readers.documents import EntryReader
    from gptmesh.data.readers.layout import Reading
    from gptmesh.data.readers.prompts import GivenPrompt, read_prompts

    has_template = bool(stored.tokenizer and stored.tokenizer.has_chat_template)
    is_given = "columns" in stored.overridden
    reading = Reading.of(stored.config, needs_columns=is_given, has_template=has_template)
    reading = dataclasses.replace(reading, wants_prompts=True, wants_chat=args.chat)
    reader = EntryReader(reading, logger.warning)
    texts = enumerate(args.prompt, 1)
    prompts = [GivenPrompt(f"prompt {i}", text) for i, text in texts]
    for file in args.prompt_file or ([] if args.prompt else ["-"]):
        prompts += read_prompts(file, reader)
    if not prompts:
        raise InputError(f"{args.prompt_file[0]}: has no prompt. Give it a row.")
    log_layouts(reader)
    if is_given and not reader.layouts:
        logger.warning("--columns or --text-key has no effect: no file of rows was given.")
    return [
        x._replace(asked=[{"role": "user", "content": x.asked}])
        if args.chat and isinstance(x.asked, str)
        else x
        for x in prompts
    ]


def _encoded(
    model: "LanguageModel", given: "GivenPrompt", system: str | None, max_tokens: int
) -> "Prompt":
    from gptmesh.sampling.prompts import chat_prompt, text_prompts
    from gptmesh.tokenizer.messages import with_system

    if isinstance(given.asked, str):
        return text_prompts(model.tokenizer_for_text, [given.asked])[0]
    template, messages = model.chat_template, with_system(given.asked, system)
    try:
        limits = model.config.n_ctx, max_tokens
        return chat_prompt(template, messages, given.tools, *limits, given.variables)[0]
    except InputError as error:
        raise InputError(f"{given.origin}: {error}") from None


def _json_line(sample: dict[str, Any], fields: Mapping[str, Any]) -> str:
    """A field with one of the sample's names is kept as `row_NAME`, unless it is the prompt."""
    others = {
        f"row_{name}" if name in sample else name: value
        for name, value in fields.items()
        if name not in sample or value != sample["prompt"]
    }
    return json.dumps(sample | others) + "\n"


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
