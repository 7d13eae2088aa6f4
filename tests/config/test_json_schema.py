import json

import jsonschema
import pytest

from gptmesh.config import KEYS, Config, shipped_configs
from gptmesh.config.schema import json_schema
from gptmesh.errors import InputError


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(json.dumps(json_schema()))
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


def test_every_key_is_described_and_its_default_is_valid(validator):
    described = validator.schema["properties"]
    assert set(described) == {"$schema", *KEYS}
    assert described["n_layer"]["description"] == KEYS["n_layer"].metadata["description"]
    validator.validate({key: described[key]["default"] for key in KEYS} | {"$schema": "a.json"})


def test_shipped_and_published_configs_are_valid(validator, test_data):
    for path in [*shipped_configs().values(), *(test_data / "gpt-neo-configs").glob("*.json")]:
        with open(path, encoding="utf-8") as file:
            validator.validate(json.load(file))


@pytest.mark.parametrize(
    "values",
    [
        {"n_layers": 2},
        {"n_layer": 0},
        {"res_dropout": 1},
        {"opt_name": "sgd"},
        {"rotary_emb": "maybe"},
        {"attention_types": [["global"], 4]},
        {"datasets": [["a", 1, "random", 1]]},
        {"datasets": [{"name": "a"}]},
    ],
)
def test_an_editor_flags_what_gptmesh_refuses(validator, values):
    assert not validator.is_valid(values)
    with pytest.raises(InputError):
        Config.from_dict(values)
