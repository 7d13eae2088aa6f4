"""The `gptmesh` command."""

import argparse
import atexit
import contextlib
import errno
import gc
import json
import logging
import os
import sys
from collections.abc import Callable, Sequence

from gptmesh import __version__, storage
from gptmesh.cli import arguments, chat, convert, describe, eval, job, predict, text, train
from gptmesh.cli.terminal import Parser, flush_or_discard, printable, write
from gptmesh.errors import GptMeshError, InputError, naming_flags
from gptmesh.neo import Translation, command_line

# Each command's arguments, and its function, whose docstring is its help.
COMMANDS = {
    "quickstart": (arguments.add_overrides, train.quickstart),
    "train": (train.add_train, train.train),
    "eval": (eval.add_arguments, eval.run),
    "predict": (predict.add_arguments, predict.run),
    "chat": (chat.add_arguments, chat.run),
    "prepare": (text.add_prepare, text.prepare),
    "tokenizer": (text.add_tokenizer, text.tokenizer),
    "import": (convert.add_import, convert.import_),
    "export": (convert.add_export, convert.export),
    "report": (describe.add_report, describe.report),
    "plan": (describe.add_plan, describe.plan),
    "launch": (job.add_launch, job.launch),
    "schema": (describe.add_schema, describe.schema),
    "info": (describe.add_info, describe.info),
    "doctor": (job.add_doctor, job.doctor),
}
_ADVICE = {
    errno.ENOSPC: "Free some space and run the command again; what was saved before is intact.",
    errno.EROFS: "Use a folder that can be written to; what was saved before is intact.",
    errno.EACCES: "Check its permissions; what was saved before is intact.",
    errno.ENOENT: "Check the name.",
    **dict.fromkeys([errno.EEXIST, errno.ENOTDIR], "A file is in the way: choose another folder."),
}
_BAD_NAMES = (errno.ENOENT, errno.EEXIST, errno.ENOTDIR)


class _Messages(logging.Handler):
    """Holds a heading back until the next message, so that refused input prints only its error."""

    _heading = ""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        if getattr(record, "heading", False):
            self._heading = record.getMessage()
            return
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        lines, self._heading = (self._heading, prefix + record.getMessage()), ""
        with contextlib.suppress(OSError):  # A closed pipe or a full disk must not end the work.
            for line in filter(None, lines):
                tqdm.write(printable(line), sys.stderr)  # Above any progress bar.


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="gptmesh",
        description="Train, evaluate, sample and export GPT-style language models.",
        epilog="GPT-Neo's command line works too: see `gptmesh --model NAME --help`.",
    )
    parser.add_argument("--version", action="version", version=f"gptmesh {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (add_arguments, run) in COMMANDS.items():
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        add_arguments(command)
        command.set_defaults(run=run, command_name=name)
    return parser


def main(
    argv: Sequence[str] | None = None,
    translate: Callable[[Sequence[str], Parser], Translation] = command_line.translate,
) -> int:
    """`translate` is one of GPT-Neo's programs."""
    words = sys.argv[1:] if argv is None else argv
    atexit.register(gc.freeze)  # Otherwise Python walks all of TensorFlow several times as it ends.
    return run_command(lambda: _dispatch(translate(words, Parser())))


def _dispatch(words: Translation) -> int | None:
    if isinstance(words, str):
        write(words)
        return 0
    parse = build_parser().parse_args
    args = parse(words, argparse.Namespace(parse=parse))  # For `launch`.
    for name in getattr(args, "plugins", ()):
        from gptmesh.plugins import load_plugin

        load_plugin(name)
    if hasattr(args, "overrides") and (columns := arguments.columns(args)):
        args.overrides = [*args.overrides, f"columns={json.dumps(columns)}"]
    _check_config_early(args)
    status = args.run(args)
    if getattr(args, "overrides", None):  # Last, so that refused input prints only its error.
        from gptmesh.config.loading import warn_of_unused_keys

        warn_of_unused_keys(args.command_name, args.overrides)
    return status


def _check_config_early(args: argparse.Namespace) -> None:
    """Refuses a bad config before the command loads its slow libraries."""
    if not hasattr(args, "model"):
        return
    from gptmesh.config import parse_overrides, read_config_values, shipped_configs

    if not os.path.isfile(args.model) and args.model not in shipped_configs():
        parse_overrides(args.overrides)
        return
    given = read_config_values(args.model, args.overrides)
    folder = given.model_path
    # Otherwise more keys come from a run, from pretrained weights or from the planner.
    others_may_add = storage.is_remote(folder) or os.path.exists(folder)
    planned = any(vars(args).get(flag) for flag in ("auto", "devices"))
    if not (others_may_add or planned or given.values.get("init_from")):
        given.build()


def run_command(command: Callable[[], int | None]) -> int:
    """Shows its messages, and turns each foreseen failure into one line and an exit status."""
    logger, messages = logging.getLogger("gptmesh"), _Messages()
    logger.setLevel(logging.INFO)
    logger.addHandler(messages)
    logger.propagate = False
    try:
        with naming_flags():
            status = command() or 0
        sys.stdout.flush()  # A result that cannot be written is a failure.
        return status
    except GptMeshError as error:
        return _fail(str(error), 2 if isinstance(error, InputError) else 1)
    except BrokenPipeError:  # The reader, such as `head`, has closed the pipe.
        return 141
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        message = f"{where}{error.strerror or error}. {_ADVICE.get(error.errno or 0, '')}"
        return _fail(message.strip(), 2 if error.errno in _BAD_NAMES else 1)
    except MemoryError:
        _fail("out of memory. Use a smaller model, batch or context.", 1)
        flush_or_discard()
        os._exit(1)  # TensorFlow's threads may never end.
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        tensorflow = sys.modules.get("tensorflow")
        if not (tensorflow and isinstance(error, tensorflow.errors.ResourceExhaustedError)):
            raise
        return _fail("out of memory or disk space. Free some, or use a smaller model or batch.", 1)
    finally:
        logger.removeHandler(messages)
        logger.propagate = True
        flush_or_discard()


def _fail(message: str, status: int) -> int:
    with contextlib.suppress(OSError):
        print(printable(f"error: {message}"), file=sys.stderr)
    return status
