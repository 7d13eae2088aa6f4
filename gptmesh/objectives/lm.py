"""The language-model loss, on each labelled token: the next one, or a masked one (MLM)."""

from collections.abc import Sequence

from gptmesh.model.lazy import Tensor, ops
from gptmesh.model.objective import Microbatch, Objective


class LanguageModelling(Objective):
    def loss(self, batch: Microbatch) -> Sequence[Tensor]:
        if self.config.entmax_loss:
            return batch.token_loss(ops.Entmax(batch.model.head))
        return batch.token_loss(ops.CrossEntropy(batch.model.head, self.config.z_loss))


OBJECTIVE = LanguageModelling
