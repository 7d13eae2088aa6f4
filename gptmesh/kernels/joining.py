"""Joining each run of native calls in a graph into one node, which runs them as a program.

A call joins its device's open program. That is closed when a later call needs something that
TensorFlow, or another device, computes from its results. The calls' own nodes stay in the graph,
but nothing reads them any more.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from gptmesh.kernels import glue
from gptmesh.kernels.operation import Kernels, like, single_calls
from gptmesh.kernels.program import Call
from gptmesh.runtime import tf
from gptmesh.tf_private import replace_control_inputs, replace_input

_Results = TypeVar("_Results")

NODE_NAME = "program"
# A node keeps its inputs until it ends, so a program takes in only this many bytes of results,
# as far as their sizes are known.
_MOST_HELD_BYTES = 32 * 2**20


class _Member(NamedTuple):
    operation: tf.Operation
    kernel: str
    inputs: Mapping[str, tf.Tensor]
    settings: Mapping[str, float]
    after: Sequence[tf.Operation]

    @property
    def sources(self) -> list[tf.Operation]:
        return [*(x.op for x in self.inputs.values()), *self.after]


@dataclasses.dataclass(eq=False)
class _Program:
    device: str
    members: dict[tf.Operation, _Member] = dataclasses.field(default_factory=dict)
    turns: dict[tf.Operation, int] = dataclasses.field(default_factory=dict)
    held: dict[str, int] = dataclasses.field(default_factory=dict)

    def add(self, member: _Member) -> None:
        turn = len(self.members)
        # A gradient is added to its total, and measured, while it is still in the cache.
        if member.kernel == "sum_squares" or member.operation.type == "AddV2":
            turn = max((self.turns[x] for x in member.sources if x in self.turns), default=turn)
        self.members[member.operation], self.turns[member.operation] = member, turn

    def in_order(self) -> list[_Member]:
        return sorted(self.members.values(), key=lambda member: self.turns[member.operation])


def in_programs(kernels: Kernels | None, device: str, build: Callable[[], _Results]) -> _Results:
    """What `build` gives, a nest of tensors and operations, computed by as few nodes as can be.

    A node that names no device counts as being on `device`.
    """
    if kernels is None or not tf.compat.v1.control_flow_v2_enabled():  # Else a loop is a cycle.
        return build()
    graph = tf.compat.v1.get_default_graph()
    n_before = len(graph.get_operations())
    results = build()
    ends = [x for x in tf.nest.flatten(results) if isinstance(x, tf.Tensor | tf.Operation)]
    operations = _needed(graph.get_operations()[n_before:], ends)
    programs = _Grouping(single_calls(graph), device).group(operations)
    with tf.control_dependencies(None), tf.device(None):
        moved = _rewrite(kernels, operations, programs, ends)
    return tf.nest.map_structure(moved, results)


def _sources(operation: tf.Operation) -> list[tf.Operation]:
    return [*(x.op for x in operation.inputs), *operation.control_inputs]


def _needed(operations: Sequence[tf.Operation], ends: Iterable[Any]) -> list[tf.Operation]:
    needed = {x if isinstance(x, tf.Operation) else x.op for x in ends}
    for operation in reversed(operations):
        if operation in needed:
            needed.update(_sources(operation))
    return [x for x in operations if x in needed]


class _Grouping:
    def __init__(self, calls: Mapping[tf.Operation, Call], default_device: str) -> None:
        self._calls, self._default_device = calls, default_device
        self._open: dict[str, _Program] = {}
        self._closed: list[_Program] = []
        self._owner: dict[tf.Operation, _Program] = {}
        # For each of TensorFlow's operations that follows a call: the open programs it waits for.
        self._waits: dict[tf.Operation, set[_Program]] = {}

    def group(self, operations: Sequence[tf.Operation]) -> list[_Program]:
        """Each program comes after those that it needs."""
        leads_to_call: set[tf.Operation] = set()
        for operation in reversed(operations):
            passes_on = operation.type in glue.TYPES or operation.type == "Identity"
            if operation in self._calls or (passes_on and operation in leads_to_call):
                leads_to_call.update(_sources(operation))
        for operation in operations:
            member = self._as_member(operation, operation in leads_to_call)
            if not (member and self._join(member)):
                self._leave_out(operation)
        return [x for x in (*self._closed, *self._open.values()) if len(x.members) > 1]

    def _device_of(self, operation: tf.Operation) -> str:
        return operation.device or self._default_device

    def _as_member(self, operation: tf.Operation, leads_to_call: bool) -> _Member | None:
        if call := self._calls.get(operation):
            given = dict(zip(call.inputs, operation.inputs, strict=True))
            found: glue.Glue | None = glue.Glue(call.kernel, given, call.settings)
        elif operation.type == "AddV2" or (leads_to_call and operation.type in glue.TYPES):
            follows_call = any(map(self._follows_call, _sources(operation)))
            found = glue.as_glue(operation) if follows_call else None
        else:
            return None
        if found is None:
            return None
        after: list[tf.Operation] = []

        def only_orders(other: tf.Operation) -> bool:
            """A program does that too. An identity of another device's tensor also moves it."""
            sides = [other, other.inputs[0].op] if other.type == "Identity" else []
            return set(map(self._device_of, sides)) == {self._device_of(operation)}

        def origin(x: tf.Tensor) -> tf.Tensor:
            while only_orders(x.op):
                wait_for(x.op.control_inputs)
                x = x.op.inputs[0]
            return x

        def wait_for(others: Iterable[tf.Operation]) -> None:
            after.extend(origin(x.outputs[0]).op if x.type == "Identity" else x for x in others)

        wait_for(operation.control_inputs)
        inputs = {name: origin(x) for name, x in found.inputs.items()}
        return _Member(operation, found.kernel, inputs, found.settings, after)

    def _follows_call(self, operation: tf.Operation) -> bool:
        return operation in self._owner or operation in self._waits

    def _awaited(self, sources: Iterable[tf.Operation]) -> set[_Program]:
        """The open programs that these are in, or wait for."""
        found: set[_Program] = set()
        for source in sources:
            found |= (
                {self._owner[source]} if source in self._owner else self._waits.get(source, set())
            )
        return {x for x in found if self._open.get(x.device) is x}

    def _close(self, programs: Iterable[_Program]) -> None:
        self._closed += [self._open.pop(name) for name in sorted(x.device for x in programs)]

    def _join(self, member: _Member) -> bool:
        device = self._device_of(member.operation)
        own = self._open[device].members if device in self._open else {}
        awaited = self._awaited(x for x in member.sources if x not in own)
        is_glue = member.operation not in self._calls
        if is_glue and (awaited or not any(x.op in own for x in member.inputs.values())):
            return False
        self._close(awaited)
        program = self._open.setdefault(device, _Program(device))
        for x in member.inputs.values():
            if self._follows_call(x.op) and x.op not in program.members:
                program.held[x.name] = (x.shape.num_elements() or 0) * x.dtype.size
        program.add(member)
        self._owner[member.operation] = program
        if sum(program.held.values()) > _MOST_HELD_BYTES:
            self._close([program])
        return True

    def _leave_out(self, operation: tf.Operation) -> None:
        sources = _sources(operation)
        if any(map(self._follows_call, sources)):
            self._waits[operation] = self._awaited(sources)
            if operation.type.startswith("Collective"):  # It is to overlap the calls after it.
                self._close(self._waits[operation])


def _rewrite(
    kernels: Kernels,
    operations: Sequence[tf.Operation],
    programs: Sequence[_Program],
    ends: Sequence[Any],
) -> Callable[[Any], Any]:
    """Adds a node for each program, and makes the rest read those. Maps the old to the new."""
    owner = {operation: program for program in programs for operation in program.members}
    needed = {x if isinstance(x, tf.Operation) else x.op for x in ends}
    leaving = {x.name for x in ends if isinstance(x, tf.Tensor)}
    for operation in reversed(operations):
        if program := owner.get(operation):
            member = program.members[operation]
            needed.update(member.sources)
            leaving.update(x.name for x in member.inputs.values() if x.op not in program.members)
        elif operation in needed:
            needed.update(_sources(operation))
            leaving.update(x.name for x in operation.inputs)
    nodes: dict[_Program, tf.Operation] = {}
    outputs: dict[str, tf.Tensor] = {}

    def moved(x: Any) -> Any:
        if isinstance(x, tf.Operation):
            return nodes[owner[x]] if x in owner else x
        return outputs[x.name] if isinstance(x, tf.Tensor) and x.op in owner else x

    for program in programs:
        nodes[program], names = _add_node(kernels, program, leaving, moved)
        outputs.update(zip(names, nodes[program].outputs, strict=True))
    for operation in owner:
        if any(x.dtype == tf.resource for x in operation.inputs):
            operation.graph.prevent_fetching(operation)  # It would make its update once more.
    for operation in (x for x in operations if x in needed and x not in owner):
        for index, x in enumerate(list(operation.inputs)):
            if x.op in owner:
                replace_input(operation, index, moved(x))
        if any(x in owner for x in operation.control_inputs):
            replace_control_inputs(operation, dict.fromkeys(map(moved, operation.control_inputs)))
    return moved


def _add_node(
    kernels: Kernels, program: _Program, leaving: set[str], moved: Callable[[Any], Any]
) -> tuple[tf.Operation, list[str]]:
    """Also gives the names of the tensors that its outputs replace."""
    members = _reading_variables_in_place(program.in_order())
    read = (x for member in members for x in member.inputs.values())
    inputs = {x.name: x for x in read if x.op not in program.members}
    results = {x.name: x for member in members for x in member.operation.outputs}
    number = {name: index for index, name in enumerate([*inputs, *results])}
    calls = [
        Call(
            member.kernel,
            {name: number[x.name] for name, x in member.inputs.items()},
            {**member.settings, "threads": kernels.threads},
            [x.dtype.as_datatype_enum for x in member.operation.outputs],
            f"{program.device}@{member.operation.name}",
        )
        for member in members
    ]
    names = [name for name in results if name in leaving] or list(results)[-1:]  # It needs one.
    after = (x for member in members for x in member.after if x not in program.members)
    with tf.device(program.device), tf.control_dependencies(dict.fromkeys(map(moved, after))):
        outputs = {number[name]: like(results[name]) for name in names}
        given = list(map(moved, inputs.values()))
        return kernels.run_program(given, calls, outputs, NODE_NAME), names


def _reading_variables_in_place(members: Sequence[_Member]) -> list[_Member]:
    """TensorFlow would copy a variable that the program both took the value of and updated."""
    # From the end, so that only the calls before a variable's update read it in place.
    updated: dict[str, tf.Tensor] = {}
    changed = []

    def direct(x: tf.Tensor) -> tf.Tensor:
        is_read = x.op.type == "ReadVariableOp" and not x.op.control_inputs
        return updated.get(x.op.inputs[0].name, x) if is_read else x

    for member in reversed(members):
        inputs = {name: direct(x) for name, x in member.inputs.items()}
        # Any other reader of such a value must still get the one from before the update.
        reads = [x.op for name, x in member.inputs.items() if inputs[name] is not x]
        changed.append(member._replace(inputs=inputs, after=[*member.after, *reads]))
        updated |= {x.name: x for x in member.inputs.values() if x.dtype == tf.resource}
    return changed[::-1]
