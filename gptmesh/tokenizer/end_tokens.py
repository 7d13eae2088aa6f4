"""The tokens at which an exported model stops. Other programs do not look in its chat template."""

import json
import logging
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from gptmesh.errors import InputError
from gptmesh.tokenizer.chat import ChatTemplate
from gptmesh.tokenizer.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class EndTokens(NamedTuple):
    ids: tuple[int, ...]  # All of them. The first closes a document.
    of_turns: tuple[int, ...]  # The first closes a plain answer, and the others tool calls.

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "EndTokens":
        of_turns: tuple[int, ...] = ()
        # If the user chose an end-of-text token, it replaces all the others.
        if tokenizer.has_chat_template and tokenizer.eos_id in tokenizer.settings.eos_ids:
            fault = "the chat template closes an answer with no token of its own."
            try:
                of_turns = ChatTemplate.of(tokenizer).closing_ids
            except InputError as error:
                fault = str(error)
            if not of_turns:
                logger.warning("The export may not stop at the end of a turn: %s", fault)
        return cls(tokenizer.end_ids(*of_turns), of_turns)


def exported_template(tokenizer: Tokenizer, theirs: Mapping[str, Any]) -> Any:
    """The chat template, or several with names, for a program that names the tokens as `theirs`.

    Where a template reads a name that meant another token in training, a first line restores it.
    """
    ours = tokenizer.named_tokens()

    def restored(template: Any) -> Any:
        if isinstance(template, list):
            return [restored(entry) for entry in template]
        if isinstance(template, dict):
            return {key: x if key == "name" else restored(x) for key, x in template.items()}
        if not isinstance(template, str):
            return template
        lines = [
            f"{{% set {name} = {json.dumps(ours.get(name, ''), ensure_ascii=False)} %}}\n"
            for name in sorted({"bos_token", *ours})
            if ours.get(name) != theirs.get(name) and re.search(rf"\b{re.escape(name)}\b", template)
        ]
        return "".join(lines) + template

    return restored(tokenizer.chat_template)
