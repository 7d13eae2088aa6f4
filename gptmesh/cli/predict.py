"""`gptmesh predict`."""

import argparse
import collections
import contextlib
import dataclasses
import itertools
import json
import logging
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
    from gptmesh.language_model import Generation, LanguageModel
    from gptmesh.runs.sources import StoredModel
    from gptmesh.sampling.prompts import Prompt

logger = logging.getLogger(__name__)

# Prompts are read, checked and sent to the other processes this many at a time.
_CHUNK = 1024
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
    parser.add_argument(
        "--logprobs", action="store_true", help="with --json, add each new token's log-probability"
    )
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
    """Continue prompts, or answer them as a chat model."""
    options = SamplingOptions(**given_options(args))
    if not (args.prompt or args.prompt_file) and sys.stdin.isatty():
        raise InputError('there is no prompt. Give --prompt TEXT; --prompt "" starts a document.')
    if args.logprobs and not args.json:
        raise InputError("--logprobs are printed only as JSON. Add --json.")
    from gptmesh.cluster.members import find_cluster
    from gptmesh.data.readers.prompts import GivenPrompt
    from gptmesh.runs.job import join_and_open
    from gptmesh.text_files import open_input

    for path in args.prompt_file if find_cluster().is_chief else ():
        # How its rows are read depends on the model, which may take long to fetch.
        with open_input(path) if path != "-" else contextlib.nullcontext():
            pass
    job, stored = join_and_open(args.model, args.overrides, args.step)
    unread = _read_prompts(args, stored)

    def next_chunk() -> list[GivenPrompt]:
        chunk = job.from_chief("the prompts", lambda: list(itertools.islice(unread, _CHUNK)))
        return [GivenPrompt(*prompt) for prompt in chunk]  # Other processes are sent lists.

    chunks = itertools.chain([next_chunk()], iter(next_chunk, []))
    with waiting("Importing Mesh TensorFlow"):
        from gptmesh.language_model import LanguageModel

    with contextlib.closing(LanguageModel.of(stored, job)) as model:
        printer = Printer(echo=not model.config.remove_partial_sequences)
        rows: collections.deque[GivenPrompt] = collections.deque()

        def encoded() -> Iterator[tuple[GivenPrompt, "Prompt"]]:
            for chunk in chunks:
                yield from [(x, _encoded(model, x, args.system, options.max_tokens)) for x in chunk]

        def begin(number: int, pair: tuple[GivenPrompt, "Prompt"]) -> tuple[int, "Prompt"]:
            if args.json:
                rows.append(pair[0])
            else:
                printer.begin(pair[1].text if isinstance(pair[0].asked, str) else "")
            return number, pair[1]

        by_kind = itertools.groupby(enumerate(encoded()), lambda x: isinstance(x[1][0].asked, str))
        for is_text, group in by_kind:
            given = given_options(args) | {"max_tokens": options.max_tokens}
            for sample in model.iterate_samples(
                itertools.starmap(begin, group),
                options if is_text else answer_options(model.tokenizer, given),
                args.stop,
                None if args.json else printer.on_text,
                args.logprobs,
            ):
                if args.json:
                    terminal.write(_json_line(sample, rows.popleft().fields))
                else:
                    printer.end()
    job.barrier()


def _read_prompts(args: argparse.Namespace, stored: "StoredModel") -> Iterator["GivenPrompt"]:
    from gptmesh.data.readers.data_files import log_layouts
    from gptmesh.data.readers.documents import EntryReader
    from gptmesh.data.readers.layout import Reading
    from gptmesh.data.readers.prompts import GivenPrompt, read_prompts

    has_template = bool(stored.tokenizer and stored.tokenizer.has_chat_template)
    is_given = "columns" in stored.overridden
    reading = Reading.of(stored.config, needs_columns=is_given, has_template=has_template)
    reading = dataclasses.replace(reading, wants_prompts=True, wants_chat=args.chat)
    reader = EntryReader(reading, logger.warning)
    typed = [GivenPrompt(f"prompt {i}", text) for i, text in enumerate(args.prompt, 1)]
    files = (read_prompts(x, reader) for x in args.prompt_file or ([] if typed else ["-"]))
    prompt = None
    for prompt in itertools.chain(typed, itertools.chain.from_iterable(files)):
        if args.chat and isinstance(prompt.asked, str):
            prompt = prompt._replace(asked=[{"role": "user", "content": prompt.asked}])
        if args.system is not None and isinstance(prompt.asked, str):
            raise InputError("--system is for conversations. Add --chat.")
        yield prompt
    if prompt is None:
        raise InputError(f"{args.prompt_file[0]}: has no prompt. Give it a row.")
    log_layouts(reader)
    if is_given and not reader.layouts:
        logger.warning("--columns or --text-key has no effect: no file of rows was given.")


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


def _json_line(generation: "Generation", fields: Mapping[str, Any]) -> str:
    """A field with one of the sample's names is kept as `row_NAME`, unless it is the prompt."""
    sample = {name: value for name, value in vars(generation).items() if value is not None}
    others = {
        f"row_{name}" if name in sample else name: value
        for name, value in fields.items()
        if name not in sample or value != sample["prompt"]
    }
    return json.dumps(sample | others) + "\n"


class Printer:
    """Prints samples in their prompts' order: the oldest unfinished one as it is made."""

    def __init__(self, echo: bool = True) -> None:
        self._echo, self._n_ended = echo, 0
        self._unprinted: collections.deque[list[str]] = collections.deque()

    def begin(self, prompt: str) -> None:
        is_first = not (self._n_ended or self._unprinted)
        self._unprinted.append(["" if is_first else "\n", prompt if self._echo else ""])

    def on_text(self, number: int, piece: str) -> None:
        pieces = self._unprinted[number - self._n_ended]
        pieces.append(piece)
        if number == self._n_ended:
            terminal.write_sample("".join(pieces))
            pieces.clear()

    def end(self) -> None:
        self.on_text(self._n_ended, "\n")
        self._unprinted.popleft()
        self._n_ended += 1
