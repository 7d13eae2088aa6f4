"""Special tokens that are added for training: the user's, and a chat template's markers."""

import re
from collections.abc import Sequence

from tokenizers import AddedToken

from gptmesh.errors import InputError
from gptmesh.tokenizer.chat import (
    ChatTemplate,
    with_chat_template,
    with_template_text,
    working_template,
)
from gptmesh.tokenizer.tokenizer import Tokenizer

# As in <<SYS>>, <|im_start|>, <start_of_turn>, [|user|], [/INST] and [gMASK].
_MARKER = re.compile(r"<</?\w+>>|<[^\s<>]+>|\[\|\w+\|\]|\[/?[a-z]?[A-Z_]{2,}\]")


def with_new_tokens(tokenizer: Tokenizer, template: str | None, names: Sequence[str]) -> Tokenizer:
    """The tokenizer with `template`, and with whichever of its markers and of `names` it lacks."""
    markers = [] if template is None else missing_markers(tokenizer, template)
    added = tokenizer.added_tokens()
    for name in names:
        if not name.strip() or tokenizer.id_of(name) not in (None, *added):
            raise InputError(
                f'"new_tokens" holds {name!r}, which is ordinary text to the tokenizer. Choose a '
                "spelling such as <|name|>."
            )
    new = [name for name in dict.fromkeys([*markers, *names]) if tokenizer.id_of(name) is None]
    tokenizer = tokenizer.with_tokens([AddedToken(x, special=True, normalized=False) for x in new])
    return tokenizer if template is None else with_chat_template(tokenizer, template)


def missing_markers(tokenizer: Tokenizer, template: str | None = None) -> list[str]:
    """Those of `template`, or else of the tokenizer's own, that should be tokens and are not.

    A chat model has learned its own template's markers as they are, so Llama 2's [INST] stays text.
    A model whose template closes a turn with no token does not count as a chat model.
    """
    found = _MARKER.findall(ChatTemplate.of(with_template_text(tokenizer, template)).framing.sample)
    own = working_template(tokenizer) if found else None
    known = _MARKER.findall(own.framing.sample) if own and own.closing_ids else []
    return [x for x in dict.fromkeys(found) if x not in known and tokenizer.id_of(x) is None]


def marker_ids(tokenizer: Tokenizer, everywhere: bool = False) -> set[int]:
    """The tokens that its template writes around turns or, with `everywhere`, names at all."""
    if not (template := working_template(tokenizer)):
        return set()
    text = template.framing.sample + (template.source() if everywhere else "")
    return {
        token_id
        for token_id, token in tokenizer.added_tokens().items()
        if token.content in text and (token.special or _MARKER.fullmatch(token.content))
    }
