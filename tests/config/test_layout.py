import random

import pytest

from gptmesh.config import DIMENSIONS, Config
from gptmesh.errors import InputError

SHAPE = {"n_head": 12, "n_embd": 192, "n_ctx": 64, "n_vocab": 257, "train_batch_size": 8}


def test_a_layout_gives_each_dimension_its_shards():
    config = Config(**SHAPE, mesh_shape="x:2, y : 3,", layout="batch:x;heads:y,vocab:y")
    assert config.mesh_axes == {"x": 2, "y": 3}
    assert config.layout_rules == {"batch": "x", "heads": "y", "vocab": "y"}
    assert config.n_devices == 6
    assert [config.shards(name) for name in ("batch", "vocab", "embd")] == [2, 3, 1]
    assert (Config().n_devices, Config().shards("batch")) == (1, 1)


@pytest.mark.parametrize(
    ("mesh_shape", "layout"),
    [
        ("x:2", "vocab:x"),
        ("x:1", "batch:x,vocab:x"),
        ("x:2,y:2", "batch:x,embd:y,memory_length:y"),
        ("x:4", "heads:x,vocab:x,intermediate_expanded:x,embed_sequence:x"),
        ("x:8", "batch:x"),
    ],
)
def test_sound_layouts_are_accepted_whatever_the_vocabulary_and_eval_batch(mesh_shape, layout):
    config = Config(
        **SHAPE, mesh_shape=mesh_shape, layout=layout, eval_batch_size=3, predict_batch_size=1
    )
    assert len(config.layout_rules) == layout.count(":")


@pytest.mark.parametrize(
    ("mesh_shape", "layout", "words"),
    [
        ("y:8", "heads:y", '"heads" (12) over "y" (8), which does not divide it'),
        ("y:8", "heads:y", 'leave "heads" out of the layout'),
        ("x:3", "batch:x", "make train_batch_size a multiple of 3"),
        ("x:5", "intermediate_expanded:x", '"intermediate_expanded" (768)'),
        ("x:3", "features_per_head:x", '"features_per_head" (16)'),
        ("x:3", "memory_length:x", '"memory_length" (64)'),
        ("x:2", "head:x", 'Did you mean "heads"?'),
        ("x:2", "batch:y", 'axis "y", but mesh_shape has only ["x"]'),
        (None, "batch:x", "mesh_shape is not set"),
        ("x:2,y:2", "batch:x,batch:y", 'layout names "batch" twice'),
        ("x:2,x:2", None, 'mesh_shape names "x" twice'),
        ("x:0", None, 'cannot hold "x:0"'),
        ("2x2", None, 'Write it as "x:2,y:2"'),
        ("x:2048,y:2048", None, "more than 1,048,576 devices"),
        ("x:2", "batch:x,vocab:x", 'both "batch" and "vocab" over "x"'),
        ("x:2", "embd:x,features_per_head:x", "attention's projections"),
        ("x:2", "embd:x,intermediate_expanded:x", "the MLP"),
        ("x:2", "sequence:x,memory_length:x", "attention's scores"),
        ("x:2", "features_per_head:x,memory_length:x", "attention's keys"),
        ("x:2", "sequence:x,embed_sequence:x", "the position embedding"),
    ],
)
def test_a_layout_that_cannot_run_is_refused_with_the_reason(mesh_shape, layout, words):
    with pytest.raises(InputError) as caught:
        Config(**SHAPE, mesh_shape=mesh_shape, layout=layout)
    assert words in str(caught.value)


def test_damaged_mesh_strings_give_a_sound_mesh_or_an_input_error():
    rng = random.Random(0)

    def damage(text):
        place = rng.randrange(len(text))
        noise = rng.choice(["", ":", ",", " ", "0", "-", "²", "\n", "x", "9" * 5000])
        return text[:place] + noise + text[place + rng.randrange(2) :]

    accepted = 0
    for _ in range(1000):
        try:
            config = Config(**SHAPE, mesh_shape=damage("x:2,y:4"), layout=damage("batch:x,heads:y"))
        except InputError:
            continue
        assert set(config.layout_rules) <= set(DIMENSIONS)
        assert 8 % config.shards("batch") == 12 % config.shards("heads") == 0
        accepted += 1
    assert accepted > 10
