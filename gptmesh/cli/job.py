"""A command that may be one process of a job, in which only the chief prints."""

import argparse
import contextlib
import functools
import logging
import os
import sys
import time
from collections.abc import Callable, Sequence

Command = Callable[[argparse.Namespace], int | None]

_SECONDS_FOR_THE_CHIEF = 5


def launch_command(words: Sequence[str], processes: int, restarts: int = 0) -> int:
    """Runs `gptmesh WORDS` as a job on this machine's visible GPUs, or else on its cores."""
    from gptmesh.cluster.launcher import launch

    # The launcher assigns the GPUs. An empty --gpu_ids overrides the user's in its processes.
    end = words.index("--") if "--" in words else len(words)
    command = [sys.executable, "-m", "gptmesh", *words[:end], "--gpu_ids", *words[end:]]
    return launch(command, processes, restarts)


def gpus_to_deal_out(args: argparse.Namespace) -> list[str]:
    """The GPUs to start a process on. Empty with fewer than two, or inside a job."""
    from gptmesh.cluster import gpus
    from gptmesh.cluster.members import ALONE, find_cluster

    if find_cluster() is not ALONE or len(gpus.unhidden_gpus()) < 2:
        return []
    gpus.choose_gpus(args.gpu_ids, apart=True)
    args.gpu_ids = []  # The others are hidden now.
    return gpus.visible_gpus()


def in_job(command: Command) -> Command:
    @functools.wraps(command)
    def run(args: argparse.Namespace) -> int | None:
        from gptmesh.cluster.gpus import choose_gpus
        from gptmesh.cluster.members import find_cluster

        choose_gpus(args.gpu_ids)
        if find_cluster().is_chief:
            return command(args)
        logging.getLogger("gptmesh").setLevel(logging.ERROR)
        try:
            with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
                return command(args)
        except Exception:
            # Most errors occur in every rank. Letting the chief fail first shows the message once.
            time.sleep(_SECONDS_FOR_THE_CHIEF)
            raise

    return run
