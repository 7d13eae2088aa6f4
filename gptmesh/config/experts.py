"""`moe_params`: the settings of the layers that are mixtures of experts."""

import dataclasses
import logging
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from gptmesh.config.messages import show
from gptmesh.config.value_types import NonNegative, Size, off_means

logger = logging.getLogger(__name__)

# Mesh TensorFlow's other settings. They concern capacity, noise and other kinds of routing.
IGNORED_SETTINGS = (
    *("moe_gating", "moe_capacity_factor_train", "moe_capacity_factor_eval", "moe_group_size"),
    *("moe_use_second_place_loss", "moe_second_policy_train", "moe_second_policy_eval"),
    *("moe_second_threshold_train", "moe_second_threshold_eval", "moe_dropout_rate"),
    *("moe_min_expert_capacity", "moe_rand_1_policy_train", "moe_rand_1_policy_eval"),
    *("moe_rand_1_dropout", "moe_rand_1_temperature", "moe_rand_1_jitter", "moe_switch_top_k"),
    *("moe_switch_policy_train", "moe_switch_policy_eval", "moe_switch_dropout"),
    *("moe_switch_temperature", "moe_switch_jitter", "moe_output_dim", "moe_ntlb_top_k"),
    "moe_use_experts_attention",
)


@dataclasses.dataclass(frozen=True)
class ExpertSettings:
    moe_num_experts: Annotated[Size, Field(ge=2, le=4096)] = 16
    moe_hidden_size: Size = 4096
    moe_loss_coef: NonNegative = 0.01

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def _own_settings(value: Any) -> dict[str, Any]:
    if isinstance(value, ExpertSettings):
        return value.to_json()
    if not isinstance(value, dict):
        raise ValueError("it should be an object")
    own = ExpertSettings().to_json()
    if unknown := [name for name in value if name not in (*own, *IGNORED_SETTINGS)]:
        raise ValueError(f"{show(unknown[0])} is none of {', '.join(own)}")
    if ignored := [name for name in value if name not in own]:
        logger.info(
            "moe_params: %s will have no effect. Each token goes to its top two experts, and none "
            "is dropped.",
            ", ".join(ignored),
        )
    return {name: value[name] for name in own if name in value}


Experts = Annotated[ExpertSettings, BeforeValidator(_own_settings), off_means({})]
