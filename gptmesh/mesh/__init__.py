"""Mesh TensorFlow: the import shim, fused operations, randomness, variables and meshes."""
