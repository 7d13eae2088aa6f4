"""Distillation: the KL divergence from a teacher's softened distribution, mixed with the labels."""

from collections.abc import Sequence

from gptmesh.model.lazy import Tensor, ops
from gptmesh.model.objective import Microbatch, Objective


class Distillation(Objective):
    reference = "teacher"

    def loss(self, batch: Microbatch) -> Sequence[Tensor]:
        student, teacher, config = batch.model, batch.reference, self.config
        assert teacher is not None
        rule: ops.Distilling | ops.ReverseKL
        if config.distill_on_policy:
            rule = ops.ReverseKL.over_shared_ids(student.head, teacher.head)
        else:
            settings = config.distill_temperature, config.distill_weight
            rule = ops.Distilling(student.head, teacher.head, *settings)
        return ops.distillation_loss(
            student[:2], teacher[:2], batch.labels, batch.weight, rule, student.trained_ids
        )


OBJECTIVE = Distillation
