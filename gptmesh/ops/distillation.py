"""The losses of distillation and their gradients, a chunk of tokens at a time."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from gptmesh.kernels.operation import Kernels, like
from gptmesh.mesh.dimensions import indices
from gptmesh.mesh.fused import Fused, Max, Native, Output, Steps, Sum
from gptmesh.mesh.shim import mtf, tf
from gptmesh.mesh.tiling import Tiling
from gptmesh.mesh.weight_copies import cast_weight
from gptmesh.mesh.xla import as_matrix, compiled, to_float32, wait_for
from gptmesh.ops.logits import Head
from gptmesh.ops.loss import Loss, ScoredRows, accumulate, even_parts
from gptmesh.ops.matmul import matmul
from gptmesh.ops.token_rows import TrainedIds, table_gradient, trained_columns

_LEAST_CHUNK_TOKENS = 128


class Distilling(NamedTuple):
    """KL(teacher || student) at a temperature (Hinton et al., 2015), mixed with cross-entropy."""

    student: Head
    teacher: Head
    temperature: float
    share: float  # Of the divergence from the teacher. The rest is the labels' cross-entropy.

    def shares(self, labels: tf.Tensor) -> tf.Tensor:
        """A teacher that lacks a label's id would teach the model never to write it."""
        return self.share * to_float32(labels < self.teacher.n_vocab)

    def losses(
        self,
        labels: tf.Tensor,
        weight: tf.Tensor,
        raw_logits: list[tf.Tensor],
        vocab: mtf.Dimension,
    ) -> Steps:
        """Each token's loss, and the student's gradient. `raw_logits` are as `_centred` takes."""
        sums = yield Sum(_sums(labels, *raw_logits, rule=self), [vocab])
        log_totals, scored = tf.math.log(sums[:3]), to_float32(labels >= 0)
        divergence = sums[3] / sums[2] + log_totals[1] - log_totals[2]
        share = self.shares(labels)
        losses = (1 - share) * (log_totals[0] - sums[4])
        losses += share * self.temperature**2 * divergence
        return losses * scored, _gradient(labels, scored * weight, sums, *raw_logits, rule=self)


class ReverseKL(NamedTuple):
    """KL(student || teacher) over `n_vocab` ids. A label only says that its token is scored."""

    student: Head
    teacher: Head

    @staticmethod
    def over_shared_ids(student: Head, teacher: Head) -> "ReverseKL":
        n_vocab = min(student.n_vocab, teacher.n_vocab)
        return ReverseKL(student._replace(n_vocab=n_vocab), teacher._replace(n_vocab=n_vocab))

    def losses(
        self,
        labels: tf.Tensor,
        weight: tf.Tensor,
        raw_logits: list[tf.Tensor],
        vocab: mtf.Dimension,
    ) -> Steps:
        sums = yield Sum(_reverse_sums(*raw_logits, rule=self), [vocab])
        scored, mean_gaps = to_float32(labels >= 0), sums[2] / sums[0]
        d_logits = _reverse_gradient(scored * weight / sums[0], mean_gaps, *raw_logits, rule=self)
        return (mean_gaps + tf.math.log(sums[1] / sums[0])) * scored, d_logits

    def native_losses(
        self, kernels: Kernels, labels: tf.Tensor, weight: tf.Tensor, raw_logits: list[tf.Tensor]
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The same where the vocabulary is whole."""
        inputs = dict(zip(("logits", "teacher_logits", "ids"), raw_logits, strict=True))
        inputs |= {"labels": labels, "weight": weight}
        results = [like(raw_logits[0]), like(labels, tf.float32)]
        settings = self.student.native_settings | {"teacher_soft_cap": self.teacher.soft_cap or 0}
        d_logits, losses = kernels.run("reverse_kl", inputs, results, **settings)
        return losses, d_logits


Rule = Distilling | ReverseKL


def _centred(
    rule: Rule,
    student: tf.Tensor,
    teacher: tf.Tensor,
    ids: tf.Tensor,
    tops: tf.Tensor | None = None,
) -> tf.Tensor:
    """Both models' logits [2, tokens, ids], less each token's largest."""
    logits = tf.stack([rule.student.logits(student, ids), rule.teacher.logits(teacher, ids)])
    return logits if tops is None else logits - tops[..., None]


@compiled
def _tops(*raw_logits: tf.Tensor, rule: Rule) -> tf.Tensor:
    return tf.reduce_max(_centred(rule, *raw_logits), -1)


@compiled
def _sums(labels: tf.Tensor, *raw_logits: tf.Tensor, rule: Distilling) -> tf.Tensor:
    student, teacher = tf.unstack(_centred(rule, *raw_logits))
    soft_student, soft_teacher = (tf.exp(x / rule.temperature) for x in (student, teacher))
    gaps = soft_teacher * (teacher - student) / rule.temperature
    picked = tf.where(tf.equal(labels[:, None], raw_logits[2]), student, 0.0)
    return tf.stack(
        [tf.reduce_sum(x, -1) for x in (tf.exp(student), soft_student, soft_teacher, gaps, picked)]
    )


@compiled
def _gradient(
    labels: tf.Tensor, weights: tf.Tensor, sums: tf.Tensor, *raw_logits: tf.Tensor, rule: Distilling
) -> tf.Tensor:
    (student, teacher), totals = tf.unstack(_centred(rule, *raw_logits)), sums[..., None]
    from_label = tf.exp(student) / totals[0] - to_float32(tf.equal(labels[:, None], raw_logits[2]))
    soft_student, soft_teacher = (tf.exp(x / rule.temperature) for x in (student, teacher))
    from_teacher = (soft_student / totals[1] - soft_teacher / totals[2]) * rule.temperature
    share = rule.shares(labels)[:, None]
    gradient = (1 - share) * from_label + share * from_teacher
    return tf.cast(
        gradient * rule.student.slope(raw_logits[0]) * weights[:, None], raw_logits[0].dtype
    )


@compiled
def _reverse_sums(*raw_logits: tf.Tensor, rule: ReverseKL) -> tf.Tensor:
    student, teacher = tf.unstack(_centred(rule, *raw_logits))
    terms = tf.exp(student), tf.exp(teacher), tf.exp(student) * (student - teacher)
    return tf.stack([tf.reduce_sum(x, -1) for x in terms])


@compiled
def _reverse_gradient(
    factors: tf.Tensor, mean_gaps: tf.Tensor, *raw_logits: tf.Tensor, rule: ReverseKL
) -> tf.Tensor:
    student, teacher = tf.unstack(_centred(rule, *raw_logits))
    gradient = tf.exp(student) * factors[:, None] * (student - teacher - mean_gaps[:, None])
    return tf.cast(gradient * rule.student.slope(raw_logits[0]), raw_logits[0].dtype)


def _multiply(a: tf.Tensor, b: tf.Tensor, **transposes: bool) -> tf.Tensor:
    return tf.matmul(a, cast_weight(b, a.dtype), **transposes)


def _distill(
    hidden: tf.Tensor,
    table: tf.Tensor,
    teacher_hidden: tf.Tensor,
    teacher_table: tf.Tensor,
    labels: tf.Tensor,
    ids: tf.Tensor,
    weight: tf.Tensor,
    *,
    dims: tuple[mtf.Dimension, mtf.Dimension],
    rule: Rule,
    trained: TrainedIds,
    tiling: Tiling,
    kernels: Kernels | None = None,
) -> Steps:
    vocab, embd = dims
    multiply: Any = functools.partial(matmul, kernels) if kernels else _multiply
    if isinstance(rule, ReverseKL):
        labels = tf.where(labels < rule.teacher.n_vocab, labels, -1)
    # Only the kernel takes a varying number of rows: XLA would compile anew for each.
    is_native = bool(kernels) and isinstance(rule, ReverseKL) and ids.shape[0] == vocab.size
    skips_unscored = is_native and hidden.shape[-1] == embd.size
    columns = as_matrix(hidden, 1), as_matrix(teacher_hidden, 1), tf.reshape(labels, [-1])
    most = tiling.loss_tokens(2 * ids.shape[0], _LEAST_CHUNK_TOKENS)  # Of two models.
    chunks = even_parts(columns[2].shape[0], most)
    total, d_table = 0.0, None
    d_rows: list[tf.Tensor] = []
    for x, teacher_x, y in zip(*(tf.split(column, chunks) for column in columns), strict=True):
        if scored := ScoredRows(kernels, y) if kernels and skips_unscored else None:
            x, teacher_x, y = scored.taken_from(x), scored.taken_from(teacher_x), scored.labels
        done = d_rows[-1:] + ([] if d_table is None else [d_table])  # One chunk's logits at a time.
        student = multiply(wait_for(x, done), table, transpose_b=True)
        teacher = multiply(wait_for(teacher_x, done), teacher_table, transpose_b=True)
        raw_logits = [(yield Sum(student, [embd])), (yield Sum(teacher, [embd])), ids]
        if kernels and is_native:
            assert isinstance(rule, ReverseKL)
            losses, d_logits = rule.native_losses(kernels, y, weight, raw_logits)
        else:
            raw_logits.append((yield Max(_tops(*raw_logits, rule=rule), [vocab])))
            losses, d_logits = yield from rule.losses(y, weight, raw_logits, vocab)
        total += tf.reduce_sum(losses)
        dx = multiply(d_logits, table)
        d_rows.append(scored.among_zeros(dx) if scored else dx)
        if trained != ():
            part = multiply(trained_columns(d_logits, trained, ids), x, transpose_a=True)
            d_table = accumulate(d_table, part)
    if trained:
        d_table = yield Sum(d_table, [vocab])
    d_hidden = tf.reshape(tf.concat(d_rows, 0), hidden.shape)
    return total, d_hidden, *([] if d_table is None else [d_table])


def _native_distill(kernels: Kernels, *slices: tf.Tensor, **settings: Any) -> Steps:
    return _distill(*slices, **settings, kernels=kernels)


def distillation_loss(
    student: Sequence[mtf.Tensor],
    teacher: Sequence[mtf.Tensor],
    labels: mtf.Tensor,
    weight: mtf.Tensor,
    rule: Rule,
    trained: TrainedIds,
) -> Loss:
    """Like `training_loss`. Each model is its last states and its table, of one vocabulary."""
    (hidden, table), rows = student, labels.shape.dims
    vocab, embd = table.shape
    results = [Output([], tf.float32, rows), Output.like(hidden, [vocab])]
    op = Fused(
        _distill,
        [*student, *teacher, labels, indices(table.mesh, vocab), weight],
        results + table_gradient(table, trained, rows),
        native=Native(_native_distill),
        dims=(vocab, embd),
        rule=rule,
        trained=trained,
        tiling=table.mesh.tiling,
    )
    return Loss(*op.outputs)
