"""A command that may be one process of a job, in which only the chief speaks."""

import argparse
import contextlib
import functools
import logging
import os
import time
from collections.abc import Callable

Command = Callable[[argparse.Namespace], int | None]

_SECONDS_FOR_THE_CHIEF = 5


def in_job(command: Command) -> Command:
    @functools.wraps(command)
    def run(args: argparse.Namespace) -> int | None:
        from gptmesh.mesh.gpus import choose_gpus
        from gptmesh.mesh.processes.cluster import find_cluster

        choose_gpus(args.gpu_ids)
        if find_cluster().is_chief:
            return command(args)
        logging.getLogger("gptmesh").setLevel(logging.ERROR)
        try:
            with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
                return command(args)
        except Exception:
            # Most errors strike every process. If the chief tells it first, `launch` shows it once.
            time.sleep(_SECONDS_FOR_THE_CHIEF)
            raise

    return run
