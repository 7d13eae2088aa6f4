"""Commands in real processes that share one import of TensorFlow, which takes seconds."""

import multiprocessing
import os
import sys

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["gptmesh.api", "gptmesh.language_model", "gptmesh.cli.main"])


def _run(words, environment, stdin, log):
    from gptmesh.cli.main import main

    os.environ.clear()
    os.environ.update(environment)
    with open(stdin) as sys.stdin, open(log, "a") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
        sys.exit(main(words))


def start(*arguments, stdin=os.devnull, log=os.devnull):
    """Starts `gptmesh ARGUMENTS` in this working folder. `stdin` and `log` are paths."""
    words = [str(argument) for argument in arguments]
    process = _CONTEXT.Process(target=_run, args=[words, dict(os.environ), stdin, log], daemon=True)
    process.start()
    return process


def status_of(process):
    process.join(900)
    return process.exitcode
