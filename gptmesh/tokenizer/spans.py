"""The text that a model is shown before each of its turns, and the text that it must then write.

A turn's prompt is the template's rendering of the messages before it, with the generation prompt.
Its target is what the rendering with that turn adds, through an end token. This file runs in the
template's process, so it imports nothing from gptmesh.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

Message = dict[str, Any]
Render = Callable[[list[Message], bool], str]  # The flag asks for the generation prompt.
Example = list[str]  # Prompt texts and trained texts alternate, beginning with a prompt.

MAX_REPEATED_CHARACTERS = 1 << 26  # Of the prompts that a conversation's examples repeat.
_FEW_ANSWERS = 8
# Digits pass through a template's filters unchanged.
_ANCHOR, _TRACER = "60417392851", "71528403962"
_ATOM = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)
_INLINE = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)
_WORD = re.compile(r"[A-Za-z0-9]+")  # No way of quoting a string changes these.


class Unfit(Exception):
    """Its message continues the sentence "The template ...", and gives the fix."""


class TurnFormat(NamedTuple):
    end_tokens: Sequence[str]
    answer_end: str  # Added to a turn that has none.
    call_end: str
    before_reasoning: str
    after_reasoning: str
    writes_calls: bool


def cut_into_examples(
    render: Render, messages: list[Message], trained: Sequence[int], settings: Sequence[Any]
) -> list[Example]:
    """One example, unless the template rewrites earlier turns. `trained` are turns' indices."""
    turns = _Turns(render, TurnFormat(*settings))
    if len(trained) > _FEW_ANSWERS:
        with contextlib.suppress(Exception):  # A real fault is raised again by the loop below.
            if example := _from_excerpts(turns, messages, trained):
                return [example]
    examples: list[Example] = []
    so_far, n_repeated = None, 0
    for index in trained:
        prompt, target = turns.prompt_and_target(messages[:index], messages[index])
        if so_far is not None and prompt.startswith(so_far):
            examples[-1] += [prompt[len(so_far) :], target]
        else:
            n_repeated += len(prompt) if examples else 0
            examples.append([prompt, target])
        if n_repeated > MAX_REPEATED_CHARACTERS:
            raise Unfit(
                "rewrites earlier turns, so each answer needs its own copy of them, and those are "
                f"past the limit of {MAX_REPEATED_CHARACTERS:,} characters. Split the conversation"
            )
        so_far = prompt + target
    return examples


def _from_excerpts(turns: "_Turns", messages: list[Message], trained: Sequence[int]) -> Example:
    """Takes linear time, by rendering each turn after only the opening and the previous answer.

    Empty, unless the pieces add up to the true rendering of the whole.
    """
    opening = messages[: next(i for i, m in enumerate(messages) if i and m["role"] == "assistant")]
    example = [*turns.prompt_and_target(messages[: trained[0]], messages[trained[0]])]
    for previous, index in itertools.pairwise(trained):
        known = "".join(turns.prompt_and_target(opening, messages[previous]))
        excerpt = opening + messages[previous:index]
        prompt, target = turns.prompt_and_target(excerpt, messages[index])
        if not prompt.startswith(known):
            return []
        example += [prompt[len(known) :], target]
    last = turns.prompt_and_target(messages[: trained[-1]], messages[trained[-1]])
    return example if ("".join(example[:-1]), example[-1]) == last else []


class _Turns:
    def __init__(self, render: Render, settings: TurnFormat) -> None:
        self._render, self._format = render, settings
        self._end = re.compile("|".join(map(re.escape, settings.end_tokens)) or "(?!)")
        self._opening = settings.before_reasoning.strip()
        self._closing = settings.after_reasoning.strip()

    def prompt_and_target(self, before: list[Message], turn: Message) -> tuple[str, str]:
        turn = self._in_own_tags(turn)
        prompt, target = self._as_written(before, turn)
        target = self._with_reasoning(before, turn, prompt, target)
        name = f"message {len(before) + 1}"
        if not prompt:
            raise Unfit(f"writes nothing before {name}. Fill the messages before it")
        thought, answer = self._divided(turn)
        for part, text in (
            ("text", answer),
            ("reasoning", thought),
            ("reasoning", turn.get("reasoning_content", "")),
        ):
            if text not in target and "".join(text.split()) not in "".join(target.split()):
                raise Unfit(f"leaves out the {part} of {name}. Remove that")
        if "tool_calls" in turn and not (
            self._format.writes_calls and all(word in target for word in _words_of_calls(turn))
        ):
            raise Unfit(f"leaves out the tool calls of {name}. Write them as its text alone")
        # The answer may well repeat another message, so a tracer tells who put that text there.
        if any(m["role"] != "assistant" and m["content"].strip() in target for m in before):
            traced = [_ending_in(_TRACER, m) if m["role"] != "assistant" else m for m in before]
            if _TRACER in self._as_written(traced, turn)[1]:
                raise Unfit(f"writes another role's text into {name}. Change the conversation")
        return prompt, target

    def _in_own_tags(self, turn: Message) -> Message:
        """Inline reasoning moves to the field, if that has it too or the template's tags differ."""
        if not (inline := _INLINE.fullmatch(turn["content"] or "")):
            return turn
        field, thought = turn.get("reasoning_content", "").strip(), inline[1].strip()
        if self._closing == "</think>" and not (field and field == thought):
            return turn
        text = "\n\n".join(dict.fromkeys(filter(None, [field, thought])))
        names = ("reasoning_content", "thinking") if text else ()
        return turn | {"content": inline[2].lstrip()} | dict.fromkeys(names, text)

    def _as_written(self, before: list[Message], turn: Message) -> tuple[str, str]:
        prompt, whole = self._render(before, True), self._render([*before, turn], False)
        if whole.startswith(prompt):
            added = whole[len(prompt) :]
        else:  # The two are compared from the end of the message before the turn.
            marked = [*before[:-1], _ending_in(_ANCHOR, before[-1])]
            header, added = (
                text.rpartition(_ANCHOR)[2]
                for text in (self._render(marked, True), self._render([*marked, turn], False))
            )
            atoms = itertools.takewhile(
                lambda atom: added.startswith(atom[0], atom.start()), _ATOM.finditer(header)
            )
            added = added[sum(len(atom[0]) for atom in atoms) :]
        if end := self._end.search(added):
            return prompt, added[: end.end()]
        return prompt, added + (
            self._format.call_end if "tool_calls" in turn else self._format.answer_end
        )

    def _divided(self, turn: Message) -> tuple[str, str]:
        """The reasoning that is written into a turn's content, and the rest."""
        thought, closing, answer = (turn["content"] or "").partition(self._closing)
        return (thought.strip().removeprefix(self._opening), answer) if closing else ("", thought)

    def _with_reasoning(self, before: list[Message], turn: Message, prompt: str, text: str) -> str:
        """Puts back what the template strips, and closes reasoning that the prompt has opened."""
        (thought, answer), field = self._divided(turn), turn.get("reasoning_content", "").strip()
        ending, lost = prompt[-100:].rstrip(), ""
        if (thought.strip() or field) and ending.endswith(self._closing):
            raise Unfit(
                f"turns reasoning off, but message {len(before) + 1} has some. Turn it on, as with "
                '"chat_template_kwargs": {"enable_thinking": true}, or remove the reasoning'
            )

        def is_stripped(changes: Message) -> bool:
            return _TRACER not in self._as_written(before, turn | changes)[1]

        if field and is_stripped(dict.fromkeys(("reasoning_content", "thinking"), _TRACER)):
            lost = self._format.before_reasoning + field + self._format.after_reasoning
        if thought.strip() and is_stripped({"content": _TRACER + self._closing + answer}):
            lost += turn["content"].removesuffix(answer.lstrip())
        opening, closing = re.escape(self._opening), re.escape(self._closing)
        if lost:  # In place of any empty block that the template wrote.
            text = lost + re.sub(rf"\A\s*(({opening}\s*)?{closing}\s*)?", "", text)
        if not ending.endswith(self._opening):
            return text
        if self._closing not in text:
            return self._format.after_reasoning + text
        return re.sub(rf"\A\s*{opening}\s*", "", text)


def _ending_in(text: str, message: Message) -> Message:
    return message | {"content": (message["content"] or "") + text}


def _words_of_calls(turn: Message) -> Iterator[str]:
    """Of each function's name, and of the names and strings among its arguments."""
    values = [call["function"].get(x) for call in turn["tool_calls"] for x in ("name", "arguments")]
    while values:
        if isinstance(value := values.pop(), str):
            yield from _WORD.findall(value)
        elif isinstance(value, dict):
            values += [x for pair in value.items() if pair[1] is not None for x in pair]
        elif isinstance(value, list):
            values += value
