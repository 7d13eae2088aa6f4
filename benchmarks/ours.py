"""gptmesh as a contender, on the path that `gptmesh train` takes by default."""

import contextlib
import json
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import tokenizers

import gptmesh
from benchmarks import contender, inputs
from benchmarks.contender import Clock, Generate, Shape
from gptmesh.cluster.job import ONE_PROCESS
from gptmesh.config import SHAPE_KEYS, Config
from gptmesh.data import open_corpus, prepare_once
from gptmesh.model.initial import InitialWeights
from gptmesh.runs.sources import StoredModel, initial_snapshot, open_model
from gptmesh.tokenizer import Tokenizer

_BATCHES_OF_TEXT = 256


class _TimeIsUp(BaseException):
    """Leaves training without its final save, which the peers do not make either."""


def workload(shape: Shape, folder: Path) -> Config:
    """Prepares text, and writes the config that trains on it."""
    path, text, data = folder / "config.json", folder / "words.txt", folder / "records"
    if not path.exists():
        keys: dict[str, Any]
        if shape.init_from:
            _prepare_prose(shape.init_from, text, data)
            keys = {key: getattr(shape, key) for key in ("init_from", "n_ctx", "lora_rank")}
        else:
            _prepare_random_words(shape, text, data)
            sizes = ("n_layer", "n_head", "n_embd", "n_ctx", "n_vocab")
            keys = {key: getattr(shape, key) for key in sizes}
        keys |= {
            "datasets": [str(data)],
            "train_batch_size": shape.batch,
            "train_steps": 10**6,
            "steps_per_checkpoint": 10**6,
            "lr": shape.learning_rate,
            "lr_decay": "none",
            "warmup_steps": 0,
            "beta1": contender.BETAS[0],
            "beta2": contender.BETAS[1],
            "epsilon": contender.EPSILON,
            "weight_decay": contender.WEIGHT_DECAY,
            "gradient_clipping": contender.CLIP_NORM,
        }
        path.write_text(json.dumps(keys))
    return gptmesh.load_config(str(path))


def _prepare_random_words(shape: Shape, text: Path, data: Path) -> None:
    """Each word is one token."""
    words = {f"w{number}": number for number in range(shape.n_vocab)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    size = _BATCHES_OF_TEXT * shape.tokens_per_step
    ids = np.random.default_rng(0).integers(0, shape.n_vocab - 1, size)
    text.write_text(" ".join(f"w{number}" for number in ids))
    prepare_once([str(text)], data, Tokenizer(inner, eos_id=shape.n_vocab - 1))


def _prepare_prose(model: str, text: Path, data: Path) -> None:
    """A pretrained model gets real text: the language reference that comes with Python."""
    text.write_text("\n".join(topics.values()), "utf-8")
    tokenizer = open_model(model, job=ONE_PROCESS).tokenizer
    assert tokenizer is not None
    prepare_once([str(text)], data, tokenizer)


def write_inputs(shape: Shape, folder: Path) -> None:
    """Gives the peers the batches and the random weights that gptmesh will start from."""
    config = workload(shape, folder)
    if shape.init_from:
        source = open_model(shape.init_from, job=ONE_PROCESS).config
        config = config.replace(
            **{key: getattr(source, key) for key in SHAPE_KEYS if key != "n_ctx"}
        )
    weights, corpus = InitialWeights(config), open_corpus(config, None)
    names = [name for name in weights.shapes if not shape.init_from or name.endswith("/lora_a")]
    batches = [corpus.train_batch(step)[:2] for step in range(inputs.STORED_BATCHES)]
    inputs.write(folder, {name: weights.read(name) for name in names}, batches)


def train(shape: Shape, folder: Path, clock: Clock, precision: str = "float32", **keys: Any) -> str:
    keys["precision"] = precision

    class Timer(gptmesh.Hook):
        def after_step(self, state: Any) -> None:
            self.precision: str = state.config.precision
            if not clock.step(state.figures["loss"]):
                state.can_save = False
                raise _TimeIsUp

    timer = Timer()
    with tempfile.TemporaryDirectory() as run, contextlib.suppress(_TimeIsUp):
        gptmesh.train(folder / "config.json", hooks=[timer], model_path=run, **keys)
    return timer.precision


def score(shape: Shape, folder: Path, clock: Clock) -> None:
    from gptmesh.language_model import LanguageModel

    config = workload(shape, folder)
    model = LanguageModel.of(
        StoredModel(config, None, initial_snapshot(config, ONE_PROCESS)), ONE_PROCESS
    )
    for tokens, labels in inputs.batches(folder):
        if not clock.step(model.scorer.score_batch(tokens, labels)["nll"].mean()):
            return


def decoder(name: str, weight_dtype: str) -> Generate:
    from gptmesh.sampling.engine import Sample
    from gptmesh.sampling.options import SamplingOptions

    keys: dict[str, Any] = {} if weight_dtype == "auto" else {"weight_dtype": weight_dtype}
    model = gptmesh.load(
        name, eos_id=None, predict_batch_size=max(contender.DECODE_BATCHES), **keys
    )

    def generate(prompts: np.ndarray, count: int) -> np.ndarray:
        options = SamplingOptions(max_tokens=count, temperature=0)
        return np.array(
            [x.tokens for x in model.sample(map(Sample, prompts, range(len(prompts))), options)]
        )

    return generate
