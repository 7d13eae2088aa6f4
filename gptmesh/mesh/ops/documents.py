"""Telling the documents in a row apart. An end-of-text token begins the next one."""

from gptmesh.mesh.dimensions import gathered, scattered
from gptmesh.mesh.fused import Fused, Output
from gptmesh.mesh.shim import mtf, tf


def _number_documents(tokens: tf.Tensor, *, eos_id: int) -> tf.Tensor:
    return tf.cumsum(tf.cast(tf.equal(tokens, eos_id), tf.int32), 1)


def number_documents(tokens: mtf.Tensor, eos_id: int) -> mtf.Tensor:
    """Ids [batch, sequence] give the number of each one's document within its row."""
    tokens = gathered(tokens, "sequence")
    op = Fused(_number_documents, [tokens], [Output.like(tokens)], eos_id=eos_id)
    return scattered(op.outputs[0], "sequence")
