"""Conversations to ids under a model's chat template, and which of the ids are the assistant's."""

import functools
import logging
import os
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gptmesh.errors import InputError
from gptmesh.tokenizer import jinja_sandbox
from gptmesh.tokenizer.messages import Message, Tools, normalized, normalized_tools
from gptmesh.tokenizer.offsets import encode_pair, ids_of, located
from gptmesh.tokenizer.special_tokens import Markers
from gptmesh.tokenizer.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

Messages = Sequence[Mapping[str, Any]]

# A conversation whose parts are easy to find in what a template makes of it.
_QUESTION, _ANSWER, _FOLLOW_UP = "7301946528", "8412057639", "9523168740"
_PROBE = [
    {"role": "user", "content": _QUESTION},
    {"role": "assistant", "content": _ANSWER},
    {"role": "user", "content": _FOLLOW_UP},
]
# Unicode reserves it for a program's own use. Here it breaks a marker's spelling in a message.
_BREAK = "\ufdd0"
# Added tokens such as <tool_call> are markers, though tokenizers do not call them special.
_BRACKETED = re.compile(r"[<\[].+[>\]]")


class _TurnFormat(NamedTuple):
    """What a template writes around the assistant's turn, with markers as their stand-ins."""

    generation_prompt: str
    header: str  # As much of the generation prompt as earlier turns have too.
    before_answer: str  # All that follows a question, spelled out, less the spaces around it.
    closing_markers: tuple[str, ...]
    closing_text: str  # If no marker closes a turn.
    next_header: str  # Likewise.


class ChatTemplate:
    """Gives the ids of transformers' `apply_chat_template`, so it adds no BOS of its own.

    A marker that the template writes is a token, and the same spelling in a message is text.
    """

    def __init__(
        self, tokenizer: Tokenizer, sources: dict[str, str], variables: Mapping[str, Any]
    ) -> None:
        self._tokenizer, self._sources = tokenizer, sources
        self._variables = {**tokenizer.named_tokens(), **variables}
        self._now = time.time()  # Every rendering has the same date.
        self._warned: set[str] = set()
        self._tried_roles = {"user", "assistant"}
        plain = self._run(_PROBE, None, False)
        source = "".join(sources.values())
        added = tokenizer.added_tokens()
        spellings = {
            token.content: token_id
            for token_id, token in added.items()
            if (token.special and len(token.content) > 1)
            or (_BRACKETED.fullmatch(token.content) and token.content in source + plain)
        }
        # The assistant itself writes some, such as <think>, and a template may look for them.
        self._assistants_own = frozenset(
            spelling
            for spelling, token_id in spellings.items()
            if spelling not in plain
            and (not added[token_id].special or f"split('{spelling}')" in source.replace('"', "'"))
        )
        self._markers = Markers(tokenizer.to_json(), spellings)

    @classmethod
    def of(cls, tokenizer: Tokenizer, variables: Mapping[str, Any] | None = None) -> "ChatTemplate":
        """`variables` are given to the template too, such as Qwen3's `enable_thinking`."""
        stored = tokenizer.settings.tokenizer_config.get("chat_template")
        if not stored:
            raise InputError(
                "the model's tokenizer has no chat template. Use a chat model, or name a Jinja "
                "file with --set chat_template=FILE."
            )
        return cls(tokenizer, _by_name(stored), variables or {})

    @property
    def closing_ids(self) -> tuple[int, ...]:
        """The tokens with which the template closes the assistant's turn."""
        return tuple(self._markers.ids[marker] for marker in self._format.closing_markers)

    @property
    def stop_text(self) -> str:
        """What ends an answer where the template has no closing token. It may be empty."""
        return self._markers.spelled(self._format.closing_text or self._format.next_header)

    def render(
        self, messages: Messages, tools: Any = None, add_generation_prompt: bool = False
    ) -> str:
        return self._run(normalized(messages), normalized_tools(tools), add_generation_prompt)

    def encode(
        self, messages: Messages, tools: Any = None, add_generation_prompt: bool = False
    ) -> list[int]:
        text = self._render(*self._escaped(messages, tools), add_generation_prompt)
        return list(ids_of(text, self._encode).tolist())

    def render_for_encoding(self, messages: Messages, continue_last: bool = False) -> str:
        """A prompt that must travel as text. Unlike `render`, it breaks the markers in messages.

        With `continue_last` it ends inside the last message, as in transformers.
        """
        turns, _ = self._escaped(messages, None)
        if continue_last:
            turns[-1]["content"] += _ANSWER + " "
        text = self._run(turns, None, not continue_last)
        if continue_last:
            text, found, rest = text.rpartition(_ANSWER)
            if not found:
                raise _turn_not_found(len(turns) - 1)
            text = text if rest.startswith(" ") else text.rstrip()  # The template trims messages.
        return self._markers.with_break(text, _BREAK)

    def wrote(self, text: str) -> bool:
        """Whether `text` holds what the template puts between a question and its answer."""
        return self._format.before_answer in text

    def encode_rendered(self, text: str) -> list[int]:
        """The ids of a text from `render_for_encoding`."""
        return list(ids_of(self._with_stand_ins(text), self._encode).tolist())

    def encode_pair(self, rendered: str, completion: str) -> tuple[list[int], int]:
        """Like `Tokenizer.encode_pairs`, for a text from `render_for_encoding` and a plain one."""
        prompt = self._with_stand_ins(rendered)
        rest = self._markers.with_stand_ins(self._markers.escaped(completion, self._assistants_own))
        return encode_pair(prompt, rest, self._encode)

    def _with_stand_ins(self, rendered: str) -> str:
        return self._markers.with_stand_ins(rendered).replace(_BREAK, "")

    def encode_for_training(
        self, messages: Messages, tools: Any = None, first_trained_turn: int = 0
    ) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        """The ids, and which of them are the assistant's turns, each with its closing token.

        Messages before the index `first_trained_turn` are not trained, nor those of `weight` 0.
        """
        turns, tools = self._escaped(messages, tools)
        text = self._render(turns, tools)
        spans = [
            span
            for i, span in self._assistant_spans(turns, tools, text).items()
            if i >= first_trained_turn and turns[i].get("weight") != 0
        ]
        all_ids, all_trained = [], []
        for ids, starts, ends in located(text, self._encode):
            trained = np.zeros(len(ids), np.bool_)
            for start, end in spans:
                # A token that straddles the start is the answer's, unless it is the header's
                # marker, which may have taken in the answer's leading space.
                inside = np.flatnonzero((ends > start) & (starts < end))
                if len(inside) and self._markers.pattern.search(text, starts[inside[0]], start):
                    inside = inside[1:]
                trained[inside] = True
            all_ids.append(ids)
            all_trained.append(trained)
        return np.concatenate(all_ids), np.concatenate(all_trained)

    def _escaped(self, messages: Messages, tools: Any) -> tuple[list[Message], Tools]:
        escape, given = self._markers.escaped, normalized(messages)
        turns, tools = escape(given), escape(normalized_tools(tools))
        for turn, message in zip(turns, given, strict=True):
            if turn["role"] == "assistant" and turn["content"] != message["content"]:
                turn["content"] = escape(message["content"], keep=self._assistants_own)
        if tools:
            self._warn_if_unused("tools", tools)
        for field in ("tool_calls", "function_call"):  # The second is OpenAI's older form.
            if any(field in turn for turn in turns):
                self._warn_if_unused(field, tools)
        self._warn_of_dropped_roles(turns, tools)
        return turns, tools

    def _warn_of_dropped_roles(self, turns: list[Message], tools: Tools) -> None:
        for i, turn in enumerate(turns):
            if turn["role"] not in self._tried_roles:
                marked = [*turns[:i], turn | {"content": _FOLLOW_UP}, *turns[i + 1 :]]
                if _FOLLOW_UP not in self._run(marked, tools, False):
                    logger.warning('The chat template leaves out "%s" messages.', turn["role"])
                self._tried_roles.add(turn["role"])

    def _warn_if_unused(self, field: str, tools: Tools) -> None:
        if field not in self._warned and field not in self.source(tools):
            self._warned.add(field)
            logger.warning('The chat template has no place for "%s", and leaves them out.', field)

    def source(self, tools: Tools = None) -> str:
        name = "tool_use" if tools is not None and "tool_use" in self._sources else "default"
        return self._sources[name]

    def _run(self, turns: list[Message], tools: Tools, add_generation_prompt: bool) -> str:
        variables = self._variables | {
            "messages": turns,
            "tools": tools,
            "documents": None,
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            return jinja_sandbox.render(self.source(tools), variables, self._now)
        except jinja_sandbox.TemplateFailure as failure:
            fix = "Use" if turns[0] is _PROBE[0] else "Change the conversation, or use"
            raise InputError(
                f"the chat template {failure}. {fix} another template: --set chat_template=FILE."
            ) from None
        except TypeError as error:
            raise InputError(
                f"the conversation is not plain data ({error}). Give only what JSON can hold."
            ) from None

    def _render(self, turns: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        """Takes escaped turns, and gives a text in which the template's markers are stand-ins."""
        return self._markers.with_stand_ins(self._run(turns, tools, prompt))

    def _encode(self, text: str) -> Any:
        try:
            return self._markers.encoder.encode(text, add_special_tokens=False)
        except Exception:
            self._tokenizer.refuse_unknown_character([self._markers.pattern.sub("", text)])
            raise

    @functools.cached_property
    def _format(self) -> _TurnFormat:
        asked, prompted = self._render(_PROBE[:1]), self._render(_PROBE[:1], prompt=True)
        answered, continued = self._render(_PROBE[:2]), self._render(_PROBE)
        if not (_QUESTION in prompted and _ANSWER in answered and _ANSWER in continued):
            raise InputError(
                'the chat template leaves out the "content" of messages. '
                "Use another template: --set chat_template=FILE."
            )
        start = len(_shared(asked, prompted))
        header = _shared(prompted, continued.partition(_ANSWER)[0])[start:]
        after_question = (text.partition(_QUESTION)[2] for text in (prompted, answered))
        before_answer = self._markers.spelled(_shared(*after_question)).strip()
        opening = prompted[start:], header, before_answer
        at_end = answered.partition(_ANSWER)[2]
        in_between = continued.partition(_ANSWER)[2].partition(_FOLLOW_UP)[0]
        firsts = [self._markers.pattern.search(text) for text in (in_between, at_end)]
        if firsts[0] and firsts[1]:
            markers = tuple(dict.fromkeys((firsts[0][0], firsts[1][0])))
            return _TurnFormat(*opening, markers, "", "")
        closing = _shared(at_end, in_between).strip()
        return _TurnFormat(*opening, (), closing, in_between.strip())

    @functools.cached_property
    def _closing(self) -> re.Pattern[str] | None:
        """The model's other end tokens count too: Llama 3.1 closes a tool call with its own."""
        if not self.closing_ids:
            return None
        ids = {*self.closing_ids, *self._tokenizer.eos_ids}
        return re.compile("|".join(m for m, i in self._markers.ids.items() if i in ids))

    def _assistant_spans(
        self, turns: list[Message], tools: Tools, text: str
    ) -> dict[int, tuple[int, int]]:
        """Where each of the assistant's turns lies in `text`, by its index.

        `{% generation %}` tags are not consulted, since some enclose the header too.
        """
        indices = [i for i, turn in enumerate(turns) if turn["role"] == "assistant"]
        header = self._format.generation_prompt
        starts = _ends_of(header, text) if self._markers.pattern.search(header) else []
        # No message can spell a header that has a marker, so counting them is usually enough.
        if len(starts) != len(indices):
            starts = [self._start_of_turn(turns[:i], tools, text) for i in indices]
        spans = {}
        for i, start, limit in zip(indices, starts, [*starts[1:], len(text)], strict=False):
            closing = self._closing and self._closing.search(text, start, limit)
            end = closing.end() if closing else self._end_of_turn(turns[: i + 1], tools, text)
            if not start <= end <= limit:
                raise _turn_not_found(i)
            spans[i] = start, end
        return spans

    def _start_of_turn(self, before: list[Message], tools: Tools, text: str) -> int:
        if before and self._format.generation_prompt:
            prompt = self._render(before, tools, prompt=True)
        else:
            prompt = self._render([*before, _PROBE[1]], tools).rpartition(_ANSWER)[0]
        return self._position(prompt, text, self._format.header, len(before))

    def _end_of_turn(self, turns: list[Message], tools: Tools, text: str) -> int:
        so_far, closing = self._render(turns, tools), self._format.closing_text
        if closing and closing in so_far:
            so_far = so_far[: so_far.rindex(closing) + len(closing)]
        return self._position(so_far, text, closing, len(turns) - 1)

    def _position(self, beginning: str, text: str, landmark: str, turn: int) -> int:
        """Where in `text` the rendering of the conversation's `beginning` ends.

        A template may rewrite a turn once others follow it, so that `text` begins otherwise.
        The two are then matched at the beginning's last landmark, by counting.
        """
        if text.startswith(beginning):
            return len(beginning)
        if not landmark.strip():
            found = self._markers.pattern.findall(beginning) or beginning.split()
            landmark = found[-1] if found else beginning
        own, others = _ends_of(landmark, beginning), _ends_of(landmark, text)
        if not 0 < len(own) <= len(others):
            raise _turn_not_found(turn)
        position = others[len(own) - 1]
        return position + len(_shared(beginning[own[-1] :], text[position:]))


def _by_name(stored: Any) -> dict[str, str]:
    """tokenizer_config.json holds one template, or several with names."""
    try:
        if isinstance(stored, list):
            stored = {entry["name"]: entry["template"] for entry in stored}
        sources = {"default": stored} if isinstance(stored, str) else dict(stored)
        if "default" in sources and all(isinstance(text, str) for text in sources.values()):
            return sources
    except (KeyError, TypeError, ValueError):
        pass
    raise InputError(
        'the tokenizer has no chat template named "default". '
        "Name a Jinja file with --set chat_template=FILE."
    )


def _shared(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 (these are not paths)


def _ends_of(part: str, text: str) -> list[int]:
    return [match.end() for match in re.finditer(re.escape(part), text)]


def _turn_not_found(index: int) -> InputError:
    return InputError(
        f"the chat template does not write message {index + 1} as a turn of its own. "
        "Change the conversation, or use another template: --set chat_template=FILE."
    )
