"""The arguments that several commands share."""

import argparse


def add_model(parser: argparse.ArgumentParser, reads_weights: bool = True) -> None:
    kinds = "a config file, a shipped config's name or a run folder"
    extra = ", or a Hugging Face name or folder" if reads_weights else ""
    parser.add_argument("model", metavar="MODEL", help=kinds + extra)
    add_overrides(parser)
    if reads_weights:
        parser.add_argument(
            "--step", type=_step, default="latest", help="a number, latest (the default) or best"
        )


def add_overrides(parser: argparse.ArgumentParser) -> None:
    purpose = "override a config key; the value is JSON, else a string"
    _add_repeatable(parser, "--set", "KEY=VALUE", purpose, "overrides")
    purpose = "import your own Python first, to register layers and the like"
    _add_repeatable(parser, "--plugin", "FILE_OR_MODULE", purpose, "plugins")


def _add_repeatable(
    parser: argparse.ArgumentParser, flag: str, metavar: str, purpose: str, dest: str
) -> None:
    text = f"{purpose} (repeatable)"
    parser.add_argument(flag, action="append", default=[], dest=dest, metavar=metavar, help=text)


def add_data(parser: argparse.ArgumentParser, purpose: str) -> None:
    add_files(parser, "--data", purpose)
    add_columns(parser)


def add_files(parser: argparse.ArgumentParser, flag: str, purpose: str) -> None:
    parser.add_argument(flag, nargs="+", action="extend", default=[], metavar="FILE", help=purpose)


def add_columns(parser: argparse.ArgumentParser) -> None:
    purpose = (
        "which fields of a row hold text, prompt, completion, system, messages, chosen, rejected, "
        "label, input, history, reasoning or tools; ROLE= ignores one"
    )
    _add_repeatable(parser, "--columns", "ROLE=FIELD,...", purpose, "columns")
    parser.add_argument("--text-key", metavar="KEY", help="short for --columns text=KEY")


def columns(args: argparse.Namespace) -> dict[str, str]:
    """What --columns and --text-key say."""
    if not (vars(args).get("columns") or vars(args).get("text_key")):
        return {}
    from gptmesh.config.schema import columns_given

    return columns_given(",".join(args.columns) or None, args.text_key, "--columns")


def add_gpu_ids(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gpu_ids", nargs="*", default=[], metavar="ID", help="the GPUs to use, or none"
    )


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def amount(text: str, binary: bool = False) -> float:
    from gptmesh.plan.units import parse_amount

    try:
        return parse_amount(text, binary)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not an amount such as 16G") from None


def _step(text: str) -> int | str:
    if not text.isdecimal() and text not in ("latest", "best"):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number, latest or best")
    return int(text) if text.isdecimal() else text
