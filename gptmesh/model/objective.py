"""What an objective is. The objectives themselves are in `gptmesh/objectives/`."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple

from gptmesh.config import Config
from gptmesh.model.lazy import Slice, Tensor, ops
from gptmesh.model.scope import Tokens


class Prediction(NamedTuple):
    """A model's logits, as the two factors of their matmul. No loss holds all of them at once."""

    hidden: Tensor  # [batch, sequence, embd]
    table: Tensor  # [vocab, embd]
    head: "ops.Head"
    trained_ids: tuple[int, ...] | None  # The table's rows that get a gradient; None for all.

    def nll(self, labels: Tensor) -> Tensor:
        """[batch, sequence]: each label's negative log-likelihood, with no gradient."""
        return ops.token_scores(self.hidden, self.table, labels, self.head).nll


class Microbatch(NamedTuple):
    """What a loss is made from."""

    tokens: Tokens  # Its `documents` number a row's packed examples from 0.
    labels: Tensor  # [batch, sequence], and -1 where nothing is scored.
    weight: Tensor  # The gradients are those of this scalar times the summed loss.
    model: Prediction
    reference: Prediction | None  # The second model's.
    advantages: Tensor = None  # [batch, sequence], of sampled answers' tokens, and 0 elsewhere.

    def token_loss(self, criterion: Any = None, factors: Tensor = None) -> "ops.Loss":
        """The summed cross-entropy, or other `criterion`, and its gradients.

        `factors` [batch, sequence] weight each token's gradient, and leave the sum as it is.
        """
        hidden, table, head, ids = self.model
        criterion = criterion or ops.CrossEntropy(head)
        return ops.training_loss(hidden, table, self.labels, self.weight, criterion, ids, factors)


@dataclasses.dataclass(frozen=True)
class Objective:
    """What training minimizes, and all that the rest of gptmesh needs to know about it."""

    config: Config

    # What it reads: "preferences" for pairs of examples, "prompts" if it samples their answers, or
    # None for any other data.
    data_shape: ClassVar[Literal["preferences", "prompts"] | None] = None
    # The frozen model that it compares with: the one that the run started from, or `teacher`.
    reference: ClassVar[Literal["start", "teacher"] | None] = None
    # What it logs at each step. Each is a mean over the things that `counted` finds, its `unit`.
    metrics: ClassVar[tuple[str, ...]] = ("loss",)
    unit: ClassVar[str] = "tokens"
    # Whether a validation set gets `validation_sums`, in place of its log-likelihood.
    has_own_validation: ClassVar[bool] = False
    # For the planner: its calls of the trained model's `nll`, and whether each device computes
    # the logits of the whole vocabulary.
    n_scoring_passes: ClassVar[int] = 0
    needs_whole_logits: ClassVar[bool] = False

    def loss(self, batch: Microbatch) -> Sequence[Tensor]:
        """The sum of each of `metrics`, then the gradients of `hidden` and `table`."""
        raise NotImplementedError

    def counted(self, labels: Slice, examples: Slice) -> Slice:
        """[batch, sequence]: true once for each `unit`. `examples` is as `Tokens.documents`."""
        return labels >= 0

    def validation_sums(
        self, nll: Slice, reference_nll: Slice, labels: Slice, examples: Slice
    ) -> Sequence[Slice]:
        """The sum of each of `metrics` over whole tensors [batch, sequence].

        The rows are a validation set's, or the sampled answers to its prompts.
        """
        raise NotImplementedError
