"""A small Estimator, since TensorFlow no longer ships one."""

import contextlib
import inspect
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gptmesh.cluster.engine import on_xla
from gptmesh.errors import CollectiveError
from gptmesh.estimator.hooks.state import TrainState
from gptmesh.estimator.runner import Inputs, Runner
from gptmesh.estimator.spec import EstimatorSpec, ModeKeys
from gptmesh.runtime import tf
from gptmesh.waiting import waiting

_train = tf.compat.v1.train
InputFn = Callable[..., Iterable[Any]]
_PURPOSES = {ModeKeys.TRAIN: "training", ModeKeys.EVAL: "scoring", ModeKeys.PREDICT: "prediction"}


class _Built(NamedTuple):
    inputs: Inputs  # Of (features, labels).
    spec: EstimatorSpec


class Estimator:
    """Runs a `model_fn`. All modes share one graph, one session and one copy of the weights.

    An `input_fn` may take `params`. It returns a `tf.data.Dataset`, or any iterable of NumPy
    batches: (features, labels), or features alone to predict.
    """

    def __init__(self, model_fn: Callable[..., EstimatorSpec], params: Mapping[str, Any]) -> None:
        self.runner = Runner(params)
        self.params, self._model_fn = self.runner.params, model_fn
        self._built: dict[Any, _Built] = {}
        # Quicker ways to take a step, while no hook asks for more than the report.
        self._plain_steps: dict[Inputs, Callable[..., Any]] = {}

    def train(
        self, input_fn: InputFn, hooks: Sequence[Any] = (), steps: int | None = None
    ) -> "Estimator":
        """Trains until `train_steps`, a hook, `steps` or the end of the input stops it."""
        with (
            self.runner.job.depending_on_others(),
            self._running(ModeKeys.TRAIN, input_fn, steps) as (built, batches),
        ):
            hooks = [*hooks, *built.spec.training_hooks]
            self.runner.start(hooks)
            with self.runner.graph.as_default():
                state = TrainState.of_default_graph()
            if built.inputs not in self._plain_steps and not on_xla():
                outputs = [built.spec.train_op, state.report]
                self._plain_steps[built.inputs] = self.runner.in_session(built.inputs, outputs)
            with _saving_on_failure(state):
                stopped = state.finished
                while not stopped:
                    waiting_since = time.perf_counter()
                    batch = next(batches, None)
                    state.seconds_waiting += time.perf_counter() - waiting_since
                    stopped = batch is None or self._step(built, batch, hooks, state)
                for hook in hooks:
                    hook.end(self.runner.session)
        return self

    def evaluate(self, input_fn: InputFn, steps: int | None = None) -> dict[str, float]:
        """The spec's metrics over the input. `loss` is weighted by tokens."""
        with (
            self.runner.job.depending_on_others(),
            self._running(ModeKeys.EVAL, input_fn, steps) as (built, batches),
        ):
            self.runner.start(built.spec.evaluation_hooks)
            metrics = built.spec.eval_metric_ops or {}
            totals = self.runner.graph.get_collection(tf.compat.v1.GraphKeys.LOCAL_VARIABLES)
            self.runner.session.run([variable.initializer for variable in totals])
            for batch in batches:
                self.runner.run([update for _, update in metrics.values()], built.inputs, batch)
            values = self.runner.session.run({name: value for name, (value, _) in metrics.items()})
        return {"loss": float(values["token_loss"])} | {k: float(v) for k, v in values.items()}

    def predict(self, input_fn: InputFn) -> Iterator[dict[str, np.ndarray]]:
        """The predictions, a row at a time."""
        for features in self._batches(input_fn):
            batch = features[0] if type(features) is tuple else features, None
            inputs, spec = self._build(ModeKeys.PREDICT, batch)
            found = self.runner.run(spec.predictions, inputs, batch, spec.prediction_hooks)
            for row in zip(*found.values(), strict=True):
                yield dict(zip(found, row, strict=True))

    def close(self) -> None:
        self.runner.close()

    def _batches(self, input_fn: InputFn) -> Iterator[Any]:
        wants_params = "params" in inspect.signature(input_fn).parameters
        batches = input_fn(params=self.params) if wants_params else input_fn()
        return iter(
            batches.as_numpy_iterator() if isinstance(batches, tf.data.Dataset) else batches
        )

    @contextlib.contextmanager
    def _running(
        self, mode: str, input_fn: InputFn, steps: int | None
    ) -> Iterator[tuple[_Built, Iterator[Any]]]:
        batches = self._batches(input_fn)
        try:
            with waiting("Reading the first batch"):
                first = next(batches, None)
            if first is None:
                raise ValueError("input_fn gave no batch")
            yield (
                self._build(mode, first),
                itertools.islice(itertools.chain([first], batches), steps),
            )
        finally:
            if inspect.isgenerator(batches):
                batches.close()

    def _build(self, mode: str, example: Any) -> _Built:
        key = mode, frozenset(example[0])
        if key not in self._built:
            with self.runner.building(_PURPOSES[mode]):
                inputs = Inputs(tuple(example))
                self._built[key] = _Built(
                    inputs, self._model_fn(*inputs.tensors, mode, self.params)
                )
        return self._built[key]

    def _step(self, built: _Built, batch: Any, hooks: list[Any], state: TrainState) -> bool:
        """Runs one step between the hooks, and tells whether any of them asked to stop."""
        operation, feeds = built.spec.train_op, built.inputs.feed(batch)
        context = _train.SessionRunContext(
            _train.SessionRunArgs(operation, feeds), self.runner.session
        )
        requests = [hook.before_run(context) or _train.SessionRunArgs([]) for hook in hooks]
        options, metadata = tf.compat.v1.RunOptions(), tf.compat.v1.RunMetadata()
        for request in requests:
            feeds.update(request.feed_dict or {})
            options.MergeFrom(request.options or tf.compat.v1.RunOptions())
        fetches = [operation, state.report, *(request.fetches for request in requests)]
        state.can_save = False  # Until `state.step` says which step the weights are from.
        with built.inputs.announcing("the first step"):
            plain_step = self._plain_steps.get(built.inputs)
            if plain_step and all(_is_plain(request, state) for request in requests):
                _, report = plain_step(*batch)
                results: list[Any] = [report if x.fetches is state.report else [] for x in requests]
            else:
                _, report, *results = self.runner.session.run(fetches, feeds, options, metadata)
        state.observe(report)
        state.can_save = True
        for hook, result in zip(hooks, results, strict=True):
            hook.after_run(context, _train.SessionRunValues(result, options, metadata))
        return bool(context.stop_requested)


def _is_plain(request: Any, state: TrainState) -> bool:
    fetches = request.fetches
    is_served = fetches is state.report or (isinstance(fetches, list) and not fetches)
    return is_served and not request.feed_dict and request.options is None


@contextlib.contextmanager
def _saving_on_failure(state: TrainState) -> Iterator[None]:
    """Bad data, a failing hook or `sys.exit` does not lose the steps before it."""
    try:
        yield
    except MemoryError:
        raise  # The session may never answer again.
    except BaseException as error:
        second_ctrl_c = isinstance(error, KeyboardInterrupt) and state.signal
        # After any other error, the other ranks may be in the next step already.
        in_step = state.job.size == 1 or isinstance(error, CollectiveError)
        if state.can_save and in_step and not second_ctrl_c:
            state.interrupted = True
            state.save_now()
        raise
    finally:
        state.wait_for_saves()
