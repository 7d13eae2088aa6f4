"""The commands. Each parses and prints, and imports the rest only when it is run."""
