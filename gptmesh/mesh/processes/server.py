"""This process's server in TensorFlow's distributed runtime."""

import os

import numpy as np

from gptmesh.errors import RunError
from gptmesh.mesh.processes.cluster import Cluster
from gptmesh.mesh.processes.collectives import Group, Order
from gptmesh.mesh.session_settings import session_settings
from gptmesh.runtime import quietly, tf

# What a session raises when another process has gone.
PEER_ERRORS = (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError)
_LAST_WORD_SECONDS = 10


class Server:
    """TensorFlow cannot stop one, so it lasts as long as the process.

    Every process must run the same sequence of graphs with collectives, from one thread: the
    runtime pairs them by counting.
    """

    def __init__(self, cluster: Cluster, mesh_size: int) -> None:
        self.cluster, self.mesh_size = cluster, mesh_size
        self._settings = session_settings(mesh_size // cluster.size)
        self._settings.device_filters.append(f"/job:worker/replica:0/task:{cluster.index}")
        self._settings.use_per_session_threads = False  # The server has the threads.
        self._settings.isolate_session_state = True
        self._settings.experimental.collective_group_leader = "/job:worker/replica:0/task:0"
        self._settings.experimental.recv_buf_max_chunk = -1  # Not in pieces of 4 KiB.
        os.environ.setdefault("no_grpc_proxy", ",".join(sorted(set(cluster.hosts))))
        jobs = {"worker": list(cluster.addresses)}
        try:
            with quietly():
                self._server = tf.distribute.Server(
                    jobs, "worker", cluster.index, "grpc", self._settings
                )
        except tf.errors.UnknownError:
            raise RunError(
                f"{cluster.addresses[cluster.index]}: cannot listen on this port. "
                "End the program that has it, or choose another."
            ) from None
        self._build_messages()

    def open_session(self, graph: tf.Graph) -> tf.compat.v1.Session:
        """A session that sees only this process's devices. Tensors reach it without a copy."""
        with quietly():
            return tf.compat.v1.Session(self._server.target, graph, self._settings)

    def maximum(self, number: int) -> int:
        return int(self._session.run(self._maximum, {self._number: number}))

    def gather(self, message: bytes) -> list[bytes]:
        """Each process's message, which must not end in a zero byte."""
        padded = message.ljust(8 * self.maximum(len(message) // 8 + 1), b"\0")
        words = self._session.run(self._gathered, {self._words: np.frombuffer(padded, "<i8")})
        return [row.tobytes().rstrip(b"\0") for row in words.astype("<i8")]

    def meet(self) -> None:
        """Returns when all have called it, and may then exit without failing one another."""
        self.maximum(0)
        try:  # Whoever is past this knows that all have had their answers to the first.
            self._session.run(self._last_word, {self._number: 0})
        except tf.errors.OpError:
            return

    def _build_messages(self) -> None:
        members = [(index, "/device:CPU:0") for index in range(self.cluster.size)]

        def everyone(timeout: float = 0) -> Group:
            return Group(members, self.cluster.index, Order(), timeout)

        with tf.Graph().as_default() as graph:
            self._number = tf.compat.v1.placeholder(tf.int64, [])
            self._words = tf.compat.v1.placeholder(tf.int64, [None])
            self._maximum = everyone().reduce(self._number, "MAX")
            self._gathered = everyone().concat(self._words[None], 0)
            self._last_word = everyone(_LAST_WORD_SECONDS).reduce(self._number)
        self._session = self.open_session(graph)
