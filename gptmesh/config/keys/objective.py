"""The keys that say what training minimizes."""

import dataclasses
from typing import Annotated

from pydantic import Field

from gptmesh.config.keys.group import KeyGroup, Need, key, other_key
from gptmesh.config.keys.run import ANSWERS
from gptmesh.config.plugins import Choice, modules_in
from gptmesh.config.value_types import (
    JsonObject,
    Name,
    NonNegative,
    Positive,
    Rewards,
    Share,
    Size,
    Switch,
)

_GRPO = other_key("objective", "grpo")
_ON_POLICY = Need('"objective": "grpo" or "distill_on_policy"', lambda c: c.is_on_policy)
_GIVEN_LABELS = (
    other_key("teacher"),
    Need('"distill_on_policy": false', lambda c: not c.distill_on_policy),
)
GIVEN_ANSWERS = Need("an objective that does not sample its answers", lambda c: not c.is_on_policy)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ObjectiveKeys(KeyGroup):
    objective: Annotated[str, Choice("objective", modules_in("objectives"))] = key(
        "lm",
        "What training minimizes: `lm`, the language-model loss; `dpo`, on preferences; `grpo`, on "
        "`rewards`; `distill`, from a `teacher`; or a plug-in's.",
        "Objective",
        used_by="export plan",
    )
    z_loss: NonNegative = key(
        0.0, "Weight of the squared log-normalizer in the training loss.", used_by="export plan"
    )
    entmax_loss: Switch = key(
        False, "Train with the entmax loss (alpha 1.3), not cross-entropy.", used_by="export plan"
    )
    entmax_sampling: Switch = key(False, "Sample from entmax (alpha 1.3) in place of softmax.")
    dpo_beta: Positive = key(
        0.1,
        "DPO's β: the higher, the nearer the reference model it stays.",
        needs=other_key("objective", "dpo"),
    )
    rewards: Rewards = key(
        JsonObject(),
        "What scores an answer: `exact_match`, `last_number`, `valid_json`, `tool_call` or a "
        "plug-in's. Several are added up, with any weights, as in `last_number,valid_json=0.5`.",
        needs=ANSWERS,
        used_by="eval load",
    )
    grpo_generations: Annotated[Size, Field(ge=2)] = key(
        8, "Answers to each prompt, which are compared with one another.", needs=_GRPO, used_by=""
    )
    grpo_max_tokens: Size = key(
        512,
        "Most tokens of a sampled answer. It also ends where `n_ctx` is full.",
        needs=_ON_POLICY,
        used_by="eval load",
    )
    grpo_temperature: Positive = key(
        1.0, "The temperature at which answers are sampled.", needs=_ON_POLICY, used_by=""
    )
    grpo_beta: NonNegative = key(
        0.0,
        "Weight of the KL penalty for leaving the model that the run starts from.",
        needs=_GRPO,
        used_by="plan",
    )
    teacher: Name | None = key(None, "To distil from: a run, or a Hugging Face name or folder.")
    distill_temperature: Positive = key(
        2.0, "Softens both models' distributions.", needs=_GIVEN_LABELS
    )
    distill_weight: Share = key(
        0.5, "The teacher's share of the loss; the rest is the labels'.", needs=_GIVEN_LABELS
    )
    distill_on_policy: bool = key(
        False,
        "The student answers the prompts, and is corrected on its own answers by reverse KL.",
        needs=other_key("teacher", refuses=True),
        used_by="plan",
    )

    @property
    def is_on_policy(self) -> bool:
        """Whether each step trains on answers that the model has just sampled."""
        return self.objective == "grpo" or self.distill_on_policy

    @property
    def answers_per_prompt(self) -> int:
        return self.grpo_generations if self.objective == "grpo" else 1

    def _check_objective(self) -> None:
        if self.entmax_loss and self.z_loss:
            self._refuse('"entmax_loss" and "z_loss" exclude each other. Turn one off.')
        for name in ("z_loss", "entmax_loss"):
            if getattr(self, name) and self.objective != "lm":
                self._refuse(f'"{name}" is part of the "objective" lm alone. Turn it off.')
        if (self.objective == "distill") != (self.teacher is not None):
            self._refuse(
                '"objective": "distill" and a "teacher" go together. Set both, or neither.'
            )
