"""One graph and one session, in which every step shares one copy of the weights."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gptmesh.cluster.engine import on_xla
from gptmesh.cluster.job import Job
from gptmesh.errors import InputError
from gptmesh.estimator.restore import model_binder
from gptmesh.mesh.session import default_store, open_session
from gptmesh.mesh.tracing import leaves, placeholder_like
from gptmesh.mesh.variables import VariableStore
from gptmesh.runs.checkpoint import Piece, Snapshot
from gptmesh.runtime import not_collecting, tf
from gptmesh.steps.binding import BoundModel
from gptmesh.tf_private import abandon_session, session_callable
from gptmesh.waiting import waiting


class Inputs:
    """Placeholders for a nest of arrays, whose sizes may vary. A None in it stays None."""

    def __init__(self, example: Any) -> None:
        self.tensors = tf.nest.map_structure(placeholder_like, example)
        self.leaves, self._has_run = leaves(self.tensors), False

    def feed(self, arrays: Any) -> dict[tf.Tensor, Any]:
        return dict(zip(self.leaves, leaves(arrays), strict=True))

    def announcing(self, what: str) -> contextlib.AbstractContextManager[Any]:
        """For a run on these inputs. Only the first is announced, as it is the one to compile."""
        has_run, self._has_run = self._has_run, True
        return contextlib.nullcontext() if has_run else waiting(f"Compiling and running {what}")


class Runner:
    def __init__(self, params: Mapping[str, Any]) -> None:
        self.params, self.job = dict(params), Job.of(params)
        self.graph, self._is_closed = tf.Graph(), False
        self._have_weights: set[Inputs] = set()  # Of the steps whose hooks have loaded theirs.
        with self.graph.as_default():
            self.store = default_store()
        with waiting("Starting the devices"):
            self.session = open_session(self.graph, self.params["config"], self.job)

    def build(
        self,
        purpose: str,
        step: Callable[..., Any],
        *examples: Any,
        reference: bool = False,
        model: BoundModel | None = None,
        constants: Sequence[int] = (),
    ) -> Callable[..., Any]:
        """`step(model, *tensors)` as a function of arrays like `examples`.

        With `reference`, the model has the second model that its objective compares with.
        A given `model` is reused, and this step loads no weights for it. Each collective on a mesh
        waits for the one built before it, so only one of the steps that share it may communicate.
        `constants` are as in `XlaFunction`.
        """
        with self.building(purpose):
            inputs, hooks = Inputs(examples), []
            if model is None:
                binder = model_binder(self.params, reference=reference)
                model, hooks = binder.declare() if on_xla() else binder.bind(), binder.hooks
            if on_xla():
                call: Callable[..., Any] = binder.on_xla(step, *examples, constants=constants)
            else:
                outputs = model.mesh.in_programs(functools.partial(step, model, *inputs.tensors))
                call = self.in_session(inputs, outputs)

        def run(*arrays: Any) -> Any:
            return self._checked(inputs, leaves(arrays), hooks, lambda: call(*arrays))

        return run

    def in_session(self, inputs: Inputs, outputs: Any) -> Callable[..., Any]:
        """From arrays to the outputs' values, with less work in Python than `session.run`."""
        fetches, dtypes = tf.nest.flatten(outputs), [x.dtype.as_numpy_dtype for x in inputs.leaves]
        prepared = functools.cache(lambda: session_callable(self.session, inputs.leaves, fetches))
        is_flat = isinstance(outputs, list) and not any(map(tf.nest.is_nested, outputs))

        def call(*arrays: Any) -> Any:
            found = prepared()(*map(np.asarray, leaves(arrays), dtypes))
            return found if is_flat else tf.nest.pack_sequence_as(outputs, found)

        return call

    @contextlib.contextmanager
    def building(self, purpose: str) -> Iterator[None]:
        with not_collecting(), waiting(f"Building the {purpose} graph"), self.graph.as_default():
            yield

    def start(self, hooks: Sequence[Any]) -> None:
        with self.graph.as_default():
            for hook in hooks:
                hook.begin()
            for hook in hooks:
                hook.after_create_session(self.session, None)

    def run(self, outputs: Any, inputs: Inputs, arrays: Any, hooks: Sequence[Any] = ()) -> Any:
        feeds = inputs.feed(arrays)
        return self._checked(
            inputs, feeds.values(), hooks, lambda: self.session.run(outputs, feeds)
        )

    def _checked(
        self, inputs: Inputs, values: Iterable[Any], hooks: Sequence[Any], run: Callable[[], Any]
    ) -> Any:
        """Every process must have the same `values`. `hooks` first load any missing weights."""
        if self._is_closed:
            raise InputError("this model is closed. Load it again.")
        with self.job.depending_on_others():
            self.job.require_same_input(values)
            if inputs not in self._have_weights:
                self.start(hooks)
                self._have_weights.add(inputs)
            with inputs.announcing("the first batch"):
                return run()

    def restore(self, snapshot: Snapshot) -> None:
        """Makes later calls use these weights."""
        self.params["start"] = snapshot
        self.store.loaded.clear()
        self._have_weights.clear()

    def fetch_variables(self) -> Iterator[Piece]:
        return self.store.fetch(self.session, self.store.variables)

    @property
    def may_tidy(self) -> bool:
        """Whether to free memory by running the session. After a failure that may never end."""
        return not (self._is_closed or self.job.server or sys.exc_info()[1])

    def close(self) -> None:
        if isinstance(sys.exc_info()[1], MemoryError):
            # TensorFlow then counts the failed call as running, and would wait for it without end.
            abandon_session(self.session)
        elif self.may_tidy:
            for store in VariableStore.all_of(self.graph):
                store.empty_packed(self.session)
        self._is_closed = True
        self.session.close()
        for store in VariableStore.all_of(self.graph):
            store.free()
