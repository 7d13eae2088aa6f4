"""The errors that a user sees as one message, with no traceback."""


class GptMeshError(Exception):
    """A fault whose message says what happened, where, and what to do."""


class InputError(GptMeshError):
    """Bad input: a config, flag or file. The command exits with 2."""


class RunError(GptMeshError):
    """A run that failed on good input, by divergence or a full disk, say. Exits with 1."""


def require_known_version(path: str, version: int, newest: int) -> None:
    if version > newest:
        raise InputError(
            f"{path}: has format version {version}, and this gptmesh reads up to {newest}. "
            "Upgrade gptmesh."
        )
