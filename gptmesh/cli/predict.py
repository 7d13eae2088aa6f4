"""`gptmesh predict`."""

import argparse
import contextlib
import dataclasses
import itertools
import json
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from gptmesh.cli import arguments, terminal
from gptmesh.cli.job import in_job
from gptmesh.errors import InputError
from gptmesh.sampling.lines import with_fields
from gptmesh.sampling.options import OPTION_TYPES, SamplingOptions, answer_options
from gptmesh.waiting import waiting

if TYPE_CHECKING:
    from gptmesh.data.readers.prompts import GivenPrompt
    from gptmesh.language_model import LanguageModel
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
    refusals: list[InputError] = []
    unread = _until_refused(_read_prompts(args, stored), refusals)

    def next_chunk() -> list[GivenPrompt]:
        chunk = job.from_chief("the prompts", lambda: list(itertools.islice(unread, _CHUNK)))
        return [GivenPrompt(*prompt) for prompt in chunk]  # Other processes are sent lists.

    chunks = itertools.chain([next_chunk()], iter(next_chunk, []))
    _raise_any(refusals)
    with waiting("Importing Mesh TensorFlow"):
        from gptmesh.language_model import LanguageModel

    with contextlib.closing(LanguageModel.of(stored, job)) as model:
        numbered = enumerate(itertools.chain.from_iterable(chunks))
        encoded = (_Numbered(n, x, _encoded(model, x, args.system, options)) for n, x in numbered)
        prompts = _until_refused(encoded, refusals)
        # The first chunk is checked whole, so a short file is refused before anything is printed.
        prompts = itertools.chain(list(itertools.islice(prompts, _CHUNK)), prompts)
        _raise_any(refusals)
        printer = Printer()
        for is_text, group in itertools.groupby(prompts, lambda x: isinstance(x.given.asked, str)):
            own = options
            if not is_text:
                given = given_options(args) | {"max_tokens": options.max_tokens}
                own = answer_options(model.tokenizer, given)
            if args.json:
                _print_json(model, group, own, args)
            else:
                echo = is_text and not model.config.remove_partial_sequences
                printer.print(model, ((x.number, x.prompt) for x in group), own, args.stop, echo)
    _raise_any(refusals)
    job.barrier()


def _until_refused(items: Iterator[Any], refusals: list[InputError]) -> Iterator[Any]:
    """Ends at a bad row, and puts its error off until the rows before it are answered."""
    try:
        yield from items
    except InputError as refusal:
        refusals.append(refusal)


def _raise_any(refusals: list[InputError]) -> None:
    for refusal in refusals[-1:]:  # Reading runs ahead of encoding, so the last is the earliest.
        raise refusal


class _Numbered(NamedTuple):
    number: int
    given: "GivenPrompt"
    prompt: "Prompt"


def _read_prompts(args: argparse.Namespace, stored: "StoredModel") -> Iterator["GivenPrompt"]:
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
    reader.log_layouts()
    if is_given and not reader.layouts:
        logger.warning("--columns or --text-key has no effect: no file of rows was given.")


def _encoded(
    model: "LanguageModel", given: "GivenPrompt", system: str | None, options: SamplingOptions
) -> "Prompt":
    from gptmesh.sampling.prompts import chat_prompt, text_prompts
    from gptmesh.tokenizer.messages import with_system

    if isinstance(given.asked, str):
        return text_prompts(model.tokenizer_for_text, [given.asked])[0]
    template, messages = model.chat_template, with_system(given.asked, system)
    try:
        limits = model.config.n_ctx, options.max_tokens
        return chat_prompt(template, messages, given.tools, *limits, given.variables)[0]
    except InputError as error:
        raise InputError(f"{given.origin}: {error}") from None


def _print_json(
    model: "LanguageModel",
    prompts: Iterable[_Numbered],
    options: SamplingOptions,
    args: argparse.Namespace,
) -> None:
    asked, answered = itertools.tee(prompts)
    pairs = ((x.number, x.prompt) for x in asked)
    samples = model.iterate_samples(pairs, options, args.stop, logprobs=args.logprobs)
    for sample, row in zip(samples, answered, strict=True):
        line = {name: value for name, value in vars(sample).items() if value is not None}
        terminal.write(json.dumps(with_fields(line, row.given.fields)) + "\n")


class Printer:
    """Prints samples in their prompts' order: the oldest unfinished one as it is made."""

    def __init__(self) -> None:
        self._current = 0
        self._unprinted: dict[int, list[str]] = {}

    def print(
        self,
        model: "LanguageModel",
        prompts: Iterable[tuple[int, "Prompt"]],
        options: SamplingOptions,
        stop: Sequence[str] = (),
        echo: bool = True,
    ) -> None:
        """The prompts' numbers count from 0, over all calls."""

        def begun() -> Iterator[tuple[int, "Prompt"]]:
            for number, prompt in prompts:
                self._unprinted[number] = ["\n" if number else "", prompt.text if echo else ""]
                yield number, prompt

        for _ in model.iterate_samples(begun(), options, stop, self._add):
            self._add(self._current, "\n")
            del self._unprinted[self._current]
            self._current += 1

    def _add(self, number: int, piece: str) -> None:
        self._unprinted[number].append(piece)
        if number == self._current:
            terminal.write_sample("".join(self._unprinted[number]))
            self._unprinted[number].clear()
