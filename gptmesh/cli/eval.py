"""`gptmesh eval`."""

import argparse
import contextlib
import logging
from collections.abc import Mapping

from gptmesh.cli import arguments, terminal
from gptmesh.cli.job import in_job
from gptmesh.errors import InputError
from gptmesh.waiting import waiting

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    arguments.add_data(parser, "text or conversations to score in place of the validation set")
    parser.add_argument(
        "--generate", action="store_true", help="answer each row's prompt, and judge the answers"
    )
    parser.add_argument(
        "--output", metavar="FILE", help="with --generate: a new file, for a JSON line per answer"
    )
    parser.add_argument(
        "--max-tokens",
        type=arguments.positive,
        metavar="N",
        help="with --generate: short for --set eval_max_tokens=N",
    )
    parser.add_argument("--lambada", metavar="FILE", help="LAMBADA's passages, as JSON Lines")
    parser.add_argument(
        "--limit",
        type=arguments.positive,
        metavar="N",
        help="only the first N passages, documents, rows or validation batches",
    )
    parser.add_argument(
        "--watch", action="store_true", help="score each new checkpoint, until the run's last"
    )
    parser.add_argument(
        "--initial", action="store_true", help="with --watch: score the initial weights too"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object per evaluation")
    arguments.add_gpu_ids(parser)


@in_job
def run(args: argparse.Namespace) -> None:
    """Score a model on its validation set, on given text, by its answers, or on LAMBADA."""
    if args.watch and (args.data or args.lambada or args.limit or args.step != "latest"):
        raise InputError(
            "--watch scores the run's own validation sets and tasks. "
            "Drop --data, --lambada, --limit and --step."
        )
    if args.watch and args.generate:
        raise InputError('--watch judges answers if the run\'s "eval_tasks" do. Drop --generate.')
    for flag, value in {"--output": args.output, "--max-tokens": args.max_tokens}.items():
        if value is not None and not args.generate:
            raise InputError(f"{flag} goes with --generate. Add it.")
    if args.max_tokens:
        args.overrides = [*args.overrides, f"eval_max_tokens={args.max_tokens}"]
    if arguments.columns(args) and not args.data:
        logger.warning("--columns or --text-key has no effect: it is for the --data files.")
    if args.initial and not args.watch:
        raise InputError("--initial goes with --watch. Add it.")
    from gptmesh.cluster.members import find_cluster

    if args.watch:
        if find_cluster().size > 1:
            raise InputError("--watch is one process. Start it alone, or as TF_CONFIG's evaluator.")
        with waiting("Importing Mesh TensorFlow"):
            from gptmesh.evaluator.watch import watch

        for metrics in watch(args.model, args.overrides, args.initial):
            show(metrics, args.json)
        return
    from gptmesh.publishing import require_new_local_file
    from gptmesh.runs.job import join_and_open

    if args.output is not None and find_cluster().is_chief:
        require_new_local_file(args.output)
    job, stored = join_and_open(args.model, args.overrides, args.step)
    with waiting("Importing Mesh TensorFlow"):
        from gptmesh.evaluator.loaded_model import LoadedModel

    with contextlib.closing(LoadedModel.of(stored, job)) as model:
        metrics = model.measure(args.data, args.lambada, args.limit, args.generate, args.output)
    show(metrics, args.json)
    job.barrier()


def show(metrics: Mapping[str, float], as_json: bool = False) -> None:
    from gptmesh.config.metric_names import label
    from gptmesh.runs.journal import to_json_line

    if as_json:
        terminal.write(to_json_line(metrics) + "\n")
        return
    # Scripts split each line in two, at its spaces.
    rows = {label(name, space="_"): value for name, value in metrics.items()}
    width = max(map(len, rows))
    for name, value in rows.items():
        terminal.write(f"{name:{width}}  {value:{',' if isinstance(value, int) else '.4f'}}\n")
