"""The memory, traffic and time of a training step under any layout. Needs no TensorFlow."""
