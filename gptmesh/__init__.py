"""Train, evaluate, sample and export GPT-style language models on Mesh TensorFlow."""
