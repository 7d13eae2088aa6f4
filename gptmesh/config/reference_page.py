"""Prints docs/config.md: `python -m gptmesh.config.reference_page > docs/config.md`."""

import json
import sys

from gptmesh.config.layout import DIMENSIONS_THAT_MEET
from gptmesh.config.schema import KEYS, to_json

_PAGE = """\
<!-- Generated: python -m gptmesh.config.reference_page > docs/config.md -->
# Config

A config is a JSON object with GPT-Neo's key names. Every key has a default, so this one trains:

```json
{{"n_layer": 6, "n_head": 6, "n_embd": 384, "n_ctx": 256, "datasets": ["data/mine"]}}
```

A command's MODEL is a config file, the name of a [shipped config](#shipped-configs), or a run
folder. `--set key=value` overrides one key; the value is read as JSON, or else as a string.

A file may have a BOM, CRLF line ends, `//` and `/* */` comments, trailing commas and numbers in
quotes, within the [limits](limits.md). An unknown key, or one that stands twice, is refused.

For completion and checks in an editor, run `gptmesh schema > gptmesh.schema.json` and add
`"$schema": "./gptmesh.schema.json"` to the config.

A run folder's `config.json` holds every key and a `format_version`. If the original config had a
`dataset_configs/` folder beside it, `config_dir` records where. When MODEL is a run folder,
`model_path` is that folder, wherever it has been moved. `auto_precision` records what `auto` chose,
and counts only while [`precision`](training.md#precision) is the same.

## Keys
{keys}

## Layouts

`mesh_shape` names the mesh's axes, and `layout` assigns dimensions to axes. An axis must divide
each dimension that it splits.

| Dimension | Size |
|---|---|
| `batch` | `train_batch_size`; evaluation and sampling batches are padded to fit |
| `sequence`, `memory_length`, `embed_sequence` | `n_ctx`: of queries, of keys, of positions |
| `embd` | `n_embd` |
| `heads` | `n_head` and `n_kv_head`; `deltanet_key_heads`; in a `conv` layer, `n_embd` |
| `features_per_head` | `head_dim` and `head_dim_global` |
| `intermediate_expanded` | `n_inner` and `n_inner_kv_shared` |
| `experts` | `moe_num_experts` |
| `vocab` | `n_vocab`, padded to fit |
| `layers` | `n_layer`, in [equal runs](scaling.md#pipelines) |

`layers` needs an axis of its own. Two dimensions that meet in one operation cannot share an axis of
more than one device:

| Operation | Dimensions |
|---|---|
{meetings}

## Shipped configs

| Name | For |
|---|---|
| `quickstart` | A first run on a laptop: the modern recipe, on bytes |
| `modern_char`, `modern_small` | The [modern recipe](recipes.md): on characters, and larger |
| `shakespeare_char` | The classic character-level recipe that it is measured against |
| `finetune` | Fine-tuning on a laptop; the shape comes from `init_from` |
| `chat`, `dpo` | [The same](fine-tuning.md) with adapters: on conversations, and on preferences |
| `grpo` | [Training on rewards](rewards.md), with adapters |
| `gpt2_small` | GPT-2's smallest size |
| `gpt3_small`, `gpt3_medium`, `gpt3_large`, `gpt3_XL` | GPT-3's sizes from 125M to 1.3B |
| `gpt3_2-7B`, `gpt3_6-7B`, `gpt3_13B` | GPT-3's sizes from 2.7B to 13B |
| `llama_1B`, `llama_8B` | The shapes of Llama 3.2 1B and Llama 3 8B, [for GPUs](scaling.md) |

The `gpt2_`, `gpt3_` and `llama_` configs name meshes of 8 to 256 devices. Their layouts are tested
to be legal; none has been trained to the end. To run one on a mesh chosen for your machine, add
`--set mesh_shape=null --set layout=null`.
"""


def reference_page() -> str:
    keys, meetings = [], []
    for key, field in KEYS.items():
        if section := field.metadata["section"]:
            keys.append(f"\n### {section}\n\n| Key | Default | Meaning |\n|---|---|---|")
        default = json.dumps(to_json(field.default))
        keys.append(f"| `{key}` | `{default}` | {field.metadata['description']} |")
    for operation, dimensions in DIMENSIONS_THAT_MEET:
        names = ", ".join(f"`{name}`" for name in sorted(dimensions))
        meetings.append(f"| {operation[0].upper()}{operation[1:]} | {names} |")
    return _PAGE.format(keys="\n".join(keys), meetings="\n".join(meetings))


if __name__ == "__main__":
    sys.stdout.buffer.write(reference_page().encode())
