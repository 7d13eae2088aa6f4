"""Other formats, in and out: Hugging Face, PEFT, GGUF, SavedModel and Keras."""
