"""One small file per command. Each parses and prints, and imports the rest only when run."""
