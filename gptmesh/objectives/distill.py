"""Distillation from a teacher: on the data's tokens, or on answers that the student samples."""

from collections.abc import Sequence

from gptmesh.config import Config
from gptmesh.model.lazy import Slice, Tensor, ops, tf
from gptmesh.model.objective import Microbatch, Objective, Prediction


class Distillation(Objective):
    """The KL divergence from the teacher's softened distribution, mixed with the labels."""

    reference = "teacher"

    def loss(self, batch: Microbatch) -> Sequence[Tensor]:
        student, teacher = batch.model, batch.reference
        assert teacher is not None
        rule = self._rule(student, teacher)
        return ops.distillation_loss(
            student[:2], teacher[:2], batch.labels, batch.weight, rule, student.trained_ids
        )

    def _rule(self, student: Prediction, teacher: Prediction) -> "ops.Distilling | ops.ReverseKL":
        settings = self.config.distill_temperature, self.config.distill_weight
        return ops.Distilling(student.head, teacher.head, *settings)


class OnPolicyDistillation(Distillation):
    """The student's KL divergence from the teacher (Agarwal et al., 2023)."""

    data_shape = "prompts"

    def validation_sums(
        self, nll: Slice, reference_nll: Slice, labels: Slice, examples: Slice
    ) -> Sequence[Slice]:
        """On the student's own samples, this estimates the divergence without bias."""
        return [tf.reduce_sum(reference_nll - nll)]

    def _rule(self, student: Prediction, teacher: Prediction) -> "ops.ReverseKL":
        return ops.ReverseKL.over_shared_ids(student.head, teacher.head)


def _of(config: Config) -> Objective:
    return (OnPolicyDistillation if config.distill_on_policy else Distillation)(config)


OBJECTIVE = _of
