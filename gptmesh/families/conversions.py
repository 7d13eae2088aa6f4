"""The settings that several families share, as conversions to and from our keys."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gptmesh.config import Config
from gptmesh.config.messages import show
from gptmesh.config.schema import check_keys
from gptmesh.errors import InputError
from gptmesh.families.family import Conversion, HfConfig, Values

# Each of ours, with their names for it. The first is the one that we write.
# Their `leaky_relu` is left out, since it has another slope.
ACTIVATIONS = {
    "gelu": ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"),
    "gelu_exact": ("gelu", "gelu_python"),
    "quick_gelu": ("quick_gelu",),
    "relu": ("relu",),
    "relu6": ("relu6",),
    "squared_relu": ("relu2",),
    "silu": ("silu", "swish"),
    "hard_swish": ("hardswish",),
    "mish": ("mish",),
    "sigmoid": ("sigmoid",),
    "tanh": ("tanh",),
    "identity": ("linear",),
}
LAYER_TYPES = {
    "global": "full_attention",
    "local": "sliding_attention",
    "deltanet": "linear_attention",
    "conv": "conv",
}
SCALINGS = ("linear", "llama3", "yarn")
ORIGINAL = "original_max_position_embeddings"
QUERY_GROWTH = "llama_4_scaling_beta"  # Only Ministral 3 honours this setting of YaRN.


def activation(setting: str, spellings: Mapping[str, str] = {}) -> Conversion:
    """`spellings` are the names that this family writes, where they are not the usual ones."""

    def read(theirs: HfConfig, _: Values) -> Values:
        for ours, names in ACTIVATIONS.items():
            if theirs.raw(setting) in names:
                return {"activation_function": ours}
        theirs.refuse(setting, "one of " + ", ".join(names[0] for names in ACTIVATIONS.values()))

    def write(config: Config) -> Values:
        ours = config.meaning("activation_function")
        return {setting: spellings.get(ours) or ACTIVATIONS.get(ours, ["relu"])[0]}

    return Conversion(read, write)


def dropouts(**settings: str) -> Conversion:
    """Written for transformers' sake, and never read: a run chooses its own dropout."""
    return Conversion(
        lambda *_: {}, lambda config: {name: getattr(config, key) for key, name in settings.items()}
    )


def biases(attention: str | None = None, mlp: str | None = None) -> Conversion:
    """Their switches for biases, in a family whose norms have none."""

    def read(theirs: HfConfig, _: Values) -> Values:
        in_attention, in_mlp = (bool(name and theirs.get(name)) for name in (attention, mlp))
        if not (in_attention or in_mlp):
            return {}
        attention_keys = dict.fromkeys(("qkv_bias", "attn_out_bias"), in_attention)
        return {"no_bias": False, "mlp_bias": in_mlp, **attention_keys}

    def write(config: Config) -> Values:
        wanted = {attention: config.qkv_bias or config.attn_out_bias, mlp: config.mlp_bias}
        return {name: on and not config.no_bias for name, on in wanted.items() if name}

    return Conversion(read, write)


def _require_whole_heads(theirs: HfConfig, ours: Values) -> Values:
    if ours["n_embd"] % ours["n_head"]:
        theirs.refuse("num_attention_heads", 'a number of heads that divides "hidden_size"')
    return {}


# transformers insists on this in some families, whatever their `head_dim`.
HEADS_DIVIDE_WIDTH = Conversion(_require_whole_heads, lambda _: {})


def rope(
    base: str = "rope_theta",
    fraction: str | None = None,
    scalings: Sequence[str] = SCALINGS,
    adjust: Callable[[Values], Values] = dict,
) -> Conversion:
    """Reads the forms of transformers 4 and 5, and writes that of 4, which both read.

    `adjust` gives the settings of RoPE in their usual form.
    """

    def read(theirs: HfConfig, ours: Values) -> Values:
        name = "rope_scaling" if theirs.raw("rope_scaling") else "rope_parameters"
        settings = adjust(rope_settings(theirs, name, theirs.raw(name)))
        own_share = theirs.get(fraction or "partial_rotary_factor", float)
        share = settings.pop("partial_rotary_factor", own_share or 1)
        if share != 1 and not fraction:
            theirs.refuse(
                "partial_rotary_factor" if own_share == share else name, "whole heads rotated"
            )
        found = read_rope(theirs, ours, name, {"rope_theta": theirs.raw(base)} | settings, scalings)
        return found | {"rotary_fraction": theirs.checked(name, share, float)}

    def write(config: Config) -> Values:
        share = {fraction: config.rotary_fraction} if fraction else {}
        return {base: config.rotary_base, **write_scaling(config, scalings), **share}

    return Conversion(read, write)


def rope_settings(theirs: HfConfig, name: str, value: Any) -> Values:
    if not isinstance(value, dict | None):
        theirs.refuse(name, "an object there")
    return dict(value or {})


def read_rope(
    theirs: HfConfig, ours: Values, name: str, settings: Values, scalings: Sequence[str]
) -> Values:
    """The base and the scaling in `settings`, which are from their setting `name`."""
    settings, wanted = dict(settings), f"no RoPE scaling{''.join(f', or {x}' for x in scalings)}"
    base = theirs.checked("rope_theta", settings.pop("rope_theta"), float)
    kind = settings.pop("rope_type", settings.pop("type", "default"))
    if kind == "default" and not settings:
        return {"rotary_base": base}
    if kind not in scalings or QUERY_GROWTH in settings:
        theirs.refuse(name, wanted)
    if kind not in ("linear", "proportional"):
        settings[ORIGINAL] = theirs.get(ORIGINAL) or settings.get(ORIGINAL, ours["n_ctx"])
    if kind == "longrope" and settings.get("factor") is None:
        settings["factor"] = ours["n_ctx"] / theirs.checked(ORIGINAL, settings[ORIGINAL], int)
    scaling = {"rotary_scaling": {"rope_type": kind, **settings}}
    try:
        return {"rotary_base": base, **check_keys(scaling, theirs.source)}
    except InputError:
        theirs.refuse(name, f"the usual settings of {kind} scaling")


def write_scaling(config: Config, scalings: Sequence[str]) -> Values:
    scaling = config.rotary_scaling
    if not scaling or scaling.rope_type not in scalings:
        return {}
    return {"rope_scaling": {k: x for k, x in scaling.to_json().items() if k != QUERY_GROWTH}}


def read_rope_by_kind(
    theirs: HfConfig, ours: Values, scalings: Sequence[str], bases: Sequence[Any] = (None, None)
) -> Values:
    """RoPE with settings for global layers, and a base alone for local ones.

    In transformers 4's form, those two have `bases`, and `rope_scaling` is of the global ones.
    """
    name = "rope_parameters"
    by_kind = rope_settings(theirs, name, theirs.raw(name))
    if not set(by_kind) <= set(LAYER_TYPES.values()):
        theirs.refuse(name, "settings for each kind of layer")
    full, sliding = (
        {"rope_theta": base} | rope_settings(theirs, name, by_kind.get(LAYER_TYPES[kind]))
        for kind, base in zip(("global", "local"), bases, strict=True)
    )
    scaling = rope_settings(theirs, "rope_scaling", theirs.raw("rope_scaling"))
    if scaling and bases[0] is None:
        theirs.refuse("rope_scaling", f'its settings of RoPE in "{name}"')
    # transformers reads these one way for a single kind of layer, and another way for several.
    if scaling and "rope_type" not in scaling:
        theirs.refuse("rope_scaling", '"rope_type" there, not "type"')
    name_of_full = "rope_scaling" if scaling else name
    if (full | scaling).get("truncate") is False:
        theirs.refuse(name_of_full, 'no "truncate" there')
    if theirs.raw("partial_rotary_factor") not in (None, 1):
        theirs.refuse("partial_rotary_factor", "no such setting for all layers at once")
    kind = (full | scaling).get("rope_type", full.get("type"))
    if theirs.raw(ORIGINAL) and kind in ("yarn", "llama3"):
        theirs.refuse(ORIGINAL, f'that setting only in "{name_of_full}"')
    found = read_rope(theirs, ours, name_of_full, full | scaling, scalings)
    return found | {"rotary_base_local": read_rope(theirs, ours, name, sliding, ())["rotary_base"]}


def rope_by_kind(scalings: Sequence[str]) -> Conversion:
    """In transformers 5's form."""

    def write(config: Config) -> Values:
        full = write_scaling(config, scalings).get("rope_scaling", {"rope_type": "default"})
        if full["rope_type"] == "proportional" and full["factor"] == 1:
            del full["factor"]  # transformers warns of it.
        local = config.rotary_base_local or config.rotary_base
        by_kind = {
            LAYER_TYPES["global"]: full | {"rope_theta": config.rotary_base},
            LAYER_TYPES["local"]: {"rope_type": "default", "rope_theta": local},
        }
        return {"rope_parameters": by_kind}

    return Conversion(lambda theirs, ours: read_rope_by_kind(theirs, ours, scalings), write)


def repeating(kinds: list[str]) -> Values:
    """Each layer's kind, as the shortest repeating pattern."""
    count = len(kinds)
    period = next(n for n in range(1, count + 1) if kinds[:n] * (count // n) == kinds)
    return (
        {"attention_types": [[kinds[:period], count // period]]} if {*kinds} != {"global"} else {}
    )


def local_layers(is_local: Sequence[bool], window: int | None) -> Values:
    """Our keys for a sliding window on some layers."""
    found = repeating(["local" if local else "global" for local in is_local])
    return found and found | {"local_attention_radius": window}


def layer_kinds(kinds: Sequence[str], kind_of: Callable[[HfConfig, int], str]) -> Conversion:
    """Their `layer_types`, of those `kinds` of ours. Without that list, `kind_of` each layer."""

    def read(theirs: HfConfig, ours: Values) -> Values:
        layers, names = range(ours["n_layer"]), [LAYER_TYPES[kind] for kind in kinds]
        if (listed := theirs.raw("layer_types")) is None:
            listed = [LAYER_TYPES[kind_of(theirs, layer)] for layer in layers]
        is_list = isinstance(listed, list) and len(listed) == len(layers)
        if not is_list or any(name not in names for name in listed):
            theirs.refuse("layer_types", f"{' or '.join(names)} for each layer")
        found = repeating([kinds[names.index(name)] for name in listed])
        if LAYER_TYPES["local"] in listed:
            return found | {"local_attention_radius": theirs.get("sliding_window")}
        if "local" in kinds:
            theirs.raw("sliding_window")  # No layer has it.
        return found

    def write(config: Config) -> Values:
        own = [LAYER_TYPES[x if x in kinds else "global"] for x in config.layer_attention]
        window = {"sliding_window": config.local_attention_radius} if "local" in kinds else {}
        return {"layer_types": own, **window}

    return Conversion(read, write)


def requiring(**settings: Any) -> Conversion:
    """Settings that must have one value, if they are given."""

    def read(theirs: HfConfig, _: Values) -> Values:
        for name, value in settings.items():
            if theirs.raw(name) not in (None, value):
                theirs.refuse(name, f"{show(value)} there")
        return {}

    return Conversion(read, lambda _: {})


def own_code(class_name: str) -> Conversion:
    """For releases that name a copy of the code that transformers has since taken in."""

    def read(theirs: HfConfig, _: Values) -> Values:
        if class_name in str(theirs.values.get("auto_map")):
            theirs.raw("auto_map")
        return {}

    return Conversion(read, lambda _: {})


def sliding_window(
    switch: str | None = None, is_local: Callable[[HfConfig, Values, int], bool] | None = None
) -> Conversion:
    """On every layer or, given `is_local`, on those that it or `layer_types` names."""

    def read(theirs: HfConfig, ours: Values) -> Values:
        is_on, layers = theirs.get(switch) if switch else True, range(ours["n_layer"])
        if theirs.raw("sliding_window") is None or not is_on:
            return {}
        window = theirs.get("sliding_window")
        if is_local is None:
            return local_layers([True for _ in layers], window)
        listed = theirs.raw("layer_types")
        if isinstance(listed, list) and len(listed) == len(layers):
            return local_layers([kind == LAYER_TYPES["local"] for kind in listed], window)
        return local_layers([is_local(theirs, ours, layer) for layer in layers], window)

    def write(config: Config) -> Values:
        slides = "local" in config.layer_attention
        found: Values = {"sliding_window": config.local_attention_radius if slides else None}
        if switch:
            found[switch] = slides
        return found | ({"layer_types": layer_types(config)} if is_local else {})

    return Conversion(read, write)


def layer_types(config: Config) -> list[str]:
    return [LAYER_TYPES.get(kind, LAYER_TYPES["global"]) for kind in config.layer_attention]


def experts(count: str, width: str, normalize: str | None = None) -> Conversion:
    """Gated experts in every layer. Without a switch, their probabilities are always rescaled."""

    def read(theirs: HfConfig, ours: Values) -> Values:
        either = [name for name in ("num_local_experts", "num_experts") if name in theirs.values]
        # transformers adds a balancing loss only when it is asked for the router's logits.
        balances = theirs.get("output_router_logits") and theirs.raw("router_aux_loss_coef")
        settings = {
            "moe_num_experts": theirs.get(either[0] if either else count),
            "moe_hidden_size": theirs.get(width),
            "moe_top_k": theirs.get("num_experts_per_tok"),
            "moe_glu": True,
            "moe_normalize": theirs.get(normalize) if normalize else True,
            "moe_loss_coef": theirs.get("router_aux_loss_coef") if balances else 0.0,
        }
        return {"moe_layers": list(range(ours["n_layer"])), "moe_params": settings}

    def write(config: Config) -> Values:
        settings = config.moe_params
        return {
            count: settings.moe_num_experts,
            width: settings.moe_hidden_size,
            "num_experts_per_tok": settings.moe_top_k,
            **({normalize: settings.moe_normalize} if normalize else {}),
        }

    return Conversion(read, write)
