"""Conversations to ids under a model's chat template, to be answered or to be trained on."""

import contextlib
import functools
import itertools
import logging
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gptmesh.errors import InputError, setting
from gptmesh.tokenizer import jinja_sandbox
from gptmesh.tokenizer.framing import (
    ANSWER,
    FOLLOW_UP,
    PROBE,
    Framing,
    find_framing,
    template_error,
)
from gptmesh.tokenizer.jinja_sandbox import Job
from gptmesh.tokenizer.messages import Message, Tools, normalized, normalized_tools
from gptmesh.tokenizer.span_ids import Marked, encode_examples
from gptmesh.tokenizer.special_tokens import Markers
from gptmesh.tokenizer.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

Messages = Sequence[Mapping[str, Any]]
Variables = Mapping[str, Any] | None

# Unicode reserves it for a program's own use. Here it breaks a marker's spelling in a message.
_BREAK = "\ufdd0"
# Added tokens such as <tool_call> are markers, though tokenizers do not call them special.
_BRACKETED = re.compile(r"[<\[].+[>\]]")
_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")
_ASSISTANTS_TEXTS = ("content", "reasoning_content", "thinking")


class Conversation(NamedTuple):
    """Messages that `normalized` gave, and the indices of the turns to train."""

    messages: list[Message]
    trained: list[int]
    tools: Tools = None
    variables: Variables = None


class ChatTemplate:
    """Gives the ids of transformers' `apply_chat_template`, so it adds no BOS of its own.

    A marker that the template writes is a token, and the same spelling in a message is text.
    """

    def __init__(
        self, tokenizer: Tokenizer, sources: dict[str, str], variables: Mapping[str, Any]
    ) -> None:
        self._tokenizer, self._sources = tokenizer, sources
        self._now = time.time()  # Every rendering has the same date.
        self._warned: set[str] = set()
        self._tried_roles = {"user", "assistant"}
        self._check_names(variables)
        self._variables = {"documents": None, **tokenizer.named_tokens(), **variables}
        written = "".join(sources.values()) + self._run(PROBE, None, False)
        self._ids = {
            token.content: token_id
            for token_id, token in tokenizer.added_tokens().items()
            if (token.special and len(token.content) > 1)
            or (_BRACKETED.fullmatch(token.content) and token.content in written)
        }
        self._markers = Markers(tokenizer.to_json(), self._ids)

    @classmethod
    def of(cls, tokenizer: Tokenizer, variables: Variables = None) -> "ChatTemplate":
        """`variables` are given to the template too, such as Qwen3's `enable_thinking`."""
        if not tokenizer.has_chat_template:
            raise InputError(
                "the model's tokenizer has no chat template. Use a chat model, or name a Jinja "
                f"file with {setting('chat_template', 'FILE')}. Rows can also be joined as plain "
                "text, with --columns prompt=FIELD,completion=FIELD."
            )
        return cls(tokenizer, _by_name(tokenizer.chat_template), variables or {})

    @property
    def closing_ids(self) -> tuple[int, ...]:
        """The token that closes an answer and, if it is another, the one that closes a call."""
        return tuple(self._ids[marker] for marker in self.framing.closing_markers)

    @property
    def stop_text(self) -> str:
        """What ends an answer where the template has no closing token. It may be empty."""
        return self.framing.stop_text

    def source(self, tools: Tools = None) -> str:
        name = "tool_use" if tools is not None and "tool_use" in self._sources else "default"
        return self._sources[name]

    def render(
        self,
        messages: Messages,
        tools: Any = None,
        add_generation_prompt: bool = False,
        variables: Variables = None,
    ) -> str:
        turns = [*map(self.framing.call_style.applied_to, normalized(messages))]
        return self._run(turns, normalized_tools(tools), add_generation_prompt, variables)

    def encode(
        self,
        messages: Messages,
        tools: Any = None,
        add_generation_prompt: bool = False,
        variables: Variables = None,
    ) -> list[int]:
        given = self._escaped(
            Conversation(normalized(messages), [], normalized_tools(tools), variables)
        )
        text = self._run(given.messages, given.tools, add_generation_prompt, given.variables)
        return list(*self._markers.encoder.ids([self._markers.with_placeholders(text)]))

    def encode_for_training(self, conversations: Sequence[Conversation]) -> list[list[Marked]]:
        """Each conversation's training examples.

        A trained turn follows the same ids as its prompt has in inference, and has an end token.
        """
        given, turns = map(self._escaped, conversations), self.framing.turns
        cut = self._ask([self._job(x, to_cut=(x.trained, turns)) for x in given])
        texts = [[*map(self._markers.with_placeholders, example)] for own in cut for example in own]
        encoded = iter(encode_examples(texts, self._markers))
        records = [[x for some in itertools.islice(encoded, len(own)) for x in some] for own in cut]
        end_tokens = {*self.closing_ids, *self._tokenizer.eos_ids}
        if any(record[-1] not in end_tokens for own in records for record in own):
            raise template_error("gives a turn no end token")
        return records

    def render_for_encoding(self, messages: Messages, continue_last: bool = False) -> str:
        """A prompt as text, for `encode_rendered`. Markers inside messages are broken up.

        With `continue_last` it ends inside the last message, as in transformers.
        """
        turns = self._escaped(Conversation(normalized(messages), [])).messages
        if continue_last:
            turns[-1]["content"] += ANSWER + " "
        text = self._run(turns, None, not continue_last)
        if continue_last:
            text, found, rest = text.rpartition(ANSWER)
            if not found:
                raise template_error("leaves out the last message")
            text = text if rest.startswith(" ") else text.rstrip()  # The template trims messages.
        return self._markers.with_break(text, _BREAK)

    def wrote(self, text: str) -> bool:
        """Whether `text` holds what the template puts between a question and its answer."""
        return self.framing.before_answer in text

    def encode_rendered(self, text: str) -> list[int]:
        """The ids of a text from `render_for_encoding`."""
        return list(*self._markers.encoder.ids([self._with_placeholders(text)]))

    def encode_pair(self, rendered: str, completion: str) -> tuple[list[int], int]:
        """Like `Tokenizer.encode_pairs`, for a text from `render_for_encoding` and a plain one."""
        escaped = self._markers.escaped(completion, self._assistants_own)
        pair = self._with_placeholders(rendered), self._markers.with_placeholders(escaped)
        return next(self._markers.encoder.pairs([pair]))

    def _with_placeholders(self, rendered: str) -> str:
        return self._markers.with_placeholders(rendered).replace(_BREAK, "")

    @functools.cached_property
    def framing(self) -> Framing:
        end_tokens = [x for x, token_id in self._ids.items() if token_id in self._tokenizer.eos_ids]
        source, eos = "".join(self._sources.values()), self._tokenizer.eos_token
        return find_framing(self._run, source, self._markers.spellings, end_tokens, eos)

    @functools.cached_property
    def _assistants_own(self) -> frozenset[str]:
        """The markers that an answer may hold, such as <think>: all but those around turns."""
        around_turns = self.framing.markers.union(self.framing.turns.end_tokens)
        return frozenset(self._ids) - around_turns - {self._variables.get("bos_token")}

    def _escaped(self, conversation: Conversation) -> Conversation:
        escape, turns = self._markers.escaped, []
        tools = conversation.tools and escape(conversation.tools)
        variables = conversation.variables and escape(dict(conversation.variables))
        for message in conversation.messages:
            if len(message) > 2 or self._markers.spellings.search(message["content"]):
                own = message.keys() & _ASSISTANTS_TEXTS if message["role"] == "assistant" else ()
                message = escape(message) | {
                    x: escape(message[x], self._assistants_own) for x in own
                }
            turns.append(self.framing.call_style.applied_to(message))
        self._check_names(variables or {})
        if tools and "tools" not in self.source(tools):
            self._warn_once('The chat template has no place for "tools", and leaves them out.')
        if not self.framing.turns.writes_calls and any(
            "tool_calls" in turn and i not in conversation.trained for i, turn in enumerate(turns)
        ):
            self._warn_once('The chat template has no place for "tool_calls", and leaves them out.')
        for i, turn in enumerate(turns):
            for key in turn if conversation.trained and len(turn) > 2 else ():
                if type(turn[key]) is bool and key not in self.source(tools):
                    self._warn_once(
                        f'A turn\'s {key[:40]!r} is not used. A "weight" of 0 masks it.'
                    )
            if turn["role"] not in self._tried_roles:
                marked = [*turns[:i], turn | {"content": FOLLOW_UP}, *turns[i + 1 : i + 2]]
                if FOLLOW_UP not in self._run(marked, tools, False, variables):
                    self._warn_once(f'The chat template leaves out "{turn["role"]}" messages.')
                self._tried_roles.add(turn["role"])
        return Conversation(turns, conversation.trained, tools, variables)

    def _check_names(self, variables: Mapping[str, Any]) -> None:
        for name in variables:
            if name in _OWN_VARIABLES:
                raise InputError(f'"chat_template_kwargs" cannot set "{name}". Remove that.')
            if not any(name in source for source in self._sources.values()):
                self._warn_once(f"The chat template has no variable {name[:40]!r} to set.")

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)

    def _job(self, given: Conversation, prompted: bool = False, to_cut: Sequence[Any] = ()) -> Job:
        own = {"messages": given.messages, "tools": given.tools, "add_generation_prompt": prompted}
        variables = {**self._variables, **(given.variables or {}), **own}
        return Job(self.source(given.tools), variables, to_cut)

    def _run(
        self, turns: list[Message], tools: Tools, prompted: bool, variables: Variables = None
    ) -> str:
        return str(self._ask([self._job(Conversation(turns, [], tools, variables), prompted)])[0])

    def _ask(self, jobs: list[Job]) -> list[Any]:
        try:
            return jinja_sandbox.run(jobs, self._now)
        except jinja_sandbox.TemplateFailure as failure:
            raise template_error(str(failure)) from None
        except TypeError as error:
            raise InputError(
                f"the conversation is not plain data ({error}). Give only what JSON can hold."
            ) from None


@functools.lru_cache(maxsize=1)
def working_template(tokenizer: Tokenizer) -> ChatTemplate | None:
    """Its template without variables, for looking at. None if it has none, or one that fails."""
    with contextlib.suppress(InputError):
        if (template := ChatTemplate.of(tokenizer)).framing:
            return template
    return None


def with_template_text(tokenizer: Tokenizer, template: str | None) -> Tokenizer:
    # An export must give the template the same `bos_token` and `eos_token` as training does.
    config = tokenizer.settings.tokenizer_config | {"bos_token": None} | tokenizer.named_tokens()
    if template is not None:
        if not template.strip():
            raise InputError('"chat_template" is an empty file. Name a Jinja template.')
        if template != tokenizer.chat_template:
            config.pop("response_template", None)  # It parses the old template's replies.
        config["chat_template"] = template
    return tokenizer.with_settings(tokenizer_config=config)


def with_chat_template(tokenizer: Tokenizer, template: str | None = None) -> Tokenizer:
    """A tokenizer that keeps `template`, or its own, and ends samples at its closing token."""
    changed = with_template_text(tokenizer, template)
    return changed.with_settings(eos_ids=changed.end_ids(*ChatTemplate.of(changed).closing_ids))


def _by_name(stored: Any) -> dict[str, str]:
    """tokenizer_config.json holds one template, or several with names."""
    with contextlib.suppress(KeyError, TypeError, ValueError):
        if isinstance(stored, list):
            stored = {entry["name"]: entry["template"] for entry in stored}
        sources = {"default": stored} if isinstance(stored, str) else dict(stored)
        if "default" in sources and all(isinstance(text, str) for text in sources.values()):
            return sources
    raise InputError(
        'the tokenizer has no chat template named "default". '
        f"Name a Jinja file with {setting('chat_template', 'FILE')}."
    )
