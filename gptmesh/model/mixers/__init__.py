"""Layers that take softmax attention's place. A file's name is its kind in `attention_types`.

Each file has `build(config, layer)`, which gives a causal layer from [batch, sequence, embd] in the
activations' type to the same in float32. Its name begins its weights' names in a block.
"""
