"""The other engine, to compare with, and the xla engine's mesh."""

import contextlib

import pytest

from gptmesh.cluster.job import ONE_PROCESS
from gptmesh.mesh.session import make_mesh
from gptmesh.mesh.xla import without_xla


@contextlib.contextmanager
def natively():
    with pytest.MonkeyPatch.context() as patch, without_xla():
        patch.setenv("GPTMESH_ENGINE", "tensorflow")
        yield


def mesh_of(config):
    return make_mesh(config, config.layout_rules, ONE_PROCESS)
