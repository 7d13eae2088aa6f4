"""The tokenizer that a model is trained with."""

from collections.abc import Sequence

from gptmesh.tokenizer.tokenizer import Tokenizer


def with_new_tokens(tokenizer: Tokenizer, template: str | None, names: Sequence[str]) -> Tokenizer:
    return tokenizer if template is None else tokenizer.with_chat_template(template)
