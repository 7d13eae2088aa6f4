"""Scoring answers with a config's `rewards`. A plug-in's function is called as TRL calls it."""

import asyncio
import copy
import functools
import inspect
import math
import numbers
import os
import sysconfig
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gptmesh.cluster.job import Job
from gptmesh.config import Config, plugins
from gptmesh.config.messages import show, suggest
from gptmesh.data.readers.prompts import GivenPrompt
from gptmesh.errors import CollectiveError, InputError, for_caller, option
from gptmesh.eval.built_in_rewards import BUILT_IN_REWARDS, expected_of
from gptmesh.eval.reasoning import conclusion
from gptmesh.eval.tool_calls import CallMatcher
from gptmesh.sampling.answers import Answer
from gptmesh.tokenizer import Tokenizer

_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids")
_WANTED = "Return a list with a finite number, or None, for each completion."
_LIBRARIES = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))


class Rewards:
    """`tokenizer` has the chat template, which says how the model writes a tool call."""

    def __init__(self, config: Config, job: Job, tokenizer: Tokenizer | None = None) -> None:
        self.weights: dict[str, float] = config.rewards.to_json()
        self._job, self._calls = job, CallMatcher(tokenizer)
        self._end = tokenizer.eos_token if tokenizer else ""
        self._columns: dict[str, None] = {}  # Of all rows so far, since a batch may lack one.
        registered = plugins.registered("reward")
        known = [*BUILT_IN_REWARDS, *registered]
        for name in (name for name in self.weights if name not in known):
            how = for_caller("load it with --plugin FILE", "call gptmesh.register_reward first")
            raise InputError(
                f'"rewards" has {show(name)}, which is no known reward. '
                f"{suggest(name, known, 'Use ' + ', '.join(known) + '.')} If it is your own, {how}."
            )
        self._functions = {name: registered[name] for name in self.weights if name in registered}

    def require_answers(self, prompts: Sequence[GivenPrompt]) -> None:
        """Refuses rows among which a reward would find nothing to score."""
        if not prompts:
            return
        self._note_columns(prompts)
        where = f"{prompts[0].origin} and the rows after it"
        for name in filter(BUILT_IN_REWARDS.__contains__, self.weights):
            reward = BUILT_IN_REWARDS[name]
            if all(reward("", expected_of(x), self._calls) is None for x in prompts):
                lacked = "answer that holds a number" if name == "last_number" else "answer"
                raise InputError(
                    f'{where}: none has an {lacked}, which the reward "{name}" compares with. '
                    f"Name its field, as in {option('columns', 'completion=FIELD')}."
                )
        for name, function in self._functions.items():
            for parameter in _required(function):
                if parameter not in (given := [*_ALWAYS_GIVEN, *self._columns]):
                    raise InputError(
                        f'{where}: none has the field "{parameter}", which the reward "{name}" '
                        f"takes. It can take {', '.join(x[:40] for x in given[:20])}. Rename the "
                        "parameter, or give it a default."
                    )

    def score(self, answers: Sequence[Answer]) -> dict[str, np.ndarray]:
        """By name, with NaN for an answer that a reward passes over. Every process must call it."""
        found = self._from_chief(answers, list(self.weights))
        return {name: np.array(found[name], np.float64) for name in self.weights}

    def exact_matches(self, answers: Sequence[Answer]) -> np.ndarray:
        """The reward `exact_match`, whether or not the config names it."""
        return np.array(self._from_chief(answers, ["exact_match"])["exact_match"], np.float64)

    def total(self, scores: Mapping[str, np.ndarray]) -> np.ndarray:
        """The weighted sum. It is NaN only for an answer that every reward passes over."""
        weighted = np.array([weight * scores[name] for name, weight in self.weights.items()])
        return np.where(np.isnan(weighted).all(0), np.nan, np.nansum(weighted, 0))

    def _from_chief(self, answers: Sequence[Answer], names: list[str]) -> dict[str, Any]:
        def attempt() -> dict[str, Any] | str:
            try:
                return {name: self._values(name, answers) if answers else [] for name in names}
            except (CollectiveError, InputError) as error:
                return str(error)

        found = self._job.from_chief("rewards", attempt)
        if isinstance(found, str):
            raise CollectiveError(found)
        return found

    def _values(self, name: str, answers: Sequence[Answer]) -> list[float | None]:
        if reward := BUILT_IN_REWARDS.get(name):
            pairs = ((conclusion(x), expected_of(x.question.given, self._end)) for x in answers)
            return [_number(reward(*pair, self._calls)) for pair in pairs]
        function = self._functions[name]
        arguments = self._arguments(function, answers)
        try:
            result = function(**arguments)
            result = _awaited(result) if inspect.isawaitable(result) else result
            result = list(result) if inspect.isgenerator(result) or type(result) is map else result
        except (Exception, SystemExit) as error:
            raise CollectiveError(
                f'the reward "{name}" raised {_describe(error)} Correct the function, or let it '
                "give None for an answer that it cannot score."
            ) from None
        return _checked(name, result, answers)

    def _arguments(self, function: Callable[..., Any], answers: Sequence[Answer]) -> dict[str, Any]:
        rows = [answer.question.given for answer in answers]
        self._note_columns(rows)
        names = [*_required(function), *self._columns]
        given = {name: [row.fields.get(name) for row in rows] for name in names}
        given["prompts"] = [row.last_text if row.asks_in_text else row.asked for row in rows]
        given["completions"] = [
            x.text if row.asks_in_text else [{"role": "assistant", "content": x.text}]
            for row, x in zip(rows, answers, strict=True)
        ]
        given["completion_ids"] = [[*map(int, answer.tokens)] for answer in answers]
        parameters = _parameters(function)
        if not any(x.kind is x.VAR_KEYWORD for x in parameters):
            given = {x.name: given[x.name] for x in parameters if x.name in given}
        # One copy for each answer, since the function may change what it is given.
        return {name: [*map(copy.deepcopy, values)] for name, values in given.items()}

    def _note_columns(self, rows: Iterable[GivenPrompt]) -> None:
        self._columns |= {name: None for row in rows for name in row.fields if name != "prompt"}


def mean_score(scores: np.ndarray) -> float:
    """Over the answers that were scored."""
    return math.nan if np.isnan(scores).all() else float(np.nanmean(scores))


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # One that is written in C may not say.
        return [inspect.Parameter("columns", inspect.Parameter.VAR_KEYWORD)]


def _required(function: Callable[..., Any]) -> list[str]:
    named = (x for x in _parameters(function) if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL))
    return [x.name for x in named if x.default is x.empty]


def _checked(name: str, result: Any, answers: Sequence[Answer]) -> list[float | None]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple | range):
        raise CollectiveError(f'the reward "{name}" gave {show(values)}, not a list. {_WANTED}')
    if len(values) != len(answers):
        raise CollectiveError(
            f'the reward "{name}" gave {len(values)} values for {len(answers)} answers. {_WANTED}'
        )
    scores = [_number(value) for value in values]
    for value, score, answer in zip(values, scores, answers, strict=True):
        if score is not None and not math.isfinite(score):
            raise CollectiveError(
                f'the reward "{name}" gave {show(value)} for an answer to '
                f"{answer.question.given.origin}. {_WANTED}"
            )
    return scores


def _number(value: Any) -> float | None:
    """NaN for what is no number."""
    if value is None:
        return None
    try:
        value = value.item() if hasattr(value, "item") else value
        return float(value) if isinstance(value, numbers.Number) else math.nan  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return math.nan


def _describe(error: BaseException) -> str:
    """The error, and the last line of the user's own code that led to it."""
    frames = [x for x in traceback.extract_tb(error.__traceback__) if x.filename != __file__]
    own = [x for x in frames if not x.filename.startswith((*_LIBRARIES, "<frozen"))] or frames
    where = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
    what = " ".join(str(error).split())[:500].rstrip(".")
    return f"{type(error).__name__}{where}{': ' if what else ''}{what}."


def _awaited(result: Awaitable[Any]) -> Any:
    async def outcome() -> tuple[Any, BaseException | None]:
        try:
            return await result, None
        except SystemExit as error:  # It would end the loop, and leave us waiting.
            return None, error

    value, error = asyncio.run_coroutine_threadsafe(outcome(), _event_loop()).result()
    if error:
        raise error
    return value


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """It has its own thread, as a notebook's is in use, and lasts, as a client is tied to one."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop
