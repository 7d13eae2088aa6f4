"""gptmesh as a contender, on the path that `gptmesh train` takes by default."""

import contextlib
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

import gptmesh
from benchmarks import contender, inputs
from benchmarks.contender import Clock, Generate, Shape
from gptmesh.config import Config
from gptmesh.data import Tokenizer, open_corpus, prepare_once
from gptmesh.model.initial import InitialWeights

_BATCHES_OF_TEXT = 256


class _TimeIsUp(BaseException):
    """Leaves training without its final save, which the peers do not make either."""


def workload(shape: Shape, folder: Path) -> Config:
    """Prepares random words, one token each, and writes the config that trains on them."""
    path, text, data = folder / "config.json", folder / "words.txt", folder / "records"
    if not path.exists():
        words = {f"w{number}": number for number in range(shape.n_vocab)}
        inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
        inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        size = _BATCHES_OF_TEXT * shape.tokens_per_step
        ids = np.random.default_rng(0).integers(0, shape.n_vocab - 1, size)
        text.write_text(" ".join(f"w{number}" for number in ids))
        prepare_once([str(text)], data, Tokenizer(inner, eos_id=shape.n_vocab - 1))
        keys = {
            key: getattr(shape, key) for key in ("n_layer", "n_head", "n_embd", "n_ctx", "n_vocab")
        }
        keys |= {
            "datasets": [str(data)],
            "train_batch_size": shape.batch,
            "train_steps": 10**6,
            "steps_per_checkpoint": 10**6,
            "lr": contender.LEARNING_RATE,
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


def initial_weights(config: Config) -> dict[str, np.ndarray]:
    weights = InitialWeights(config)
    return {name: weights.read(name) for name in weights.shapes}


def batches(config: Config, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    corpus = open_corpus(config, None)
    return [corpus.train_batch(step) for step in range(count)]


def train(shape: Shape, folder: Path, clock: Clock, **keys: Any) -> None:
    class Timer(gptmesh.Hook):
        def after_step(self, state: Any) -> None:
            if not clock.step(state.figures["loss"]):
                raise _TimeIsUp

    with tempfile.TemporaryDirectory() as run, contextlib.suppress(_TimeIsUp):
        gptmesh.train(folder / "config.json", hooks=[Timer()], model_path=run, **keys)


def score(shape: Shape, folder: Path, clock: Clock) -> None:
    from gptmesh.estimator.language_model import LanguageModel
    from gptmesh.estimator.sources import StoredModel, initial_snapshot

    config = workload(shape, folder)
    model = LanguageModel.of(StoredModel(config, None, initial_snapshot(config)))
    for tokens, labels in inputs.batches(folder):
        if not clock.step(model.scorer.score_batch(tokens, labels)["nll"].mean()):
            return


def decoder(batch: int, folder: Path) -> Generate:
    from gptmesh.sampling.options import SamplingOptions

    model = gptmesh.load(contender.DECODE_MODEL, eos_id=None)
    options = SamplingOptions(max_tokens=contender.NEW_TOKENS, temperature=0)
    return lambda prompts: np.array(model.generate_tokens(prompts.tolist(), options))
