"""The errors that a user sees as one message, with no traceback."""


class GptMeshError(Exception):
    """A fault whose message says what happened, where, and what to do."""


class InputError(GptMeshError):
    """Bad input: a config, flag or file. The command exits with 2."""


class RunError(GptMeshError):
    """A run that failed on good input, by divergence or a full disk, say. Exits with 1."""
