"""Exporting in a format given by name."""

import json
import os
import re
from typing import Any

from gptmesh import storage
from gptmesh.config import Config
from gptmesh.config.run_folder import best_steps
from gptmesh.errors import InputError
from gptmesh.families.family import Family
from gptmesh.families.multimodal import MULTIMODAL, Multimodal
from gptmesh.interop.hf_export import check_hf_export, export_hf
from gptmesh.interop.hf_towers import Towers
from gptmesh.interop.peft_adapters import export_peft
from gptmesh.model.adapters import merge_adapters
from gptmesh.model.weights import Weights, count_parameters, without_adapters
from gptmesh.publishing import publishing, publishing_file, require_empty, require_new_local_file
from gptmesh.tokenizer import Tokenizer

FORMAT_VERSION = 1  # Of gptmesh.json.
_FLOATS = ("float32", "bfloat16", "float16")
DTYPES = {
    "savedmodel": ("float32",),
    "hf": _FLOATS,
    "peft": _FLOATS,
    "gguf": (*_FLOATS, "q8_0", "q4_0"),
}
# The file without which a folder does not load.
_LAST_FILES = {"savedmodel": "saved_model.pb", "hf": "config.json", "peft": "adapter_config.json"}
_LOADING = {
    "hf": """\
from transformers import AutoModelForCausalLM, AutoTokenizer

folder = "."  # Or its name on the hub.
tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoModelForCausalLM.from_pretrained(folder)
""",
    "peft": """\
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer, GenerationConfig

folder = "."  # Or its name on the hub.
tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoPeftModelForCausalLM.from_pretrained(folder)
# PEFT keeps the base's end tokens and sampling defaults unless it is given these.
model.generation_config = GenerationConfig.from_pretrained(folder)
""",
}
_LOADING_MULTIMODAL = {
    "hf": _LOADING["hf"].replace("AutoModelForCausalLM", "AutoModelForImageTextToText"),
    "peft": """\
from peft import PeftConfig, PeftModel
from transformers import AutoModelForImageTextToText, AutoTokenizer, GenerationConfig

folder = "."  # Or its name on the hub.
tokenizer = AutoTokenizer.from_pretrained(folder)
base = PeftConfig.from_pretrained(folder).base_model_name_or_path
model = AutoModelForImageTextToText.from_pretrained(base)
if len(tokenizer) > model.get_input_embeddings().num_embeddings:
    model.resize_token_embeddings(len(tokenizer))
model = PeftModel.from_pretrained(model, folder)
# PEFT keeps the base's end tokens and sampling defaults unless it is given these.
model.generation_config = GenerationConfig.from_pretrained(folder)
""",
}


def check_request(kind: str, output: str, dtype: str) -> None:
    """What can be refused before the model is opened."""
    if kind not in DTYPES:
        raise InputError(f'"{kind}" is not a format. Use one of {", ".join(DTYPES)}.')
    if dtype not in DTYPES[kind]:
        raise InputError(f'{kind} has no dtype "{dtype}". Use {" or ".join(DTYPES[kind])}.')
    (require_new_local_file if kind == "gguf" else require_empty)(output)


def export(
    kind: str,
    config: Config,
    weights: Weights,
    tokenizer: Tokenizer | None,
    output: str,
    dtype: str = "float32",
    step: int | None = None,
) -> None:
    """Writes a new folder or file, whole or not at all. All formats but PEFT's merge adapters."""
    check_request(kind, output, dtype)
    merged = merge_adapters(config, weights)
    best = [] if step is None else best_steps(config.model_path)
    steps = {"step": step, "best_step": best[-1] if best else None}
    if kind == "gguf":
        from gptmesh.interop.gguf_export import export_gguf

        with publishing_file(output) as draft:
            export_gguf(*merged, _required(tokenizer, config), draft, dtype, steps)
        return
    with publishing(output, last=_LAST_FILES[kind]) as draft:
        if kind == "savedmodel":
            from gptmesh.interop.savedmodel import export_savedmodel

            description = export_savedmodel(*merged, tokenizer, draft)
        else:
            tokenizer, description = _required(tokenizer, config), {}
            if kind == "hf":
                text = export_hf(*merged, tokenizer, draft, dtype)
                family = MULTIMODAL.get(config.family or "") or text
            else:
                family = export_peft(config, weights, tokenizer, draft, dtype)
            card = _model_card(kind, family, config, tokenizer, dtype, _which_step(**steps))
            storage.write_bytes(storage.join(draft, "README.md"), card.encode())
        content = {"format_version": FORMAT_VERSION, **steps, **description}
        storage.write_json(storage.join(draft, "gptmesh.json"), content)


def check_exportable(kind: str, config: Config, tokenizer: Tokenizer | None) -> None:
    """Refuses, before any training, a model that the format will not be able to hold."""
    if kind == "hf":
        tokenizer = _required(tokenizer, config)
        Towers.of(config, tokenizer, check_hf_export(config, tokenizer)[0])


def _required(tokenizer: Tokenizer | None, config: Config) -> Tokenizer:
    if tokenizer is None:
        raise InputError(
            f"{config.model_path}: has no tokenizer, which this format needs. "
            'Set "tokenizer_path" in its dataset config, or export a savedmodel.'
        )
    return tokenizer


def _which_step(step: int | None, best_step: int | None) -> str:
    if step is None:
        return ""
    best = ", the run's best" if best_step == step else f"; the run's best is step {best_step}"
    return f"those of training step {step}{'' if best_step is None else best}"


def _as_code(value: Any) -> str:
    """JSON on one line, in which nothing can end the code span or begin markup."""
    return "`" + re.sub("[`<]", lambda x: f"\\u{ord(x[0]):04x}", json.dumps(value)) + "`"


def _model_card(
    kind: str,
    family: Family | Multimodal,
    config: Config,
    tokenizer: Tokenizer,
    dtype: str,
    step: str,
) -> str:
    """The user's text in it, a name on the hub and the template's variables, holds no markup."""
    base = config.init_from or ""
    on_hub = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", base, re.ASCII) and not os.path.exists(base)
    header = {
        "library_name": "peft" if kind == "peft" else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["gptmesh", *(["lora"] if kind == "peft" else [])],
        **({"base_model": base} if on_hub else {}),
    }
    adapters = f"rank {config.lora_rank}" + (", merged" if kind == "hf" else "")
    variables = config.chat_template_kwargs.to_json()
    loading = _LOADING_MULTIMODAL if isinstance(family, Multimodal) else _LOADING
    facts = {
        "Base model": on_hub and f"`{base}`",
        "Weights": step,
        "Architecture": f"`{family.class_name}`, {config.n_layer} layers",
        "Parameters, adapters aside": f"{count_parameters(without_adapters(config)):,}",
        "LoRA adapters": config.lora_rank and f"trained at {adapters}",
        "Stored as": dtype,
        "Chat template": "yes" if tokenizer.has_chat_template else "none",
        "`chat_template_kwargs`": variables and _as_code(variables),
    }
    lines = [
        "---",
        *(f"{key}: {json.dumps(value)}" for key, value in header.items()),
        "---\n",
        f"# {'LoRA adapters' if kind == 'peft' else 'A language model'} exported by gptmesh\n",
        *(f"- {name}: {fact}" for name, fact in facts.items() if fact),
        f"\n```python\n{loading[kind]}```\n",
    ]
    return "\n".join(lines)
