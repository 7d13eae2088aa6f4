"""Which field of a file's rows holds what. It is decided once, from the first row."""

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from gptmesh.config import Config
from gptmesh.config.messages import show
from gptmesh.config.value_types import MEDIA_FIELDS
from gptmesh.data.readers.row import Row, fold
from gptmesh.errors import InputError, option
from gptmesh.objectives import objective_of
from gptmesh.tokenizer.messages import is_message

ANSWER_NAMES = ("completion", "output", "response", "answer")
_USUAL_NAMES = {
    "text": ("text",),
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction", "question"),
    "completion": ANSWER_NAMES,
    "chosen": ("chosen",),
    "rejected": ("rejected",),
}
_USUAL_PAIRS = (("prompt", "completion"), ("instruction", "output"))
# Any row of a conversation or a preference may have these.
OPTIONAL_NAMES = {
    "system": ("system", "system_prompt"),
    "input": ("input", "context"),
    "history": ("history",),
    "reasoning": ("reasoning_content", "reasoning", "thinking"),
    "tools": ("tools", "functions"),
    "variables": ("chat_template_kwargs",),
    "label": ("label",),
}
_KNOWN = {*itertools.chain(*_USUAL_NAMES.values(), *OPTIONAL_NAMES.values()), *MEDIA_FIELDS}


@dataclasses.dataclass(frozen=True)
class Reading:
    """What the user and the command say of how rows are read."""

    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    preferred_shape: str | None = None
    special_tokens_in_text: bool | None = None
    chat_template_kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    new_tokens: Sequence[str] = ()
    wants_pairs: bool = False
    wants_prompts: bool = False  # Rows need no answer.
    judges_answers: bool = False  # A reward may read any field, and a bad answer is left out.
    wants_chat: bool = False  # Even a lone prompt is a user's turn.
    needs_columns: bool = True  # If not, they are a run's, and apply to files that have them.
    has_template: bool = False

    @classmethod
    def of(cls, config: Config, **others: Any) -> "Reading":
        given = config.columns.to_json(), config.preferred_shape, config.special_tokens_in_text
        variables = config.chat_template_kwargs.to_json()
        wants_pairs = objective_of(config).data_shape == "preferences"
        return cls(*given, variables, wants_pairs=wants_pairs, **others)

    @property
    def prefers_turns(self) -> bool:
        if self.wants_chat or self.special_tokens_in_text or self.preferred_shape == "text":
            return self.wants_chat
        return self.has_template or self.preferred_shape == "conversations"

    def needs(self, name: str) -> bool:
        is_named = name in _KNOWN or name in map(fold, self.columns.values())
        return self.wants_prompts or self.judges_answers or is_named

    def is_header(self, names: Collection[str]) -> bool:
        return bool(self.fields_among(names))

    def columns_for(self, names: Collection[str]) -> dict[str, str]:
        columns = {role: fold(name) for role, name in self.columns.items()}
        applies = self.needs_columns or {*columns.values()} <= {"", *names}
        return columns if applies else {}

    def fields_among(self, names: Collection[str]) -> dict[str, list[str]]:
        """The candidates for each role of the shape that these fields give. Empty if none fits."""
        columns = self.columns_for(names)
        free = set(names).difference(columns.values())
        found = {role: [x for x in usual if x in free] for role, usual in _USUAL_NAMES.items()}
        for asking, answering in reversed(_USUAL_PAIRS):
            if {asking, answering} <= free:
                found |= {"prompt": [asking], "completion": [answering]}
        named = {role for role in found if columns.get(role)}
        found |= {x: [columns[x]] * (columns[x] in names) for x in found if x in columns}
        text, messages, completions = ["text"], ["messages"], ["prompt", "completion"]
        pairs = [[*asking, "chosen", "rejected"] for asking in (["prompt"], messages, [])]
        if self.prefers_turns:
            shapes = [messages, completions, text]
        elif found["prompt"] == ["prompt"]:
            shapes = [completions, text, messages]
        else:
            shapes = [text, messages, completions]
        # Beside a pair, these fields repeat the chosen side, and are what `train chat` wants.
        wants_pairs = self.wants_pairs or self.preferred_shape == "preferences"
        is_first = wants_pairs or free.isdisjoint(("messages", "completion", "text"))
        shapes = pairs + shapes if is_first else shapes + pairs
        if self.wants_prompts:
            shapes = [*(x for x in shapes if x != text), ["prompt"], text]
        for roles in shapes:
            if named.issubset(roles) and all(map(found.get, roles)):
                return {role: found[role] for role in roles}
        return {}


@dataclasses.dataclass(frozen=True)
class Layout:
    fields: Mapping[str, str]  # By role: those that every row has.
    optional: Mapping[str, str]  # The role of each field that a row may have.
    columns: Mapping[str, str]  # What the user said, if it applies.
    is_plain: bool  # Its strings are joined as they are, with no chat template.

    @property
    def shape(self) -> str:
        if "chosen" in self.fields:
            return "preferences"
        if not self.is_plain:
            return "conversations"
        return "text" if "text" in self.fields else "completions"

    def describe(self) -> str:
        how = "with no chat template" if self.is_plain else "under the chat template"
        roles = ", ".join(f"{role}={show(name)}" for role, name in self.fields.items())
        return f"{self.shape} ({roles}), {how}"


def layout_of(row: Row, reading: Reading) -> Layout:
    # Tables give each row all of their columns, so null means absent.
    found = reading.fields_among([name for name in row.names if row.get(name) is not None])
    if not (found := found or reading.fields_among(row.names)):
        raise _no_shape(row, reading)
    for role in ("prompt", "completion") if "completion" in found else ():
        if len(found[role]) > 1:
            choices, fix = " or ".join(map(show, found[role])), f"{role}={found[role][0]}"
            raise row.error(f"{choices} may be the {role}. Choose, as in {option('columns', fix)}.")
    fields, columns = {role: x[0] for role, x in found.items()}, reading.columns_for(row.names)
    if "chosen" in fields and len(fields) == 2 and row.is_filled("input"):
        fields = {"prompt": "input"} | fields
    if "text" in fields and row.holds_messages(name := fields["text"], "text"):
        is_kept = isinstance(row.get(name), str) and reading.preferred_shape == "text"
        fields = fields if is_kept else {"messages": name}
    if reading.wants_prompts and reading.judges_answers and "completion" not in columns:
        name = fields.get("completion", "")
        if isinstance(row.get(name), bool | list | dict) and not row.holds_messages(
            name, "completion"
        ):
            fields.pop("completion", None)  # It is no text, but a reward may read it.
    if reading.wants_chat and "text" in fields:
        fields = {"prompt": fields["text"]}
    is_plain = "text" in fields or _is_plain(row, fields, reading, "prompt" in columns)
    taken = {*fields.values(), *columns.values()}
    optional = {role: tuple(x for x in xs if x not in taken) for role, xs in OPTIONAL_NAMES.items()}
    if is_plain or "completion" not in fields:
        optional["reasoning"] = ()
    if is_plain or "messages" in fields:
        optional["history"] = ()
    if "prompt" not in fields:
        optional["input"] = ()
    if "text" in fields:
        optional = dict.fromkeys(optional, ())
        _require_meant_as_text(row, reading, columns)
    optional |= {x: tuple(filter(None, [columns[x]])) for x in optional if x in columns}
    if reading.wants_prompts and not reading.judges_answers:
        optional["label"] = ()
    roles = {name: role for role, names in optional.items() for name in names}
    return Layout(fields, roles, columns, is_plain)


def _is_plain(row: Row, fields: Mapping[str, str], reading: Reading, is_named: bool) -> bool:
    if "messages" in fields or reading.wants_chat:
        return False
    if any(row.holds_messages(name, role) for role, name in fields.items()):
        return False
    if "prompt" not in fields:  # Both sides of the preference are whole texts.
        return True
    # An "instruction" or a "question" is always a user's turn. A lone prompt is one with --chat.
    is_lone = len(fields) == 1 and not row.names.keys() & ANSWER_NAMES
    is_named |= bool(reading.special_tokens_in_text)  # It is formatted already.
    return (is_named or fields["prompt"] == "prompt") and (is_lone or not reading.prefers_turns)


def _require_meant_as_text(row: Row, reading: Reading, columns: Mapping[str, str]) -> None:
    is_said = columns.get("text") or reading.special_tokens_in_text is not None
    others = [name for name in row.names if name not in ("text", "")]
    wants_answers = reading.preferred_shape == "conversations" and not reading.wants_prompts
    if others and wants_answers and not is_said:
        answer = option("columns", f"prompt=text,completion={others[-1][:40]}")
        raise row.error(
            f'has "text" and {show(others[-1])}, which are no turns. Say which is the answer, as '
            f"in {answer}, or take the text alone with {option('columns', 'text=text')}."
        )


def _no_shape(row: Row, reading: Reading) -> InputError:
    named = reading.columns_for(row.names).values()
    fault = 'has no field "text", and no conversation'
    if missing := [name for name in named if name and name not in row.names]:
        fault = f"has no field {show(missing[0])}"
    elif named:
        fault = f"{option('columns')} names no whole shape"
    present = ", ".join(repr(name[:40]) for name in itertools.islice(row.fields, 10)) or "none"
    examples = (option("columns", x) for x in ("text=body", "prompt=in,completion=out"))
    fix = f"Say which hold what, as in {' or '.join(examples)}."
    if is_message(row.fields):
        fix = 'It is one message. Write each conversation as one row, {"messages": [...]}.'
    elif "input_ids" in row.names and not missing:
        fix = "It holds token ids, which are not read. Give the text that they were made from."
    return row.error(f"{fault} (its fields: {present}). {fix}")
