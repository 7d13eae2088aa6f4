import json
import math
import random
import re
from pathlib import Path

import json5

from gptmesh.config import DIMENSIONS, KEYS, Config, load_config
from tests.fuzz.inputs import any_value, broken_json, damaged

FIELDS = {
    "n_layer": 2,
    "lr": 0.01,
    "qkv_bias": False,
    "attention_types": [[["global", "local"], 1]],
    "datasets": [["a", 2, "chunks", 0.5]],
    "moe_params": {"moe_num_experts": 4},
}
OFF = (None, False, "", "0", "false", [], {})
WORDS = {True: "1 on t true y yes", False: "0 off f false n no"}


def means(written, held):
    """Whether a value that the config holds is what was written, by the documented rules."""
    if written == held or written in OFF:
        return written in OFF or isinstance(held, bool) or not isinstance(written, bool)
    if isinstance(written, dict):
        return all(means(value, held[key]) for key, value in written.items())
    if isinstance(held, dict):  # Rewards, with any weights. One that has none weighs 1.
        entries = written.split(",") if isinstance(written, str) else written
        pairs = [[*x.split("=", 1), 1][:2] if isinstance(x, str) else x for x in entries]
        return {name.strip(): float(weight) for name, weight in pairs} == held
    if isinstance(written, list):  # A data set with no settings is held as its name.
        parts = held if isinstance(held, list) else [held, None, None, 1]
        return len(written) <= len(parts) and all(map(means, written, parts))
    if isinstance(held, bool):
        return written.lower() in WORDS[held].split()
    if isinstance(held, list):  # A lone value stands for a list of one.
        return len(held) == 1 and means(written, held[0])
    return float(written) == held


def check_config(written, config):
    held = config.to_dict()
    assert all(means(value, held[key]) for key, value in written.items())
    assert Config.from_dict(json.loads(json.dumps(held, allow_nan=False))) == config


def test_config_files(fuzz):
    def read(content):
        Path("run.json").write_bytes(content)
        return load_config("run.json")

    def check(content, config):
        try:
            written = json.loads(content)
        except ValueError:
            written = json5.loads(content.decode("utf-8-sig"), allow_duplicate_keys=False)
        check_config(written, config)

    assert 0.03 < fuzz(broken_json(FIELDS, KEYS), read, check) < 0.5


def test_overrides(fuzz):
    Path("run.json").write_text('{"n_layer": 2}')

    def overrides():
        rng = random.Random(0)
        known = [damaged(f"{key}={json.dumps(value)}".encode()) for key, value in FIELDS.items()]
        while True:  # Decoded as a command line is.
            yield next(rng.choice(known)).decode(errors="surrogateescape")
            yield f"{rng.choice(list(KEYS))}={json.dumps(any_value(rng))}"

    def check(override, config):
        key, text = override.split("=", 1)
        if config.to_dict()[key.strip()] in (text, [text], {text: 1}):  # It was read as a name.
            return
        try:
            value = json.loads(text)
        except ValueError:
            value = text
        check_config({key.strip(): value}, config)

    assert 0.03 < fuzz(overrides(), lambda text: load_config("run.json", [text]), check) < 0.5


def pairs_in(text):
    entries = [entry.split(":") for entry in re.split("[,;]", text) if entry.strip()]
    return [(left.strip(), right.strip()) for left, right in entries]


def texts(whole):
    return (data.decode(errors="surrogateescape") for data in damaged(whole))


def test_mesh_shapes(fuzz):
    def check(text, config):
        assert list(config.mesh_axes.items()) == [(a, int(size)) for a, size in pairs_in(text)]
        assert all(axis.isidentifier() and size > 0 for axis, size in config.mesh_axes.items())
        assert config.n_devices == math.prod(config.mesh_axes.values()) <= 2**20

    assert 0.1 < fuzz(texts(b"x:2,y:16,all:1"), lambda text: Config(mesh_shape=text), check) < 0.7


def test_layouts(fuzz):
    shape = {"n_head": 6, "n_embd": 48, "n_ctx": 10, "train_batch_size": 4}
    sizes = {"batch": 4, "heads": 6, "embd": 48, "sequence": 10, "features_per_head": 8}
    axes = {"x": 2, "y": 3, "z": 4}

    def layouts():
        rng = random.Random(0)
        for text in texts(b"batch:x,heads:y,vocab:y"):
            yield text
            rules = [f"{rng.choice(DIMENSIONS)}:{rng.choice('xyzw')}" for _ in range(3)]
            yield ",".join(rules[: rng.randrange(4)])

    def check(text, config):
        assert list(config.layout_rules.items()) == pairs_in(text)
        for dimension, axis in pairs_in(text):
            assert dimension in DIMENSIONS
            assert sizes.get(dimension, 0) % axes[axis] == 0
        of_logits = [axis for name, axis in pairs_in(text) if name in ("batch", "vocab")]
        assert len(of_logits) == len(set(of_logits))

    def read(text):
        return Config(**shape, mesh_shape="x:2,y:3,z:4", layout=text)

    assert 0.1 < fuzz(layouts(), read, check) < 0.7
