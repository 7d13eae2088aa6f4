"""A tokenizer from the files of a Hugging Face folder, as transformers reads them, and back."""

import contextlib
import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from gptmesh import storage
from gptmesh.errors import InputError
from gptmesh.families import families
from gptmesh.families.family import GENERIC_TOKENIZER, Family, TokenizerClass
from gptmesh.families.multimodal import TEXT_CONFIG, multimodal_kind
from gptmesh.text_files import read_text
from gptmesh.tokenizer.builders import byte_level
from gptmesh.tokenizer.end_tokens import EndTokens, exported_template
from gptmesh.tokenizer.settings import SENTENCEPIECE_FILE, Settings
from gptmesh.tokenizer.tokenizer import (
    END_OF_TEXT,
    Tokenizer,
    choose_bos_id,
    ids_before_text,
    parse_tokenizer,
    require_ids_in_range,
    usual_eos_id,
)

logger = logging.getLogger(__name__)

Locate = Callable[[str], str | None]  # A file's name to its path, if the source has it.

# transformers' classes that change a tokenizer as they load it. Any model's folder may name any.
_GPT2, _NEOX, _GEMMA = "GPT2Tokenizer", "GPTNeoXTokenizer", "GemmaTokenizer"
_LLAMA, _QWEN2, _QWEN3_5 = "LlamaTokenizer", "Qwen2Tokenizer", "Qwen3_5Tokenizer"
# The special tokens that each class has, unless the folder names others.
_DEFAULT_TOKENS = {
    _GPT2: {"bos": END_OF_TEXT, "eos": END_OF_TEXT, "unk": END_OF_TEXT},
    _NEOX: {"bos": END_OF_TEXT, "eos": END_OF_TEXT, "unk": END_OF_TEXT, "pad": "<|padding|>"},
    _QWEN2: {"eos": END_OF_TEXT, "unk": END_OF_TEXT, "pad": END_OF_TEXT},
    _QWEN3_5: {"eos": END_OF_TEXT, "unk": END_OF_TEXT, "pad": END_OF_TEXT},
    _LLAMA: {"bos": "<s>", "eos": "</s>", "unk": "<unk>"},
    _GEMMA: {"bos": "<bos>", "eos": "<eos>", "unk": "<unk>", "pad": "<pad>", "mask": "<mask>"},
}
QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Combining marks, such as the vowels of Hindi, belong to their word.
QWEN3_5_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_WORDS = {_QWEN2: QWEN2_WORDS, _QWEN3_5: QWEN3_5_WORDS}
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# What an export keeps of tokenizer_config.json, beside the special tokens. The other settings are
# built into the stored tokenizer.json, or describe the source's own files.
_KEPT_KEYS = (
    *("chat_template", "response_template", "padding_side", "truncation_side", "model_max_length"),
    *("add_prefix_space", "clean_up_tokenization_spaces", "split_special_tokens"),
)
_ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
SAMPLING_KEYS = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")


def read_hf_tokenizer(
    locate: Locate, eos_id: int | None = None, *, n_vocab: int | None = None, n_ctx: int = 0
) -> Tokenizer:
    """`n_vocab` and `n_ctx` are the model's, and are given only if its weights are used too."""
    inner, text = _read_vocabulary(locate)
    whole, generation = (_read(locate, name) for name in ("config.json", "generation_config.json"))
    # As in transformers' generation, a multimodal model's own settings win over its text tower's.
    tower = _text_config(whole)
    model = tower | {key: x for key, x in whole.items() if x is not None or key not in tower}
    if not generation and model.keys() & SAMPLING_KEYS:  # Older models have them here.
        generation = {key: model[key] for key in (*_ID_KEYS, *SAMPLING_KEYS) if key in model}
    options, added = _read_options(locate)
    if tower and not options.get("chat_template"):
        options |= _processors_template(locate)
    if text is not None and n_vocab and (spare := _added_past_the_model(inner, n_vocab)):
        layout = json.loads(text)
        layout["added_tokens"] = [x for x in layout["added_tokens"] if x["id"] not in spare]
        text = json.dumps(layout, ensure_ascii=False)
        inner, added = parse_tokenizer(text), spare | added  # `_add_tokens` warns of each.
    kind = _tokenizer_class(whole, options)
    require_ids_in_range(vocab := inner.get_vocab())
    defaults = {
        f"{role}_token": s for role, s in _DEFAULT_TOKENS.get(kind, {}).items() if s in vocab
    }
    if padding := inner.padding:
        defaults |= {"pad_token": padding["pad_token"], "padding_side": padding["direction"]}
    options = defaults | options
    changed = _apply_class(inner, kind, options) | _add_tokens(inner, added, n_vocab)
    # Where there is a tokenizer.json, transformers goes by its post-processor alone.
    if text is None and options.get("add_bos_token") and options.get("bos_token") in vocab:
        inner.post_processor = _adding_bos(options["bos_token"], vocab[options["bos_token"]])
    if changed or text is None:
        text = str(inner.to_str())
        inner = parse_tokenizer(text)  # The library indexes added tokens by the old normalizer.
    eos_ids = _eos_ids(inner, model, generation, options, trusted=n_vocab is not None)
    kept = {key: value for key, value in options.items() if key in _KEPT_KEYS or _names_tokens(key)}
    of_model: dict[str, Any] = {
        "token_ids": {key: model[key] for key in _ID_KEYS if key in model},
        "generation_config": generation or None,
        "context": n_ctx,
        "model_config": whole,
    }
    # Beside a byte-level tokenizer, a file of that name is not SentencePiece's.
    if n_vocab and not _is_byte_level(inner) and (path := locate(SENTENCEPIECE_FILE)):
        of_model["sentencepiece"] = storage.read_bytes(path)
    settings = Settings(choose_bos_id(inner), eos_ids, kept, **(of_model if n_vocab else {}))
    return Tokenizer(inner, eos_id, text, settings)


def write_hf_tokenizer(
    folder: str, tokenizer: Tokenizer, family: Family, n_ctx: int, has_config: bool = False
) -> dict[str, Any]:
    """Writes every file but config.json, and gives the special tokens' entries of that.

    `has_config` says that the folder gets one, by which transformers knows the model's type.
    """
    settings, inner = tokenizer.settings, parse_tokenizer(tokenizer.to_json())
    bos = None if tokenizer.bos_id is None else inner.id_to_token(tokenizer.bos_id)
    options: dict[str, Any] = {
        "bos_token": bos or tokenizer.eos_token,
        "clean_up_tokenization_spaces": False,
        "model_max_length": n_ctx,
    }
    if settings.token_ids is not None and not bos:
        del options["bos_token"]  # A source that names none gets none.
    options |= settings.tokenizer_config
    if settings.token_ids is None or n_ctx != settings.context:
        options["model_max_length"] = n_ctx
    options |= {
        "eos_token": tokenizer.named_tokens()["eos_token"],
        # Any other class would rebuild the tokenizer with its own way of splitting text.
        "tokenizer_class": f"{GENERIC_TOKENIZER.name}Fast",
        "add_bos_token": bos is not None,
        # Not `token_type_ids`: some families would add their embeddings to the input.
        "model_input_names": ["input_ids", "attention_mask"],
    }
    end_tokens = EndTokens.of(tokenizer)
    token_ids, generation = _model_settings(tokenizer, end_tokens)
    if not _stopping_ids(settings).issuperset(end_tokens.of_turns[:1]):
        # Servers and llama.cpp's converter stop at this one.
        options["eos_token"] = inner.id_to_token(end_tokens.of_turns[0])
        options["chat_template"] = exported_template(tokenizer, options)
    layout = json.loads(tokenizer.to_json())
    if settings.token_ids is None or len(ids_before_text(inner)) > 1:
        # The model has seen no token that the post-processor adds, apart from BOS.
        layout["post_processor"] = bos and _state(_adding_bos(bos, tokenizer.start_id))
    theirs = family.tokenizer
    is_multimodal = has_config and bool(_text_config(settings.model_config or {}))
    if _is_forced(theirs, is_multimodal) and _apply_class(inner, theirs.name, options):
        logger.warning(
            "transformers splits the text of every %s model as %s does, and this model's "
            "tokenizer does not. Load it with PreTrainedTokenizerFast, not AutoTokenizer.",
            *(family.model_type, theirs.name),
        )
    if has_config and theirs.byte_level_name and _is_byte_level(inner):
        options["tokenizer_class"] = theirs.byte_level_name
    if settings.sentencepiece:
        storage.write_bytes(storage.join(folder, SENTENCEPIECE_FILE), settings.sentencepiece)
        # Its readers look here for the tokens that were added since it was made.
        options["added_tokens_decoder"] = {
            token["id"]: {key: token[key] for key in ("content", *_TOKEN_FLAGS)}
            for token in layout["added_tokens"]
        }
    if is_multimodal and isinstance(template := options.get("chat_template"), str):
        # A processor does not look in tokenizer_config.json.
        storage.write_bytes(storage.join(folder, "chat_template.jinja"), template.encode())
    storage.write_json(storage.join(folder, "tokenizer.json"), layout)
    storage.write_json(storage.join(folder, "tokenizer_config.json"), options)
    storage.write_json(storage.join(folder, "generation_config.json"), generation)
    return token_ids


def _stopping_ids(settings: Settings) -> set[int]:
    """Where transformers stops the source. It reads config.json only if that is all there is."""
    return set(_declared_eos_ids(settings.generation_config or settings.token_ids or {}, "it"))


def _model_settings(
    tokenizer: Tokenizer, end_tokens: EndTokens
) -> tuple[dict[str, Any], dict[str, Any]]:
    """config.json's ids and generation_config.json: the source's, where they still hold."""
    settings = tokenizer.settings
    all_eos = {
        "eos_token_id": list(end_tokens.ids) if len(end_tokens.ids) > 1 else tokenizer.eos_id
    }
    token_ids = {"bos_token_id": tokenizer.start_id, **all_eos, **(settings.token_ids or {})}
    stopping, of_model = _stopping_ids(settings), _declared_eos_ids(token_ids, "config.json")
    if tokenizer.eos_id not in of_model or not stopping.issuperset(end_tokens.of_turns):
        token_ids |= all_eos
    generation = settings.generation_config or token_ids
    # An end-of-text token of the user's own choice replaces the source's.
    is_complete = stopping.issuperset(end_tokens.ids) and tokenizer.eos_id in settings.eos_ids
    return token_ids, generation if is_complete else generation | all_eos


def _read(locate: Locate, name: str) -> dict[str, Any]:
    content = storage.read_json(path) if (path := locate(name)) else {}
    if not isinstance(content, dict):
        raise InputError(f"{name} holds no JSON object. Restore it from a copy.")
    return content


def _text_config(model: Mapping[str, Any]) -> dict[str, Any]:
    """The text tower's part of config.json. It is empty unless the model is multimodal."""
    tower = model.get(TEXT_CONFIG)
    return tower if isinstance(tower, dict) else {}


def _processors_template(locate: Locate) -> dict[str, Any]:
    """An older multimodal folder keeps its chat template with the processor alone."""
    for name in ("processor_config.json", "chat_template.json"):
        if template := _read(locate, name).get("chat_template"):
            return {"chat_template": template}
    return {}


@contextlib.contextmanager
def _parsing(name: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError):
        raise InputError(
            f"{name} describes a token in a way that transformers does not. Restore it from a copy."
        ) from None


def _read_vocabulary(locate: Locate) -> tuple[tokenizers.Tokenizer, str | None]:
    """The tokenizer, and the text of its tokenizer.json if it has one."""
    if path := locate("tokenizer.json"):
        text = read_text(path)
        return parse_tokenizer(text), text
    if not ((vocab_path := locate("vocab.json")) and (merges_path := locate("merges.txt"))):
        raise InputError(
            "has no tokenizer.json, nor vocab.json with merges.txt. Check the name, or add one."
        )
    vocab, lines = storage.read_json(vocab_path), read_text(merges_path).split("\n")
    pairs = [line.partition(" ")[::2] for line in lines if line and not line.startswith("#version")]
    try:
        inner = byte_level(models.BPE(vocab, pairs))
    except Exception as error:  # The library raises no narrower class.
        raise InputError(
            f"vocab.json and merges.txt are no tokenizer ({error}). Restore them from a copy."
        ) from None
    if END_OF_TEXT in vocab:
        inner.add_special_tokens([END_OF_TEXT])
    return inner, None


def _read_options(locate: Locate) -> tuple[dict[str, Any], dict[int, AddedToken]]:
    """tokenizer_config.json with what the files around it add, and the added tokens by id."""
    with _parsing("tokenizer_config.json"):
        options = _with_plain_tokens(_read(locate, "tokenizer_config.json"))
        added = {
            int(i): AddedToken(
                token["content"], **{k: token[k] for k in _TOKEN_FLAGS if k in token}
            )
            for i, token in options.get("added_tokens_decoder", {}).items()
        }
    if "added_tokens_decoder" not in options:  # An older folder has two more files in its place.
        with _parsing("special_tokens_map.json"):
            options |= _with_plain_tokens(_read(locate, "special_tokens_map.json"))
        special = [value for key, value in options.items() if key.endswith("_token")]
        special += [token for key in _TOKEN_LISTS for token in options.get(key) or ()]
        with _parsing("added_tokens.json"):
            added = {
                int(i): AddedToken(token, special=token in special, normalized=token not in special)
                for token, i in _read(locate, "added_tokens.json").items()
            }
    if template := locate("chat_template.jinja"):
        options["chat_template"] = read_text(template)
        if for_tools := locate("additional_chat_templates/tool_use.jinja"):
            named = {"default": options["chat_template"], "tool_use": read_text(for_tools)}
            options["chat_template"] = [{"name": k, "template": v} for k, v in named.items()]
    return options, added


def _names_tokens(key: str) -> bool:
    return key in _TOKEN_LISTS or (key.endswith("_token") and not key.startswith("add_"))


def _with_plain_tokens(options: dict[str, Any]) -> dict[str, Any]:
    """Turns each special token into its spelling. The files may hold an object in its place."""

    def spelling(token: Any) -> Any:
        return token if token is None or isinstance(token, str) else str(token["content"])

    def plain(key: str, value: Any) -> Any:
        if key not in _TOKEN_LISTS or value is None:
            return spelling(value)
        if isinstance(value, dict):
            return {name: spelling(token) for name, token in value.items()}
        return [spelling(token) for token in value]

    return {k: plain(k, value) if _names_tokens(k) else value for k, value in options.items()}


def _tokenizer_class(model: Mapping[str, Any], options: Mapping[str, Any]) -> str:
    named = str(options.get("tokenizer_class") or model.get("tokenizer_class") or "")
    tower, kind = _text_config(model), multimodal_kind(model)
    family = families().get(str((tower or model).get("model_type", kind and kind.text_types[0])))
    own = family.tokenizer if family else GENERIC_TOKENIZER
    return named.removesuffix("Fast") if named and not _is_forced(own, bool(tower)) else own.name


def _is_forced(own: TokenizerClass, is_multimodal: bool) -> bool:
    return own.is_forced or (own.is_forced_if_multimodal and is_multimodal)


def _apply_class(inner: tokenizers.Tokenizer, kind: str, options: Mapping[str, Any]) -> bool:
    """Splits text as that class of transformers does. Gives whether anything changed."""
    before = _pipeline(inner)
    prefix_space = options.get("add_prefix_space")
    if kind in (_GPT2, _NEOX) and isinstance(inner.pre_tokenizer, pre_tokenizers.ByteLevel):
        inner.pre_tokenizer.add_prefix_space = bool(prefix_space)
        if kind == _NEOX:
            inner.normalizer = normalizers.NFC()
    elif kind in _WORDS and _is_byte_level(inner):
        words = pre_tokenizers.Split(tokenizers.Regex(_WORDS[kind]), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space), use_regex=False)
        inner.normalizer = normalizers.NFC()
        inner.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    elif kind == _LLAMA and isinstance(inner.model, models.BPE) and "▁" in before:
        has_prefix = prefix_space is not False
        scheme = ("always" if options.get("legacy") else "first") if has_prefix else "never"
        inner.normalizer = normalizers.Sequence([])
        inner.pre_tokenizer = pre_tokenizers.Metaspace("▁", scheme, split=False)
        joins = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        inner.decoder = decoders.Sequence([*joins, *[decoders.Strip(" ", 1)] * has_prefix])
    return _pipeline(inner) != before


def _is_byte_level(inner: tokenizers.Tokenizer) -> bool:
    return '"ByteLevel"' in _pipeline(inner)


def _pipeline(inner: tokenizers.Tokenizer) -> str:
    """The steps around the vocabulary, without `trim_offsets`, which changes no id."""
    steps = [_state(step) for step in (inner.normalizer, inner.pre_tokenizer, inner.decoder)]
    return re.sub(r'"trim_offsets": \w+', "", json.dumps(steps, ensure_ascii=False))


def _state(step: Any) -> Any:
    """A step of the library's pipeline, as tokenizer.json holds it."""
    return None if step is None else json.loads(step.__getstate__())


def _adding_bos(bos: str, bos_id: int) -> processors.TemplateProcessing:
    # The template's syntax has no escapes, so it refers to the token by a name.
    token = {"id": "bos", "ids": [bos_id], "tokens": [bos]}
    return processors.TemplateProcessing("bos $A", "bos $A bos:1 $B:1", [token])


def _added_past_the_model(inner: tokenizers.Tokenizer, n_vocab: int) -> dict[int, AddedToken]:
    """Special tokens without an embedding, such as the image token of Gemma 3's text models."""
    spare = {i: x for i, x in inner.get_added_tokens_decoder().items() if i >= n_vocab}
    fits = inner.get_vocab_size(with_added_tokens=False) <= n_vocab
    return spare if fits and all(token.special for token in spare.values()) else {}


def _add_tokens(
    inner: tokenizers.Tokenizer, added: Mapping[int, AddedToken], n_vocab: int | None
) -> bool:
    """Adds those that tokenizer.json lacks. Gives whether there were any."""
    present, size, changed = inner.get_added_tokens_decoder(), inner.get_vocab_size(), False
    for token_id, token in sorted(added.items()):
        if token_id in present and present[token_id].content == token.content:
            continue
        known_id = inner.token_to_id(token.content)
        if token_id != (size if known_id is None else known_id) or token_id == n_vocab:
            logger.warning(
                "The added token %r is left out: the id %d does not fit the vocabulary.",
                *(token.content, token_id),
            )
            continue
        inner.add_tokens([token])
        size, changed = size + (known_id is None), True
    return changed


def _declared_eos_ids(content: Mapping[str, Any], name: str) -> list[int]:
    given = content.get("eos_token_id")
    ids = given if isinstance(given, list) else [] if given is None else [given]
    if any(type(token_id) is not int for token_id in ids):
        raise InputError(f'"eos_token_id" in {name} is no id or list of ids. Correct it.')
    return ids


def _eos_ids(
    inner: tokenizers.Tokenizer,
    model: Mapping[str, Any],
    generation: Mapping[str, Any],
    options: Mapping[str, Any],
    trusted: bool,
) -> tuple[int, ...]:
    """The one that closes a document, and then the others.

    A config often keeps the default id of another vocabulary. Unless it is `trusted`, only its
    special tokens count.
    """
    vocab, added = inner.get_vocab(), inner.get_added_tokens_decoder()
    valid = set(vocab.values()) if trusted else {i for i, token in added.items() if token.special}
    of_model = [i for i in _declared_eos_ids(model, "config.json") if i in valid]
    others = [i for i in _declared_eos_ids(generation, "generation_config.json") if i in valid]
    named = (
        vocab[options["eos_token"]] if options.get("eos_token") in vocab else usual_eos_id(vocab)
    )
    if not of_model and named is not None:
        of_model = [named]
    return tuple(dict.fromkeys(of_model + others))
