"""What a contender is given and what it must do. Imports no framework.

A contender is a module with some of these functions, each run in a process of its own:

    def train(shape: Shape, folder: Path, clock: Clock, precision: str) -> str | None
        Trains from the shape's initial weights on its batches, in order, with the optimizer
        settings below. Calls `clock.step(loss)` after each update, until that returns False.
        If it chooses its precision itself, it gives the choice.
    def score(shape: Shape, folder: Path, clock: Clock) -> None
        The same with the forward pass alone: the mean loss of each batch, at the initial weights.
    def decoder(model: str, weight_dtype: str) -> Generate
        Loads the model. The result maps prompts [batch, length] and a count to their greedy
        continuations [batch, count], and does not stop at end-of-text.

`folder` lasts for the whole benchmark and is shared by every turn and contender on that shape.
It is the one given to `ours.workload`, and `benchmarks.inputs` reads weights and batches from it.
"""

import dataclasses
import time
from collections.abc import Callable
from typing import SupportsFloat

import numpy as np

LEARNING_RATE = 1e-3  # Constant, with no warm-up.
FINE_TUNING_RATE = 1e-4
BETAS = (0.9, 0.95)
EPSILON = 1e-8
WEIGHT_DECAY = 0.1  # On kernels and embeddings; never on gains or biases.
CLIP_NORM = 1.0
NORM_EPSILON = 1e-5
PRECISIONS = ("float32", "int16", "bfloat16", "auto")
PEER_PRECISIONS = ("float32", "bfloat16")  # Weights and the optimizer's state stay float32.
LEAST_STEPS = 3  # That are timed in a turn.

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEIGHT_DTYPES = ("auto", "float32", "int8", "int4")
DECODE_BATCHES = (1, 16)
PROMPT_TOKENS = 32
NEW_TOKENS = 64
LONG_PROMPT_TOKENS = 512

Generate = Callable[[np.ndarray, int], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Shape:
    """A model with tied embeddings, and its batch size. By default its blocks are GPT-2's."""

    name: str
    n_layer: int
    n_head: int
    n_embd: int
    n_ctx: int
    n_vocab: int
    batch: int
    # These describe a pretrained model, to count its work.
    init_from: str | None = None
    n_kv_head: int | None = None
    n_inner: int | None = None
    mlp_glu: bool = False
    lora_rank: int = 0

    @property
    def learning_rate(self) -> float:
        return FINE_TUNING_RATE if self.init_from else LEARNING_RATE

    @property
    def block_matrices(self) -> list[tuple[int, int]]:
        width, hidden = self.n_embd, self.n_inner or 4 * self.n_embd
        shared = width // self.n_head * (self.n_kv_head or self.n_head)
        attention = [(width, width), (width, shared)] * 2
        return attention + [(width, hidden)] * (3 if self.mlp_glu else 2)

    @property
    def matrix_weights(self) -> int:
        """Of all the blocks and the output layer: every token is multiplied by each."""
        block = sum(rows * columns for rows, columns in self.block_matrices)
        return self.n_layer * block + self.n_vocab * self.n_embd

    @property
    def tokens_per_step(self) -> int:
        return self.batch * self.n_ctx

    @property
    def training_flops_per_token(self) -> int:
        """Useful work only: half of the attention square is masked. Scoring takes a third."""
        attention = 6 * self.n_layer * self.n_embd * self.n_ctx
        if not self.lora_rank:
            return 6 * self.matrix_weights + attention
        adapters = self.n_layer * self.lora_rank * sum(map(sum, self.block_matrices))
        # A frozen matrix passes the gradient back, but needs none of its own.
        return 4 * self.matrix_weights + 6 * adapters + attention


SHAPES = {
    shape.name: shape
    for shape in (
        Shape("tiny", n_layer=4, n_head=4, n_embd=128, n_ctx=64, n_vocab=256, batch=12),
        Shape("small", n_layer=6, n_head=6, n_embd=384, n_ctx=256, n_vocab=8192, batch=8),
        Shape("gpt2", n_layer=12, n_head=12, n_embd=768, n_ctx=1024, n_vocab=50257, batch=2),
    )
}
SMOLLM_FULL = Shape(
    "smollm",
    n_layer=30,
    n_head=9,
    n_embd=576,
    n_ctx=512,
    n_vocab=49152,
    batch=2,
    init_from=SMOLLM,
    n_kv_head=3,
    n_inner=1536,
    mlp_glu=True,
)
SMOLLM_ADAPTERS = dataclasses.replace(SMOLLM_FULL, name="smollm-adapters", lora_rank=16)
FINE_TUNES = {shape.name: shape for shape in (SMOLLM_FULL, SMOLLM_ADAPTERS)}
# The models whose decoding is set against the memory's bandwidth.
DECODED = {
    SMOLLM: SMOLLM_FULL,
    "HuggingFaceTB/SmolLM2-360M-Instruct": dataclasses.replace(
        SMOLLM_FULL, n_layer=32, n_head=15, n_embd=960, n_kv_head=5, n_inner=2560
    ),
}


class Clock:
    """Times a loop that its contender owns.

    The first step is warm-up, and so is any that ends within `warmup_seconds` of it. Timing then
    lasts for `LEAST_STEPS`, and until `budget_seconds` are spent. With no budget, the loop stops
    after its first step.
    """

    def __init__(
        self,
        budget_seconds: float | None = 3.0,
        warmup_seconds: float = 1.0,
        now: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._budget, self._warmup, self._now = budget_seconds, warmup_seconds, now
        self.losses: list[float] = []
        self.step_ends: list[float] = []
        self._last_warmup = 0

    def step(self, loss: SupportsFloat = 0.0) -> bool:
        """Marks the end of a step, and says whether to take another."""
        self.losses.append(float(loss))  # First, since this waits for an asynchronous step.
        end = self._now()
        self.step_ends.append(end)
        if self._budget is None:
            return False
        if end - self.step_ends[0] <= self._warmup:
            self._last_warmup = len(self.step_ends) - 1
            return True
        spent = end - self.step_ends[self._last_warmup]
        return self.timed_steps < LEAST_STEPS or spent < self._budget

    @property
    def timed_steps(self) -> int:
        return len(self.step_ends) - 1 - self._last_warmup

    @property
    def least_seconds_per_step(self) -> float:
        """For a loop that is broken off: as if the step under way ended now."""
        return (self._now() - self.step_ends[self._last_warmup]) / (self.timed_steps + 1)

    @property
    def seconds_per_step(self) -> float:
        """The mean, so that work which a loop does only now and then is counted."""
        return (self.step_ends[-1] - self.step_ends[self._last_warmup]) / self.timed_steps
