"""The other engine, to compare with, and the xla engine's mesh."""

import contextlib

import pytest

from gptmesh.cluster.job import ONE_PROCESS
from gptmesh.kernels.rounding import INTEGER_TYPES
from gptmesh.mesh.session import make_mesh
from gptmesh.mesh.xla import without_xla


@contextlib.contextmanager
def natively(config=None):
    """The native kernels would round the activations that meet a `config`'s integer weights."""
    with pytest.MonkeyPatch.context() as patch, without_xla():
        if config and config.weight_dtype in INTEGER_TYPES:
            patch.setenv("GPTMESH_KERNELS", "tensorflow")
        patch.setenv("GPTMESH_ENGINE", "tensorflow")
        yield


def mesh_of(config):
    return make_mesh(config, config.layout_rules, ONE_PROCESS)
