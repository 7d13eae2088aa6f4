"""What training minimizes. `model_fn` is handed one of these objects."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from gptmesh.config import Config
from gptmesh.config.plugins import registered
from gptmesh.model.cost import FLOAT, Cost, Slices, Work
from gptmesh.model.decoder import Decoder
from gptmesh.model.layers.base import Tensor, ops

if TYPE_CHECKING:
    from gptmesh.model.scope import Scope


class Microbatch(NamedTuple):
    places: Tensor  # [sequence]: 0, 1, 2 and so on. The others are [batch, sequence].
    tokens: Tensor
    positions: Tensor
    labels: Tensor  # -1 where nothing is scored.
    examples: Tensor | None = None  # If they are packed: their numbers within each row.


class Ends(NamedTuple):
    """The last states and the output table, whose product is the logits."""

    hidden: Tensor
    table: Tensor
    trained: Tensor  # The table, or the change to it that is trained in its place.


class Model(NamedTuple):
    """A decoder, and its weights in one mesh graph."""

    decoder: Decoder
    scope: Scope

    def ends(self, batch: Microbatch) -> Ends:
        keys = self.decoder.own_sequence(batch.tokens, batch.places, batch.examples)
        scope = dataclasses.replace(self.scope, keys=keys)
        hidden = self.decoder((batch.tokens, batch.positions), scope)
        return Ends(hidden, *self.decoder.output_table.read_to_train(scope, hidden))


class Inputs(NamedTuple):
    """What a loss is made from."""

    decoder: Decoder
    ends: Ends
    reference: Model | None  # The frozen model that it is compared with, if any.
    batch: Microbatch
    weight: Tensor  # The gradients are those of this times the sum of the losses.


def objective_of(config: Config, teacher_ids: int | None = None) -> Objective:
    """`teacher_ids` is how many of the model's ids a teacher has, if not all."""
    if config.objective == "dpo":
        return Preference(config.dpo_beta)
    if config.objective == "distill":
        return Distillation(config.distill_temperature, config.distill_weight, teacher_ids)
    if config.objective != "lm":
        return CustomObjective(registered("objective")[config.objective])
    return Entmax() if config.entmax_loss else CrossEntropy(config.z_loss)


@dataclasses.dataclass(frozen=True)
class Objective:
    """By default, a loss for each labelled token: the next one, or a masked one (MLM)."""

    figures: ClassVar[tuple[str, ...]] = ("loss",)
    needs_examples: ClassVar[bool] = False

    def loss(self, inputs: Inputs) -> Sequence[Tensor]:
        """The sum of each of `figures`, then the gradients of the last states and the table."""
        raise NotImplementedError

    def counted(self, labels: Any, examples: Any) -> Any:
        """In a whole batch, one true entry for each thing that the figures are means over."""
        return labels >= 0

    def sums_and_gradients(
        self, model: Model, reference: Model | None, batch: Microbatch, weight: Tensor
    ) -> list[Tensor]:
        """The sum of each of `figures`, then the gradient for each trainable weight."""
        ends, operations = batch.tokens.graph.capture_operations(lambda: model.ends(batch))
        results = self.loss(Inputs(model.decoder, ends, reference, batch, weight))
        sums, seeds = results[: len(self.figures)], list(results[len(self.figures) :])
        trained = [model.scope.weights[name] for name in model.decoder.trainable_names]
        return [*sums, *ops.gradients([ends.hidden, ends.trained], trained, seeds, operations)]

    def cost(self, on: Slices, decoder: Decoder) -> Cost:
        """The loss goes by chunks of tokens, and makes its gradients in the same pass."""
        trainable = not decoder.has_frozen_table
        chunks = -(-on.tokens // on.tiling.loss_tokens(on.vocab))
        tiles = -(-on.vocab // on.tiling.loss_ids(on.vocab))
        logits, table = on.tokens * on.vocab, on.vocab * on.embd * FLOAT
        products = 3 if trainable else 2
        work = Work(
            flops=products * 2 * logits * on.embd,
            streamed=6 * logits * on.itemsize + products * table * chunks,
        )
        by_chunk = on.sum_activations(logits / chunks / tiles, "embd") * tiles
        by_chunk += on.all_reduce(1.5 * on.tokens / chunks * FLOAT, "vocab") * 2
        work += by_chunk * chunks + on.sum_activations(on.tokens * on.embd, "vocab")
        # The table's gradient is made in tiles, which are joined once the logits are gone.
        largest = max(logits / chunks * on.itemsize, table * trainable)
        largest += table * bool(trainable and decoder.output_table.change)  # Their sum.
        return Cost(0, largest + 3 * on.branch, work)


def _token_loss(inputs: Inputs, criterion: Any, factors: Tensor | None = None) -> ops.Loss:
    (hidden, table, _), ids = inputs.ends, inputs.decoder.output_table.trained_ids
    labels = inputs.batch.labels
    return ops.training_loss(hidden, table, labels, inputs.weight, criterion, ids, factors)


@dataclasses.dataclass(frozen=True)
class CrossEntropy(Objective):
    z_loss: float

    def loss(self, inputs: Inputs) -> Sequence[Tensor]:
        return _token_loss(inputs, ops.CrossEntropy(inputs.decoder.head, self.z_loss))


@dataclasses.dataclass(frozen=True)
class Entmax(Objective):
    def loss(self, inputs: Inputs) -> Sequence[Tensor]:
        return _token_loss(inputs, ops.Entmax(inputs.decoder.head))


@dataclasses.dataclass(frozen=True)
class Preference(Objective):
    """DPO. Its gradient is cross-entropy's, with each token weighted by how its pair fares."""

    figures = ("loss", "reward_margin", "reward_accuracy")
    needs_examples = True
    beta: float

    def counted(self, labels: Any, examples: Any) -> Any:
        return ops.pair_starts(labels, examples)

    def loss(self, inputs: Inputs) -> Sequence[Tensor]:
        assert inputs.reference is not None
        batch, head = inputs.batch, inputs.decoder.head
        nlls = [
            ops.token_scores(hidden, table, batch.labels, head).nll
            for hidden, table, _ in (inputs.ends, inputs.reference.ends(batch))
        ]
        *sums, slopes = ops.preferences([*nlls, batch.labels, batch.examples], self.beta)
        return [*sums, *_token_loss(inputs, ops.CrossEntropy(head), slopes)[1:]]

    def cost(self, on: Slices, decoder: Decoder) -> Cost:
        """The reference's forward pass too, and both models' scores."""
        scores = Work(flops=4 * on.tokens * on.vocab * on.embd)
        again = decoder.blocks_cost(on, recomputes=False).forward
        return super().cost(on, decoder) + Cost(forward=again + scores)


@dataclasses.dataclass(frozen=True)
class Distillation(Objective):
    temperature: float
    share: float
    teacher_ids: int | None

    def loss(self, inputs: Inputs) -> Sequence[Tensor]:
        assert inputs.reference is not None
        head, ids = inputs.decoder.head, inputs.decoder.output_table.trained_ids
        teacher = ops.Head(self.teacher_ids or head.n_vocab, inputs.reference.decoder.soft_cap)
        rule = ops.Distilling(head, teacher, self.temperature, self.share)
        theirs, labels = inputs.reference.ends(inputs.batch), inputs.batch.labels
        return ops.distillation_loss(inputs.ends[:2], theirs[:2], labels, inputs.weight, rule, ids)


@dataclasses.dataclass(frozen=True)
class CustomObjective(Objective):
    """A plug-in's function of logits and labels. Each device works with the whole vocabulary."""

    function: Callable[..., Any]

    def loss(self, inputs: Inputs) -> Sequence[Tensor]:
        decoder, (hidden, table, _), _, batch, weight = inputs
        settings = decoder.head, decoder.output_table.trained_ids
        return ops.custom_loss(self.function, hidden, table, batch.labels, weight, *settings)

    def cost(self, on: Slices, decoder: Decoder) -> Cost:
        table = decoder.output_table.spec
        logits = min(on.tokens, on.tiling.loss_tokens(table.shape[0])) * table.shape[0] * FLOAT
        work = Work(flops=6 * on.tokens * table.size)
        work += on.all_gather(table.size * FLOAT, "vocab", "embd")
        return Cost(0, 4 * logits + 3 * table.size * FLOAT, work)
