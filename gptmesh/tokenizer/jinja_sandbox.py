"""Renders Jinja templates as transformers does, in a process with limits on time and memory.

A chat template is a stranger's code. Jinja's sandbox keeps it from Python's internals, but not
from looping or filling the memory, and only the kernel can stop every way of doing those. The
child process runs this file and spans.py by themselves, so neither imports anything from gptmesh.
"""

import atexit
import contextlib
import datetime
import functools
import json
import os
import resource
import runpy
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

CPU_SECONDS = 2
MEMORY_BYTES = 1 << 30
# The output may be this many characters, plus a multiple of the input's length.
OUTPUT_CHARACTERS, OUTPUT_PER_INPUT = 1 << 20, 16

_CHILD = "import runpy, sys; sys.path[:] = sys.argv[2:]; runpy.run_path(sys.argv[1])['serve']()"


class TemplateFailure(Exception):
    """Its message continues the sentence "The template ..."."""


class Job(NamedTuple):
    template: str
    variables: dict[str, Any]  # Of JSON's types only.
    # The last arguments of `cut_into_examples`. Without them the result is one rendering.
    to_cut: Sequence[Any] = ()


class _Renderer:
    """The parent's end: one JSON line out, and one back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None

    def ask(self, request: bytes) -> bytes:
        with self._lock:
            reply = b""
            try:
                self._child = self._child or subprocess.Popen(
                    [sys.executable, "-I", "-c", _CHILD, __file__, *filter(None, sys.path)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    bufsize=1 << 20,  # Few large reads, since each one waits for the GIL.
                    start_new_session=True,  # Ctrl-C is for the parent.
                )
                assert self._child.stdin and self._child.stdout
                with contextlib.suppress(BrokenPipeError):
                    self._child.stdin.write(request)
                    self._child.stdin.flush()
                    reply = self._child.stdout.readline()
            finally:
                # After an interruption, the next request would get this one's reply.
                status = None if reply.endswith(b"\n") else self.close()
        if status == -signal.SIGPROF:
            raise TemplateFailure(f"runs for more than {CPU_SECONDS} seconds")
        if status is not None:
            raise TemplateFailure(f"ended the process that renders it, with status {status}")
        return reply

    def close(self) -> int | None:
        child, self._child = self._child, None
        if child is None:
            return None
        with contextlib.suppress(BrokenPipeError), child:
            child.kill()
        return child.wait()


@functools.cache
def _renderer(pid: int) -> _Renderer:
    """One for each process, since a fork must not share its parent's pipes."""
    renderer = _Renderer()
    atexit.register(renderer.close)
    return renderer


def run(jobs: Sequence[Job], now: float) -> list[Any]:
    """Each job's result. `now` is the time that `strftime_now` gives."""
    templates = list(dict.fromkeys(job.template for job in jobs))
    numbered = [(templates.index(job.template), *job[1:]) for job in jobs]
    request = json.dumps([templates, numbered, now]).encode() + b"\n"
    results, failure = json.loads(_renderer(os.getpid()).ask(request))
    if failure:
        raise TemplateFailure(failure)
    return list(results)


def serve() -> None:
    """The child's end. It stops when its input does."""
    with contextlib.suppress(ValueError):  # The limit is lower already, or macOS refuses it.
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    environment = _environment()

    @functools.lru_cache
    def compiled(source: str) -> Any:
        template = environment.from_string(source)
        template.globals = dict(template.globals)  # A ChainMap is slow to copy.
        return template

    spans = runpy.run_path(os.path.join(os.path.dirname(__file__), "spans.py"))

    def result_of(template: str, variables: dict[str, Any], to_cut: list[Any], limit: int) -> Any:
        def render(messages: Any, prompted: bool) -> str:
            # The timer counts processor time, so a busy machine fails no template.
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
            own = {"messages": messages, "add_generation_prompt": prompted}
            text = str(compiled(template).render(variables | own))
            if len(text) > limit:
                raise TemplateFailure(f"writes more than {limit:,} characters")
            return text

        if to_cut:
            return spans["cut_into_examples"](render, variables["messages"], *to_cut)
        return render(variables["messages"], variables["add_generation_prompt"])

    for line in sys.stdin.buffer:
        try:
            templates, jobs, now = json.loads(line)
            clock = {"strftime_now": datetime.datetime.fromtimestamp(now).strftime}
            limit = OUTPUT_CHARACTERS + OUTPUT_PER_INPUT * len(line)
            results = [result_of(templates[i], x | clock, to_cut, limit) for i, x, to_cut in jobs]
            reply = json.dumps([results, None])
        except (spans["Unfit"], TemplateFailure) as error:
            reply = json.dumps([None, str(error)])
        except Exception as error:
            reply = json.dumps([None, _describe(error)])
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.buffer.write(reply.encode() + b"\n")
        sys.stdout.buffer.flush()


def _describe(error: Exception) -> str:
    import jinja2.sandbox

    said = " ".join(str(error)[:300].split()).rstrip(".")
    if isinstance(error, MemoryError):
        return f"needs more than {MEMORY_BYTES >> 20} MB of memory"
    if isinstance(error, jinja2.TemplateSyntaxError):
        return f"is not valid Jinja at line {error.lineno} ({said})"
    if isinstance(error, jinja2.sandbox.SecurityError):
        return f"does what no template may ({said})"
    if type(error) is jinja2.TemplateError:
        return f"refuses the conversation ({said}). Change the conversation"
    return f"fails ({type(error).__name__}: {said})"


def _environment() -> Any:
    import jinja2.ext
    import jinja2.sandbox

    class Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
        known_safe: dict[tuple[type, str], bool] = {}  # noqa: RUF012

        def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
            """Cached: Jinja's check is slow, and depends only on the type and the name."""
            if (key := (type(obj), attr)) not in self.known_safe:
                self.known_safe[key] = super().is_safe_attribute(obj, attr, value)
            return self.known_safe[key]

        def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
            # Jinja would print nothing, and fail only if the value were used further.
            raise jinja2.sandbox.SecurityError(f"it uses {type(obj).__name__}.{attribute}")

    class Generation(jinja2.ext.Extension):
        """Accepts `{% generation %}`, and writes what it encloses."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> jinja2.nodes.Node:
            line = next(parser.stream).lineno
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            return jinja2.nodes.Scope(body, lineno=line)

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(
        value: Any,
        ensure_ascii: bool = False,
        indent: Any = None,
        separators: Any = None,
        sort_keys: bool = False,
    ) -> str:
        """Jinja's own escapes HTML and sorts the keys."""
        layout = {"indent": indent, "separators": separators, "sort_keys": sort_keys}
        return json.dumps(value, ensure_ascii=ensure_ascii, **layout)

    environment = Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = tojson
    environment.globals["raise_exception"] = raise_exception
    return environment
