"""How many of a machine's GPUs a run uses. By rule, never by timing, so the choice repeats."""

import logging

from gptmesh.config import Config
from gptmesh.mesh.tiling import divisors
from gptmesh.plan import search
from gptmesh.plan.hardware import own_gpus
from gptmesh.plan.layer_costs import flops_per_token
from gptmesh.plan.layouts import required_replicas

logger = logging.getLogger(__name__)

# A GPU's share of a step. An H100 needs about 15 ms for this in float32. Below that, launching
# kernels and collectives is assumed to take as long as the arithmetic.
_LEAST_FLOPS = 1e12


def gpus_worth_using(config: Config, visible: int) -> int:
    """The most that divide the batch and are kept busy, or more if the model needs their memory."""
    flops = flops_per_token(config) * config.train_batch_size * config.n_ctx
    busy = [n for n in divisors(config.train_batch_size) if n <= min(visible, flops / _LEAST_FLOPS)]
    least = min(visible, required_replicas(config) or max(busy, default=1))
    count = next((n for n in range(least, visible) if _fits(config, n)), visible)
    if count < visible:
        logger.info(
            'Using %d of %d GPUs: more would not share this batch well. "mesh_shape" overrides it.',
            *(count, visible),
        )
    return count


def _fits(config: Config, count: int) -> bool:
    return any(x.fits_with_headroom for x in search.best_layouts(config, own_gpus(), count))
