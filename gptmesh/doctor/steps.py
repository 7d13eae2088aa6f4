"""A few training steps of a small model, whose figures two meshes must agree on."""

import numpy as np

from gptmesh.config import Config
from gptmesh.mesh.placement import PlacementMesh
from gptmesh.mesh.variables import VariableStore
from gptmesh.model.initial import InitialWeights
from gptmesh.optim.resuming import starting_values
from gptmesh.runtime import tf
from gptmesh.steps.binding import bind_weights
from gptmesh.steps.rows import Rows
from gptmesh.steps.train import train_step

STEP_TOLERANCE = 1e-4
_STEPS, _N_VOCAB = 3, 101
_MODEL = {
    **{"n_layer": 1, "n_head": 2, "head_dim": 8, "n_embd": 32, "n_ctx": 16, "n_vocab": _N_VOCAB},
    **{"train_batch_size": 2, "init_std": 0.2, "res_dropout": 0.1, "no_bias": True},
    # A large epsilon keeps Adam from magnifying the rounding of a gradient near zero.
    **{"lr": 0.01, "warmup_steps": 0, "epsilon": 1e-3, "weight_decay": 0.1, "log_grads": True},
}


def small_model(n_devices: int = 1, **keys: object) -> Config:
    return Config.from_dict(_MODEL | keys | {"mesh_shape": f"all:{n_devices}"})


def take_steps(
    config: Config, mesh: PlacementMesh, session: tf.compat.v1.Session
) -> dict[str, float]:
    """Each step's loss, and the norm of each weight's gradient. It needs a new graph."""
    shape = config.train_batch_size, config.n_ctx + 1
    ids = np.random.default_rng(0).integers(0, _N_VOCAB, shape, np.int32)
    own = ids[mesh.own_rows(config.train_batch_size)]
    with session.graph.as_default(), tf.device(mesh.devices[0] if mesh.size == 1 else None):
        store, rows = (
            VariableStore.of_default_graph(),
            Rows(*map(tf.constant, (own[:, :-1], own[:, 1:]))),
        )
        model = bind_weights(config, store, mesh)
        step, figures = train_step(model, store, rows)
        tf.compat.v1.train.get_global_step().load(0, session)
    start = starting_values(config, InitialWeights(config), 0, training=True)
    store.load(session, store.variables, start)
    names = ["loss", *(name for name in figures if name.startswith("grad_norm/"))]
    steps = [session.run([step, figures])[1] for _ in range(_STEPS)]
    return {f"{name} at step {n}": x[name] for n, x in enumerate(steps, 1) for name in names}
