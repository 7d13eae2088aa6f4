"""The speed of greedy decoding, without the time of the prompt, and that of reading a prompt."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tokenizers

from benchmarks import pretrained
from benchmarks.contender import LEAST_STEPS, NEW_TOKENS, Generate

_BUDGET_SECONDS = 3.0
# Rounding can flip a near tie, and all that follows it. Among many rows one is likely to have
# such a tie, so only their start is compared.
_CHECKED_TOKENS_OF_MANY_ROWS = 4
_PASSAGE = (
    "The lighthouse stood on a rock two miles from the harbour, and for forty years the same "
    "family had kept its lamp burning. Every evening the keeper climbed the stairs, cleaned the "
    "glass and wrote down the weather. One night in November, when the wind had turned to the "
    "north, he saw a small boat far out at sea."
)


def prompts(model: str, batch: int, length: int) -> np.ndarray:
    """Real text, each row starting one token later."""
    tokenizer = tokenizers.Tokenizer.from_file(str(pretrained.path(model, "tokenizer.json")))
    ids = np.resize(tokenizer.encode(_PASSAGE).ids, batch + length)
    return np.array([ids[row : row + length] for row in range(batch)], np.int32)


def measure(
    generate: Generate, prompts: np.ndarray, now: Callable[[], float] = time.perf_counter
) -> dict[str, Any]:
    """The prompt's own pass gives a token, so a run of one is taken from a run of one more."""

    def seconds_for(count: int) -> float:
        start = now()
        generate(prompts, count)
        return now() - start

    tokens, expected = generate(prompts, NEW_TOKENS + 1), (len(prompts), NEW_TOKENS + 1)
    if tokens.shape != expected:
        raise ValueError(f"decoded {tokens.shape} tokens, not {expected}")
    generate(prompts, 1)  # The short run may compile code of its own.
    seconds: list[float] = []
    deadline = now() + _BUDGET_SECONDS
    while not seconds or now() < deadline:
        seconds.append(seconds_for(NEW_TOKENS + 1) - seconds_for(1))
    checked = NEW_TOKENS if len(prompts) == 1 else _CHECKED_TOKENS_OF_MANY_ROWS
    return {
        "tokens": tokens[:, :checked].tolist(),
        "timed_steps": len(seconds),
        "tokens_per_second": len(prompts) * NEW_TOKENS * len(seconds) / sum(seconds),
    }


def measure_reading(
    generate: Generate, prompts: np.ndarray, now: Callable[[], float] = time.perf_counter
) -> dict[str, Any]:
    """Each prompt is read once, so that no cache of an earlier one helps. The first is warm-up."""
    generate(prompts[:1], 1)
    start, count = now(), 0
    for prompt in prompts[1:]:
        generate(prompt[None], 1)
        count += 1
        if count >= LEAST_STEPS and now() - start >= _BUDGET_SECONDS:
            break
    return {"timed_steps": count, "tokens_per_second": count * prompts.shape[1] / (now() - start)}
