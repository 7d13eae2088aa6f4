"""Finds a config's faults before a command loads the libraries that take it a while."""

import argparse
import os

from gptmesh import storage


def check_config(args: argparse.Namespace) -> None:
    """Refuses only what the command itself would."""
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
