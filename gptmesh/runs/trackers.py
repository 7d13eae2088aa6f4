"""Reporting a run to Weights & Biases or MLflow, whose failures never end the run."""

import contextlib
import importlib.util
import json
import logging
import os
import re
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gptmesh import ownership, storage
from gptmesh.config import Config
from gptmesh.errors import InputError
from gptmesh.waiting import waiting

logger = logging.getLogger(__name__)

RUN_ID = "tracker-id.txt"
_PROJECT = "gptmesh"
TIMEOUT_SECONDS = 60.0  # For each call of a library, whose own limits add up to many minutes.
_WANDB_TIMEOUT_SECONDS = 30.0  # By default it waits for ever, for a login and for its last upload.


class _Wandb:
    def __init__(self, run_id: str, name: str, config: Mapping[str, Any]) -> None:
        import wandb

        self._run = wandb.init(
            id=os.environ.get("WANDB_RUN_ID", run_id),
            name=os.environ.get("WANDB_NAME", name),
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            resume="allow",
            reinit="create_new",  # The calling program may have a run of its own.
            settings=wandb.Settings(
                console="off",
                silent=True,
                login_timeout=_WANDB_TIMEOUT_SECONDS,
                finish_timeout=_WANDB_TIMEOUT_SECONDS,
                finish_timeout_raises=True,
            ),
        )
        self._run.config.update(dict(config), allow_val_change=True)
        # W&B's own step may never go back, but a killed run goes back to its last checkpoint.
        self._run.define_metric("*", step_metric="step")
        self.location = self._run.url or os.path.dirname(self._run.dir)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({"step": step, **values})

    def finish(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class _Mlflow:
    """Uses a client, and not the module's active run, which is the calling program's."""

    def __init__(self, run_id: str, name: str, config: Mapping[str, Any]) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = client = MlflowClient()
        if not (experiment := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            title = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
            found = client.get_experiment_by_name(title)
            experiment = found.experiment_id if found else client.create_experiment(title)
        # MLflow chooses its runs' ids itself, so ours is a tag.
        [run, *_] = client.search_runs([experiment], f"tags.gptmesh_id = '{run_id}'") or [
            client.create_run(experiment, tags={"gptmesh_id": run_id}, run_name=name)
        ]
        self._id, self.location = run.info.run_id, f"run {run.info.run_id}"
        client.update_run(self._id, status="RUNNING")
        texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in config.items()}
        # A parameter cannot be changed, so a resumed run's new values become tags.
        params, tags = run.data.params, run.data.tags
        client.log_batch(self._id, params=[Param(*x) for x in texts.items() if x[0] not in params])
        for key in texts.keys() & params.keys():
            if texts[key] != tags.get(f"changed.{key}", params[key]):
                client.set_tag(self._id, f"changed.{key}", texts[key])

    def log(self, step: int, values: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        # A data set's name may hold characters that MLflow refuses.
        named = {re.sub(r"[^\w/. -]", "_", name): float(x) for name, x in values.items()}
        now = int(time.time() * 1000)
        self._client.log_batch(self._id, [Metric(*x, now, step) for x in named.items()])

    def finish(self, failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")


class Tracker:
    """A library's first failure or timeout gets a warning, and then it is called no more."""

    def __init__(self, name: str, config: Config, keep_id: bool) -> None:
        # The id is kept in the run folder, so that a resumed run finds its run in the tracker.
        path = storage.join(config.model_path, RUN_ID)
        if not (keep_id and storage.exists(path)):
            ownership.replace(path, uuid.uuid4().hex.encode(), ownership.TRACKER_ID)
        run_id = storage.read_bytes(path).decode(errors="replace").strip()
        title = os.path.basename(os.path.abspath(config.model_path))
        self._name, connect = name, _Wandb if name == "wandb" else _Mlflow
        with waiting(f"Connecting to {name}"):
            self._library = self._guarded(connect, run_id, title, config.to_dict())
        if self._library:
            logger.info("Reporting to %s: %s", name, self._library.location)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        if self._library:
            self._guarded(self._library.log, step, values)

    def finish(self, failed: bool) -> None:
        if self._library:
            links_to_stderr = contextlib.redirect_stdout(sys.stderr)
            with waiting(f"Sending the last metrics to {self._name}"), links_to_stderr:
                self._guarded(self._library.finish, failed)

    def _guarded(self, function: Callable[..., Any], *arguments: Any) -> Any:
        outcome: dict[str, Any] = {"error": f"no answer in {TIMEOUT_SECONDS:g} s"}

        def call() -> None:
            try:
                outcome["result"] = function(*arguments)
            except Exception as error:
                outcome["error"] = str(error).strip().partition("\n")[0][:300] or repr(error)

        # A daemon, unlike an executor's thread, does not keep the program from ending.
        thread = threading.Thread(target=call, daemon=True)
        thread.start()
        thread.join(TIMEOUT_SECONDS)
        if "result" in outcome:
            return outcome["result"]
        self._library = None
        logger.warning(
            "Reporting to %s failed (%s). Training goes on, and metrics.jsonl has all metrics.",
            *(self._name, outcome["error"]),
        )
        return None


def require_trackers(config: Config) -> None:
    for name in config.report_to:
        # W&B keeps its files in a folder called "wandb", which Python takes for a package too.
        if not ((spec := importlib.util.find_spec(name)) and spec.origin):
            raise InputError(
                f'{config.source}: "report_to" names {name}, which is not installed. '
                f"Run `pip install 'gptmesh[{name}]'`, or take it out."
            )


@contextlib.contextmanager
def reporting(config: Config, resumed: bool) -> Iterator[list[Tracker]]:
    """The trackers of `report_to`. For the chief alone."""
    names = enumerate(dict.fromkeys(config.report_to))
    trackers, failed = [Tracker(name, config, resumed or i > 0) for i, name in names], True
    try:
        yield trackers
        failed = False
    finally:
        for tracker in trackers:
            tracker.finish(failed)
