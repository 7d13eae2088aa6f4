"""`gptmesh chat`."""

import argparse
import contextlib
import dataclasses
import itertools
import logging
import sys
from typing import TYPE_CHECKING

from gptmesh.cli import arguments, predict, terminal
from gptmesh.cli.job import in_job
from gptmesh.errors import InputError
from gptmesh.sampling.options import MAX_ANSWER_TOKENS, SamplingOptions, answer_options
from gptmesh.waiting import waiting

if TYPE_CHECKING:
    from gptmesh.language_model import LanguageModel

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    predict.add_sampling(parser, SamplingOptions(max_tokens=MAX_ANSWER_TOKENS))
    arguments.add_gpu_ids(parser)


@in_job
def run(args: argparse.Namespace) -> None:
    """Talk to a chat model. Each line is one message."""
    given = predict.given_options(args)
    SamplingOptions(**given)  # A bad flag is refused before the model is opened.
    from gptmesh.runs.job import join_and_open

    job, stored = join_and_open(args.model, args.overrides, args.step)
    with waiting("Importing Mesh TensorFlow"):
        from gptmesh.language_model import LanguageModel

    with contextlib.closing(LanguageModel.of(stored, job)) as model:
        options = answer_options(model.tokenizer, given)
        conversation = _Conversation(model, args.system, args.stop)
        by_hand = job.from_chief("the input", sys.stdin.isatty)
        if by_hand:
            logger.info("Ctrl-D ends the chat%s.", ", and Ctrl-C an answer" * (job.size == 1))
        for turn in itertools.count():
            question = job.from_chief("a message", lambda: _next_message(by_hand))
            if question is None:
                break
            try:
                # With one seed, every answer would make the same draws.
                seed = (options.seed + turn) % 2**63
                conversation.answer(question, dataclasses.replace(options, seed=seed))
            except InputError as error:
                if not by_hand:
                    raise
                logger.warning("That message is left out: %s", error)
    job.barrier()


def _next_message(by_hand: bool) -> str | None:
    """The next line that is not blank, or None at the end of the input."""
    shows_prompt = by_hand and sys.stdout.isatty()
    if shows_prompt:
        import readline  # noqa: F401 (It gives `input` line editing and a history.)
    while True:
        try:
            line = input("> " * shows_prompt)
        except EOFError:
            terminal.write("\n" * shows_prompt)
            return None
        except UnicodeDecodeError:
            line = "\0"
        # Python keeps a byte that it cannot decode as a surrogate, and UTF-16 is full of zeros.
        if any(character == "\0" or "\ud800" <= character <= "\udfff" for character in line):
            message = "standard input: holds a line that is not UTF-8 text. Give it as UTF-8."
            if not by_hand:
                raise InputError(message)
            logger.warning(message)
        elif (line := line.lstrip("\ufeff").rstrip("\r")).strip():
            return line


class _Conversation:
    def __init__(self, model: "LanguageModel", system: str | None, stop: list[str]) -> None:
        from gptmesh.tokenizer.messages import with_system

        self._model, self._template, self._stop = model, model.chat_template, stop
        self._messages = with_system([], system)

    def answer(self, question: str, options: SamplingOptions) -> None:
        from gptmesh.sampling.prompts import chat_prompt

        asked = [*self._messages, {"role": "user", "content": question}]
        n_ctx, pieces = self._model.config.n_ctx, []
        prompt, asked = chat_prompt(self._template, asked, None, n_ctx, options.max_tokens)

        def on_text(_: int, piece: str) -> None:
            pieces.append(piece)
            terminal.write_sample(piece)

        try:
            [answer] = self._model.iterate_samples(
                [(0, prompt)], options, self._stop, on_text, keep_state=True
            )
        except KeyboardInterrupt:
            if self._model.job.size > 1:  # The ranks could not agree on the token to stop at.
                raise
            answer = None
        terminal.write("\n")
        if answer and answer.finish_reason == "length":
            logger.info("The answer was cut off at --max-tokens %d.", options.max_tokens)
        self._messages = [*asked, {"role": "assistant", "content": "".join(pieces)}]
