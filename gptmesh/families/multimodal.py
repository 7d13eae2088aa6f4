"""Folders that hold a text model beside towers for images or sound, which gptmesh leaves alone."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gptmesh.config.messages import show
from gptmesh.errors import InputError
from gptmesh.families.family import Values

# Before the text model's names: in transformers' modules and newer files, then in older files.
TEXT_PREFIXES = ("model.language_model.", "language_model.model.")
TEXT_CONFIG = "text_config"
IMAGE_ROPE = "mrope_"  # How the settings of RoPE begin that concern images alone.


class Multimodal(NamedTuple):
    text_types: tuple[str, ...]  # The first is meant if the text model names no type.
    class_name: str
    # Settings of the text model that the multimodal class ignores, though the text class does not.
    ignores: tuple[str, ...] = ()


MULTIMODAL = {
    "gemma3": Multimodal(
        ("gemma3_text",), "Gemma3ForConditionalGeneration", ("final_logit_softcapping",)
    ),
    "gemma4": Multimodal(("gemma4_text",), "Gemma4ForConditionalGeneration"),
    "mistral3": Multimodal(("mistral", "ministral3"), "Mistral3ForConditionalGeneration"),
    "qwen3_5": Multimodal(("qwen3_5_text",), "Qwen3_5ForConditionalGeneration"),
}


def multimodal_kind(values: Mapping[str, Any]) -> Multimodal | None:
    """Of a config.json."""
    return MULTIMODAL.get(str(values.get("model_type")))


def text_settings(values: Mapping[str, Any], source: str) -> Values:
    """A config.json as its text model alone would have it."""
    if (kind := multimodal_kind(values)) is None:
        return dict(values)
    text = values.get(TEXT_CONFIG)
    if not isinstance(text, dict):
        raise InputError(f'{source}: "{TEXT_CONFIG}" is {show(text)}. Make it an object.')
    text = {"model_type": kind.text_types[0], **text}
    if text["model_type"] not in kind.text_types:
        raise InputError(
            f'{source}: "model_type" is {show(text["model_type"])} in "{TEXT_CONFIG}". Choose a '
            f"model with {' or '.join(kind.text_types)} there."
        )
    for name in filter(text.get, kind.ignores):
        raise InputError(
            f'{source}: "{name}" is {show(text[name])}, which transformers applies to the text '
            f"model alone, but not in a {values['model_type']} model. Choose one with it off."
        )
    # An outer false wins. An outer true only fills in, since untied releases have it too.
    tie = "tie_word_embeddings"
    if values.get(tie) is False or (values.get(tie) and tie not in text):
        text[tie] = values[tie]
    return text | {
        name: values[name] for name in ("quantization_config", "auto_map") if values.get(name)
    }
