"""Between our config and transformers' `config.json`, and which family can hold a model."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from gptmesh.config import SHAPE_KEYS, Config
from gptmesh.config.messages import show, suggest
from gptmesh.config.schema import check_keys
from gptmesh.errors import InputError, for_caller, setting
from gptmesh.families import families
from gptmesh.families.conversions import layer_types
from gptmesh.families.family import COMMON_KEYS, GENERIC_TOKENIZER, Family, HfConfig
from gptmesh.families.multimodal import IMAGE_ROPE, MULTIMODAL, text_settings
from gptmesh.model.decoder import decoder_of
from gptmesh.tokenizer.hf_files import SAMPLING_KEYS

# Any family can hold these keys in its weights: as biases of zero, or as scaled queries. An export
# records their values under this entry of config.json.
_NOTE = "gptmesh"
_BIASES = ("qkv_bias", "attn_out_bias", "mlp_bias")
_SCALES = ("scale_attention", "attention_scale")
_FOLDED_KEYS = ("no_bias", *_BIASES, *_SCALES)
# These change what a model computes or samples, but not its weights.
_BEHAVIOURS = ("mlm_training", "mask_documents", "entmax_sampling")
# Each changes what transformers computes, so it is refused unless the family has read it.
_MUST_BE_OFF = (
    *("scale_attn_by_inverse_layer_idx", "add_cross_attention", "pruned_heads"),
    *("quantization_config", "auto_map", "use_sliding_window", "sliding_window"),
    *("rope_interleaved", "attention_chunk_size", "per_layer_config", "attn_logit_softcapping"),
    *("use_bidirectional_attention", "router_jitter_noise", "dual_chunk_attention_config"),
)
# An export never takes these from its source: they describe its files, or are written elsewhere.
_NOT_KEPT = ("dtype", "auto_map", "tokenizer_class", "rope_parameters", *SAMPLING_KEYS)
_NOT_KEPT_PREFIXES = ("_", "transformers_")


def from_hf_config(values: Mapping[str, Any], source: str) -> tuple[Family, Config]:
    """The model that their config describes. A setting that we would not honour is refused.

    Of a multimodal model it gives the text model, whose key `family` names the whole.
    """
    outer_type, values = values.get("model_type"), text_settings(values, source)
    model_type, known = values.get("model_type"), families()
    if not isinstance(model_type, str) or model_type not in known:
        raise InputError(
            f'{source}: "model_type" is {show(model_type)}, a family that gptmesh does not have. '
            f"Choose one of {', '.join(sorted([*known, *MULTIMODAL]))}, or load a plug-in that "
            "adds it."
        )
    family = known[model_type]
    theirs, ours = HfConfig(values, family.defaults, source), dict(family.fixed)
    for key, name in family.keys.items():
        if (common := COMMON_KEYS.get(key, name)) != name and common in values:
            ours[key] = theirs.checked(common, values[common], int)
        else:
            ours[key] = theirs.get(name, nullable=key == "n_kv_head")
    ours["no_weight_tie"] = not theirs.get("tie_word_embeddings")
    check_keys(ours, source)  # The conversions make lists of these sizes.
    for conversion in family.conversions:
        ours |= conversion.read(theirs, ours)
    width, heads = ours["n_embd"], ours["n_head"]
    implied = {"n_inner": 4 * width, "n_kv_head": heads, "head_dim": width / heads}
    ours |= {key: None for key, value in implied.items() if ours.get(key) == value}
    config = Config.from_dict(ours | {"family": outer_type}, source)
    for name in _MUST_BE_OFF:
        if values.get(name) and name not in theirs.asked:
            theirs.refuse(name, "that setting off")
    if not values.get("is_causal", True):
        theirs.refuse("is_causal", "causal attention")
    if values.get("layer_types") not in (None, layer_types(config)):
        theirs.refuse("layer_types", show(layer_types(config)))
    return family, config


def as_it_was_exported(config: Config, values: Mapping[str, Any]) -> Config:
    """With the keys that our own export folded into the weights, if it wrote this file."""
    note = text_settings(values, config.source).get(_NOTE)
    noted = {key: note[key] for key in _FOLDED_KEYS if isinstance(note, dict) and key in note}
    return config.replace(**noted)


def to_hf_config(family: Family, config: Config, exported: Config | None = None) -> dict[str, Any]:
    """All but the ids of the special tokens. `exported` is the model before any folding."""
    found = {
        "model_type": family.model_type,
        "architectures": [family.class_name],
        **{name: config.meaning(key) for key, name in family.keys.items()},
        "tie_word_embeddings": not config.no_weight_tie,
        # Or else the family's own would apply, which may lie outside this vocabulary.
        "pad_token_id": None,
    }
    for conversion in family.conversions:
        found |= conversion.write(config)
    return found | {_NOTE: {key: getattr(exported or config, key) for key in _FOLDED_KEYS}}


def is_kept(name: str) -> bool:
    """Whether an export may take this setting from its source."""
    return name not in _NOT_KEPT and not name.startswith(_NOT_KEPT_PREFIXES)


def with_other_settings(
    family: Family, values: Mapping[str, Any], of_source: Mapping[str, Any]
) -> dict[str, Any]:
    """Adds to a config.json what only other readers need.

    That is each setting of the source's that leaves the model as it is, and the context's names.
    """
    found, (_, model) = dict(values), from_hf_config(values, "config.json")
    of_source = text_settings(of_source, model.source)
    if of_source.get("model_type") != family.model_type:
        of_source = {}
    for name, value in of_source.items():
        if name not in found and is_kept(name):
            with contextlib.suppress(InputError):
                if from_hf_config(found | {name: value}, model.source)[1] == model:
                    found[name] = value
    rope = of_source.get("rope_scaling") or of_source.get("rope_parameters")
    of_images = isinstance(rope, dict) and {k: rope[k] for k in rope if k.startswith(IMAGE_ROPE)}
    if of_images and "rope_theta" in found:
        own = {k: found.pop(k) for k in ("rope_theta", "partial_rotary_factor") if k in found}
        scaling = found.pop("rope_scaling", None) or {"rope_type": "default"}
        found["rope_parameters"] = own | scaling | of_images
    same_context = of_source.get(family.keys.get("n_ctx", "")) == model.n_ctx
    for name in (name for name in family.context_names if name not in values):
        found[name] = (same_context and found.get(name)) or model.n_ctx
    return found


class Fit(NamedTuple):
    """How a family would hold a model."""

    family: Family
    ours: Config  # The model, with what the family can hold in its weights folded in.
    theirs: Config  # What transformers would compute.

    def lost_keys(self) -> list[str]:
        def matters(key: str) -> bool:
            with contextlib.suppress(InputError):
                changed = self.ours.replace(**{key: getattr(self.theirs, key)})
                return decoder_of(changed) != decoder_of(self.ours)
            return True

        differing = [
            key for key in SHAPE_KEYS if self.ours.meaning(key) != self.theirs.meaning(key)
        ]
        return list(filter(matters, differing)) or differing


def choose_family(config: Config, context: int = 0) -> tuple[Family, Config]:
    """The family that holds a model with the least folding, and the model as it sees it.

    `context` is the one to be exported, if that is longer than `n_ctx`.
    """
    shape = {key: getattr(config, key) for key in SHAPE_KEYS}
    model = Config.from_dict(shape | {"n_ctx": max(config.n_ctx, context)}, config.source)
    fits = [fit for family in _candidates(config) for fit in _fits(family, model)]
    exact = [fit for fit in fits if decoder_of(fit.ours) == decoder_of(fit.theirs)]
    if not exact:
        raise _cannot_hold(config, fits)
    best = min(exact, key=lambda fit: _folding(model, fit))
    for key in _BEHAVIOURS:
        if getattr(config, key):
            raise InputError(
                f'{config.source}: Hugging Face\'s {best.family.model_type} has no "{key}". Export '
                f"a savedmodel, or add {setting(key, False)} to export the weights without it."
            )
    return best.family, best.theirs


def loses_qkv_bias(config: Config, theirs: Config) -> bool:
    return config.qkv_bias and not config.no_bias and not theirs.qkv_bias


def _candidates(config: Config) -> list[Family]:
    known = families()
    if config.family is None:
        return list(known.values())
    if config.family in MULTIMODAL:
        return [known[name] for name in MULTIMODAL[config.family].text_types]
    if config.family not in known:
        how = for_caller("--plugin FILE", "an import, before this call")
        advice = suggest(config.family, known, f"Load the plug-in that adds it with {how}.")
        raise InputError(
            f'{config.source}: "family" is {show(config.family)}, which is unknown. {advice}'
        )
    return [known[config.family]]


def _fits(family: Family, model: Config) -> Iterator[Fit]:
    forms = [model]
    # A window that covers the context hides nothing, so a family with none can hold the model.
    is_idle = model.local_attention_radius >= model.n_ctx and not model.rotary_base_local
    if "local" in model.layer_attention and is_idle:
        kinds = ["global" if kind == "local" else kind for kind in model.layer_attention]
        forms.append(model.replace(attention_types=[[kinds, 1]]))
    for form in forms:
        with contextlib.suppress(InputError):  # The family has no model of this shape at all.
            _, theirs = from_hf_config(to_hf_config(family, form), model.source)
            yield Fit(family, _folded(form, family, theirs), theirs)


def _folded(model: Config, family: Family, theirs: Config) -> Config:
    biases = {
        key: any(getattr(of, key) and not of.no_bias for of in (model, theirs)) for key in _BIASES
    }
    if family.folds_qkv_bias:
        biases["qkv_bias"] = False
    scales = {key: getattr(theirs, key) for key in _SCALES}
    no_bias = model.no_bias and theirs.no_bias
    return model.replace(**biases, **scales, no_bias=no_bias, share_parameters=False)


def _folding(model: Config, fit: Fit) -> tuple[int, ...]:
    """What an export would change, gravest first."""
    tokenizer = fit.family.tokenizer
    return (
        fit.family.last_resort,
        loses_qkv_bias(model, fit.theirs),
        tokenizer.is_forced and tokenizer.name != GENERIC_TOKENIZER.name,  # Ids may change.
        fit.ours.layer_attention != model.layer_attention,
        fit.theirs.score_scale != model.score_scale,
        sum(spec.size for spec in decoder_of(fit.theirs).weight_specs.values()),
    )


def _cannot_hold(config: Config, fits: list[Fit]) -> InputError:
    advice = "Export a savedmodel instead."
    if config.family:
        advice = f"Add {setting('family', None)} to let another be chosen, or export a savedmodel."
    if not fits:
        return InputError(
            f"{config.source}: {config.family or 'Hugging Face'} has no model with these layers, "
            f"heads of this shape and these settings of RoPE. {advice}"
        )
    nearest = min(fits, key=lambda fit: (len(fit.lost_keys()), fit.family.last_resort))
    values = config.to_dict()
    options = ", ".join(f'"{key}": {show(values[key])}' for key in nearest.lost_keys())
    return InputError(
        f"{config.source}: Hugging Face's nearest family, {nearest.family.model_type}, cannot "
        f"hold {options}. {advice}"
    )
