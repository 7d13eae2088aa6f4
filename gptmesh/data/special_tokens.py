"""Keeps text from ever being encoded as a special token."""

import json
import uuid

import tokenizers


def for_plain_text(inner: tokenizers.Tokenizer, layout_json: str) -> tokenizers.Tokenizer:
    """A tokenizer with `inner`'s ids, for encoding only. It may be `inner` itself.

    The library's `encode_special_tokens` only stops it from looking for the spellings first. The
    model can still arrive at one through its own vocabulary, also after normalizing "</S>".
    """
    added = inner.get_added_tokens_decoder()
    if reachable := {t.content for i, t in added.items() if _can_spell(inner, i, t)}:
        inner = tokenizers.Tokenizer.from_str(_respelled(layout_json, reachable))
    inner.encode_special_tokens = True
    if isinstance(inner.model, tokenizers.models.BPE) and inner.model.unk_token is None:
        # BPE drops a character that it lacks. With an unknown token that it lacks too, it raises
        # an error instead.
        inner.model.unk_token = "<|not in the vocabulary|>"
    return inner


def _can_spell(inner: tokenizers.Tokenizer, token_id: int, token: tokenizers.AddedToken) -> bool:
    # A lone character, such as a newline that serves as end-of-text, has no other spelling.
    if not token.special or len(token.content) < 2:
        return False
    try:
        return [piece.id for piece in inner.model.tokenize(token.content)] == [token_id]
    except Exception:  # It lacks one of the characters. The library raises no narrower class.
        return False


def _respelled(layout_json: str, spellings: set[str]) -> str:
    """Gives those tokens spellings that no text holds."""
    layout = json.loads(layout_json)
    model, hidden = layout["model"], {old: uuid.uuid4().hex for old in spellings}
    for token in layout["added_tokens"]:
        token["content"] = hidden.get(token["content"], token["content"])
    if isinstance(model["vocab"], dict):
        model["vocab"] = {hidden.get(token, token): i for token, i in model["vocab"].items()}
    else:
        model["vocab"] = [[hidden.get(token, token), score] for token, score in model["vocab"]]
    if model.get("unk_token") in hidden:
        model["unk_token"] = hidden[model["unk_token"]]
    if "merges" in model:
        pairs = [m.split(" ") if isinstance(m, str) else m for m in model["merges"]]
        prefix = len(model.get("continuing_subword_prefix") or "")
        model["merges"] = [[a, b] for a, b in pairs if spellings.isdisjoint((a, b, a + b[prefix:]))]
    return json.dumps(layout)
