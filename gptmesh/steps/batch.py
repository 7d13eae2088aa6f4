"""A training step's batch in its mesh graph, and the objective on any microbatch of it."""

import dataclasses
from collections.abc import Mapping

from gptmesh.errors import InputError
from gptmesh.mesh.dimensions import indices
from gptmesh.mesh.program import Program
from gptmesh.mesh.random import Noise, make_key
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.tiling import count_microbatches
from gptmesh.mesh.xla import wait_for
from gptmesh.model.objective import Microbatch, Prediction
from gptmesh.model.scope import Scope, Tokens
from gptmesh.objectives import objective_of
from gptmesh.steps.binding import BoundModel
from gptmesh.steps.rows import Rows

Part = Mapping[str, mtf.Tensor]  # A microbatch's rows of each of `Batch.columns`.


class Batch:
    """
    Attributes:
        counted: True once for each of the objective's units, in this process's rows.
        count: How many of those the whole batch has.
        n_used: For sampled answers, how many microbatches hold any.
    """

    def __init__(
        self, bound: BoundModel, program: Program, rows: Rows, step: tf.Tensor, scale: tf.Tensor
    ) -> None:
        config, examples = bound.config, rows.examples
        self._bound, self.objective = bound, objective_of(config)
        if examples is None and self.objective.data_shape:
            raise InputError(
                f'the "objective" {config.objective} needs `positions` in its features.'
            )
        if rows.advantages is None and config.objective == "grpo":
            raise InputError('the "objective" grpo needs `advantages` in its features.')
        self.n_microbatches = count_microbatches(config)
        self.dims = [
            mtf.Dimension("batch", config.train_batch_size),
            mtf.Dimension("sequence", config.n_ctx),
        ]
        given = rows._replace(positions=rows.plain_positions)._asdict() | {"documents": examples}
        columns = {name: x for name, x in given.items() if x is not None}
        # The count is known before the loop, so microbatches add up to the mean with no scaling.
        self.counted = self.objective.counted(rows.labels, examples)
        self.count, self.n_used = self._count()
        if self.n_microbatches > 1:
            # Every rank must run the count's all-reduce before the loop's collectives.
            columns = {name: wait_for(x, [self.count]) for name, x in columns.items()}
        own = {name: program.take_own_rows(x, self.dims) for name, x in columns.items()}
        self._weight, self._scale = program.take(scale / self.count), program.take(scale)
        rates = config.embed_dropout, config.attn_dropout, config.res_dropout, config.lora_dropout
        self._key = program.take(
            make_key(tf.constant(config.seed, tf.int64), step) if any(rates) else tf.constant(0)
        )
        self.columns = {"numbers": indices(program.mesh, self.dims[0]), **own}

    def tokens(self, part: Part) -> Tokens:
        masks = {name: part.get(name) for name in ("documents", "last_readers")}
        numbers = indices(self._key.mesh, self.dims[1])
        return Tokens(part["tokens"], part["positions"], numbers, **masks)

    def for_training(self, scope: Scope, part: Part) -> Scope:
        """With dropout, and the experts' balancing loss."""
        config = self._bound.config
        noise: Noise | None = Noise(self._key, {"batch": part["numbers"]})
        balance = config.moe_params.moe_loss_coef / config.train_batch_size
        if config.is_on_policy:  # Dropout would make it another model than the one that sampled.
            noise, balance = None, 0.0  # Balancing goes by rows, and these are partly padding.
        return dataclasses.replace(scope, noise=noise, balance=self._scale * balance)

    def loss(
        self, part: Part, tokens: Tokens, prediction: Prediction, reference: Prediction | None
    ) -> tuple[dict[str, mtf.Tensor], list[mtf.Tensor]]:
        """The sum of each of the objective's metrics, and the gradients of `hidden` and `table`."""
        if reference and (n_ids := self._bound.n_reference_ids):
            reference = reference._replace(head=reference.head._replace(n_vocab=n_ids))
        labels, advantages, names = part["labels"], part.get("advantages"), self.objective.metrics
        results = self.objective.loss(
            Microbatch(tokens, labels, self._weight, prediction, reference, advantages)
        )
        return dict(zip(names, results, strict=False)), list(results[len(names) :])

    def _count(self) -> tuple[tf.Tensor, tf.Tensor | None]:
        config, mesh, n_parts = self._bound.config, self._bound.mesh, self.n_microbatches
        if not config.is_on_policy:
            total = mesh.sum_over_rows(tf.math.count_nonzero(self.counted, dtype=tf.float32))
            return tf.maximum(total, 1.0), None
        size = config.train_batch_size // config.shards("batch") // n_parts * config.n_ctx
        parts = tf.reshape(self.counted, [-1, n_parts, size])
        counts = mesh.sum_over_rows(tf.math.count_nonzero(parts, [0, 2], dtype=tf.float32))
        n_used = tf.reduce_max(tf.where(counts > 0, tf.range(n_parts) + 1, 0))
        return tf.maximum(tf.reduce_sum(counts), 1.0), n_used
