"""Each family's smallest published model is read and planned, from a folder of its full size."""

import copy
import json
import math
import shutil
import struct

import pytest
import torch
import transformers

from gptmesh.errors import InputError
from gptmesh.interop.hf_config import from_hf_config
from tests.families.published import FULL, LFM3, MINISTRAL3, PUBLISHED
from tests.interop.tiny_models import open_pretrained
from tests.sizes import sized
from tests.tokenizer.hf_folders import byte_level, save_tokenizer, write_files


def their_config(settings):
    return transformers.AutoConfig.for_model(**copy.deepcopy(settings))


def read(settings):
    return from_hf_config(settings, "config.json")[1]


def stored_shapes(published):
    """The tensors of transformers' model, as the published files name them, and the unused ones."""
    is_multimodal = "text_config" in published.settings
    auto = "AutoModelForImageTextToText" if is_multimodal else "AutoModelForCausalLM"
    with torch.device("meta"):
        model = getattr(transformers, auto).from_config(their_config(published.settings))
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    if model.lm_head.weight is model.get_input_embeddings().weight:
        del shapes["lm_head.weight"]
    for old, new in published.renamed.items():
        shapes = {name.replace(old, new): shape for name, shape in shapes.items()}
    return shapes | published.unused


def write_zeros(path, shapes):
    """A sparse file, which takes no room on the disk."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)


@pytest.fixture
def folder(tmp_path):
    yield tmp_path / "model"
    shutil.rmtree(tmp_path / "model")  # A program that copies it would fill its holes.


# A quick test covers another model of each one's family.
SIBLINGS = ["gemma-4-E4B-it", "LFM2.5-350M", "Phi-3.5-mini-instruct"]


@pytest.mark.parametrize(
    "name", sized([name for name in PUBLISHED if name not in SIBLINGS], release=SIBLINGS)
)
def test_the_folder_is_read_and_planned(name, folder, cli):
    published = PUBLISHED[name]
    save_tokenizer(folder, byte_level())
    shapes = stored_shapes(published)
    # The published totals show that these are the published tensors.
    assert published.n_tensors in (None, len(shapes))
    assert published.n_values in (None, sum(map(math.prod, shapes.values())))
    write_zeros(folder / published.file, shapes)
    index = {"weight_map": dict.fromkeys(shapes, published.file)}
    write_files(folder, {"config.json": published.settings, "model.safetensors.index.json": index})

    ours = open_pretrained(str(folder)).weights.shapes
    # transformers does not count the number that scales each of Gemma 4's layers.
    expected = published.n_parameters + sum(x.endswith(".layer_scalar") for x in shapes)
    assert sum(map(math.prod, ours.values())) == expected
    status, output, messages = cli(
        "plan", "finetune", "--set", f"init_from={folder}", "--devices", 1, "--json"
    )
    assert status == 0, messages
    assert json.loads(output)["parameters"] == expected


@pytest.mark.parametrize("name", PUBLISHED)
def test_its_config_means_what_transformers_saves_it_as(name):
    """The families' own tests hold that form, with every default filled in, to their logits."""
    settings = PUBLISHED[name].settings
    saved = json.loads(their_config(settings).to_json_string(use_diff=False))
    assert read(settings) == read(saved)


def test_lfm3_has_the_rope_that_it_was_trained_with():
    """Its config says "default", which its own code and llama.cpp compute as "proportional"."""
    named = copy.deepcopy(LFM3)
    named["rope_parameters"][FULL]["rope_type"] = "proportional"
    assert read(LFM3) == read(named)


def test_ministrals_fp8_release_is_refused():
    quantized = {"quant_method": "fp8", "activation_scheme": "static"}
    with pytest.raises(InputError, match="quantization_config"):
        read(MINISTRAL3 | {"quantization_config": quantized})
