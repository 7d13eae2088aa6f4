"""A tokenizer as llama.cpp reads it from a GGUF file.

llama.cpp has its own code for splitting text, which the file only selects. So a tokenizer that
matches none of its choices is refused.
"""

import contextlib
import json
import logging
import re
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

import gguf
from gguf import TokenType

from gptmesh.config.messages import show
from gptmesh.errors import InputError
from gptmesh.tokenizer import Tokenizer
from gptmesh.tokenizer.chat import ChatTemplate
from gptmesh.tokenizer.end_tokens import EndTokens, exported_template
from gptmesh.tokenizer.hf_files import QWEN2_WORDS, QWEN3_5_WORDS

logger = logging.getLogger(__name__)

Step = Mapping[str, Any]  # Of a normalizer or pre-tokenizer, as tokenizer.json holds it.

_SPACE = "▁"
_BYTES = frozenset(f"<0x{byte:02X}>" for byte in range(256))
_ENDINGS, _LEAD = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS, _REST = rf"{_ENDINGS}|{_LEAD}\p{{L}}+", r"| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_CASED_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES
_LLAMA3 = _WORDS + r"|\p{N}{1,3}" + _REST
_TEKKEN = "|".join(_CASED) + r"|\p{N}" + _CASED_REST
_GPT_4O = "|".join(f"{word}{_ENDINGS}?" for word in _CASED) + r"|\p{N}{1,3}" + _CASED_REST
# Other ways to write those patterns.
_SPELLINGS = {
    rf"'(?i:[sdmt]|ll|ve|re)|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"
    r"|\s*[\r\n]|\s+(?!\S)|\s": _LLAMA3
}
# llama.cpp's names, by the steps that split text and by `ignore_merges`.
_PRE_TOKENIZERS: dict[tuple[tuple[str | None, ...], bool], str] = {
    (("GPT-2's words",), False): "gpt-2",
    (("digits", "GPT-2's words"), False): "smollm",
    ((_LLAMA3, "bytes"), True): "llama-bpe",
    ((_LLAMA3, "bytes"), False): "dbrx",
    ((QWEN2_WORDS, "bytes"), False): "qwen2",
    ((QWEN3_5_WORDS, "bytes"), False): "qwen35",
    ((_TEKKEN, "bytes"), True): "tekken",
    ((_GPT_4O, "bytes"), False): "gpt-4o",
}
# In a file of this name, llama.cpp drops the whitespace after every added token but these three.
_STRIPPING_NAME, _NEVER_STRIP = "phi3", {"<unk>", "<s>", "<|endoftext|>"}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_PREPEND_SPACE = {"type": "Prepend", "prepend": _SPACE}
# llama.cpp stops at these, whatever the file says.
_ALWAYS_STOP = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"),
    *("<end_of_turn>", "<eos>", "</s>"),
)


def add_tokenizer(
    writer: gguf.GGUFWriter, tokenizer: Tokenizer, n_vocab: int, printed: Collection[str]
) -> None:
    """Warns of what llama.cpp still does differently. It hides special tokens but `printed`."""
    layout = json.loads(tokenizer.to_json())
    model = layout["model"]
    if model.get("type", "BPE") != "BPE":
        _refuse(f"is {model['type']}, not BPE")
    if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        _refuse("marks the parts of words")
    # The model may have more rows than the tokenizer has ids, and llama.cpp wants a token for each.
    tokens, types = [f"[PAD{i}]" for i in range(n_vocab)], [TokenType.UNUSED] * n_vocab
    for token, i in model["vocab"].items():
        tokens[i], types[i] = token, TokenType.NORMAL
    for added in layout["added_tokens"]:
        if added["single_word"]:
            _refuse(f'sets "single_word" on {json.dumps(added["content"])}')
        tokens[added["id"]] = added["content"]
        is_hidden = added["special"] and added["content"] not in printed
        types[added["id"]] = TokenType.CONTROL if is_hidden else TokenType.USER_DEFINED
    merges = [tuple(m.split(" ") if isinstance(m, str) else m) for m in model["merges"]]
    _add_stripping(writer, tokenizer, layout["added_tokens"])
    first = _first_id_of_chats(tokenizer)
    if any(step["type"] == "ByteLevel" for step in _steps(layout["pre_tokenizer"])):
        _add_byte_level(writer, layout, merges)
    else:
        _add_sentencepiece(writer, layout, merges, tokens, types, first)
    writer.add_token_list(tokens)
    writer.add_token_types([int(kind) for kind in types])
    _add_special_tokens(writer, tokenizer, tokens, first)


def _refuse(reason: str) -> NoReturn:
    raise InputError(
        f"llama.cpp would split text differently from this model's tokenizer, which {reason}. "
        "Export it as hf."
    )


def _steps(step: Step | None) -> list[Step]:
    if step is None:
        return []
    if step["type"] != "Sequence":
        return [step]
    return [x for part in step.get("normalizers", step.get("pretokenizers")) for x in _steps(part)]


def _add_stripping(writer: gguf.GGUFWriter, tokenizer: Tokenizer, added: list[Step]) -> None:
    """An added token may take in the whitespace beside it, which no key of GGUF can say."""
    every = {token["content"] for token in added}
    left, right = ({x["content"] for x in added if x[flag]} for flag in ("lstrip", "rstrip"))
    if every >= {"</s>", *_NEVER_STRIP} and right == every - _NEVER_STRIP:
        writer.add_name(_STRIPPING_NAME)
        right = set()
    chat = _rendered_chat(tokenizer) if left or right else ""
    for token in sorted(left | right):
        before, after = (re.search(x.format(re.escape(token)), chat) for x in (r"\s{}", r"{}\s"))
        if (token in left and before) or (token in right and after):
            _refuse(f"drops the whitespace that its chats have beside {json.dumps(token)}")
    if left or right:
        logger.warning(
            "Unlike this model's tokenizer, llama.cpp keeps whitespace beside tokens such as %s.",
            json.dumps(min(left | right)),
        )


def _add_byte_level(writer: gguf.GGUFWriter, layout: Step, merges: list[Any]) -> None:
    normalizers = [step["type"] for step in _steps(layout["normalizer"])]
    if normalizers not in ([], ["NFC"]):
        _refuse(f"normalizes text by {', '.join(normalizers)}")
    splits = tuple(map(_split_of, _steps(layout["pre_tokenizer"])))
    name = _PRE_TOKENIZERS.get((splits, layout["model"].get("ignore_merges", False)))
    if not merges and splits == ("bytes",):
        name = "gpt-2"  # Each byte is a token, wherever the words end.
    if name is None:
        _refuse("has a pre-tokenizer that llama.cpp lacks")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    # llama.cpp needs one merge at least. Byte-level text never holds this character.
    writer.add_token_merges([" ".join(pair) for pair in merges or [(_SPACE, _SPACE)]])
    if normalizers:
        logger.warning("llama.cpp does not normalize text, so give it composed Unicode (NFC).")


def _split_of(step: Step) -> str | None:
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return "GPT-2's words" if step.get("use_regex", True) else "bytes"
    if step["type"] == "Digits" and step["individual_digits"]:
        return "digits"
    # Each of our patterns matches every character, so keeping only its matches drops nothing.
    ways = ("Isolated", False), ("Removed", True)
    if step["type"] == "Split" and (step["behavior"], step["invert"]) in ways:
        pattern = step["pattern"].get("Regex")
        return _SPELLINGS.get(pattern, pattern)
    return None


def _add_sentencepiece(
    writer: gguf.GGUFWriter,
    layout: Step,
    merges: list[Any],
    tokens: list[str],
    types: list[TokenType],
    first: int | None,
) -> None:
    """Corrects `types` too. `first` is the id that begins a chat."""
    model, scheme = layout["model"], _prefix_scheme(layout)
    if not model.get("byte_fallback") or not _BYTES.issubset(model["vocab"]):
        _refuse("has no token for each byte")
    if model.get("ignore_merges"):
        _refuse('sets "ignore_merges"')
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    for i, token in enumerate(tokens):
        if token in _BYTES:
            types[i] = TokenType.BYTE
        elif token == model.get("unk_token"):
            types[i] = TokenType.UNKNOWN
            writer.add_unk_token_id(i)
        elif types[i] == TokenType.USER_DEFINED and _SPACE in token and token in ranks:
            types[i] = TokenType.NORMAL  # Gemma's runs of spaces, which would be printed as marks.
    # llama.cpp has no merges here: it joins any two neighbours that make a token, best score first.
    pieces = {token for token, kind in zip(tokens, types, strict=True) if kind == TokenType.NORMAL}
    plain = pieces - {added["content"] for added in layout["added_tokens"]}
    splits = ((token[:cut], token[cut:]) for token in plain for cut in range(1, len(token)))
    if unmerged := {pair for pair in splits if plain.issuperset(pair)}.difference(merges):
        _refuse(f"does not merge {json.dumps(min(unmerged))}, as SentencePiece would")
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    # llama.cpp puts a space before the text and after each special token, or nowhere.
    opens_chats = first is not None and types[first] in (TokenType.CONTROL, TokenType.USER_DEFINED)
    if scheme == "first" and opens_chats:
        logger.warning("In llama.cpp, begin a prompt with a space, unless the template writes it.")
        scheme = "never"
    writer.add_add_space_prefix(scheme != "never")
    if scheme in ("first", "always"):
        where = "after a special token" if scheme == "first" else "before a leading space"
        logger.warning("Unlike this model's tokenizer, llama.cpp adds a space %s.", where)


def _prefix_scheme(layout: Step) -> str:
    """Where a space is put before text: as `Metaspace` names it, or "prepend" for any text."""
    normalizers, splits = _steps(layout["normalizer"]), _steps(layout["pre_tokenizer"])
    if normalizers in ([_MARK_SPACES], [_PREPEND_SPACE, _MARK_SPACES]):
        # Gemma then splits at spaces, of which none is left.
        if all(step.get("pattern") == {"String": " "} for step in splits):
            return "prepend" if _PREPEND_SPACE in normalizers else "never"
    elif not normalizers and [step.get("replacement") for step in splits] == [_SPACE]:
        spans_words = any(_SPACE in token[1:] for token in layout["model"]["vocab"])
        if not (splits[0].get("split", True) and spans_words):
            return str(splits[0].get("prepend_scheme", "always"))
    _refuse("is neither byte-level nor in SentencePiece's style")


def _first_id_of_chats(tokenizer: Tokenizer) -> int | None:
    with contextlib.suppress(InputError):  # It has no template, or none that works.
        ids = ChatTemplate.of(tokenizer).encode([{"role": "user", "content": "Hello"}])
        return next(iter(ids), None)
    return None


def _rendered_chat(tokenizer: Tokenizer) -> str:
    with contextlib.suppress(InputError):
        turns = [{"role": role, "content": "Hello"} for role in ("user", "assistant", "user")]
        return ChatTemplate.of(tokenizer).render(turns, add_generation_prompt=True)
    return ""


def _add_special_tokens(
    writer: gguf.GGUFWriter, tokenizer: Tokenizer, tokens: list[str], first: int | None
) -> None:
    named = tokenizer.named_tokens()
    bos, eos = tokenizer.bos_id, tokenizer.id_of(named["eos_token"])
    if bos is None:
        bos = tokenizer.id_of(named.get("bos_token", ""))
    bos, eos = tokenizer.start_id if bos is None else bos, tokenizer.eos_id if eos is None else eos
    writer.add_bos_token_id(bos)
    writer.add_eos_token_id(eos)
    # llama.cpp puts BOS before every prompt or before none.
    adds_bos = tokenizer.bos_id is not None
    if adds_bos and first not in (None, bos):
        adds_bos = False
        logger.warning("In llama.cpp, begin a prompt that is no chat with %s.", show(tokens[bos]))
    writer.add_add_bos_token(adds_bos)
    writer.add_add_eos_token(False)
    theirs = {"bos_token": tokens[bos], "eos_token": tokens[eos]}
    if template := exported_template(tokenizer, theirs):
        writer.add_chat_template(template)
    # GGUF has two more keys for end tokens. A turn's end comes first, then a tool call's.
    end_tokens = EndTokens.of(tokenizer)
    setters = [writer.add_eom_token_id, writer.add_eot_token_id]
    if end_tokens.of_turns:
        setters.pop()(end_tokens.of_turns[0])
    others = [
        token
        for token in dict.fromkeys((*end_tokens.of_turns, *end_tokens.ids))
        if token not in (eos, *end_tokens.of_turns[:1]) and tokens[token] not in _ALWAYS_STOP
    ]
    for add, token in zip(setters, others, strict=False):
        add(token)
    if left_out := ", ".join(json.dumps(tokens[token]) for token in others[len(setters) :]):
        logger.warning("llama.cpp does not stop at %s: GGUF holds no more end tokens.", left_out)
