"""Taking hold of a run folder without harming what is in it, and finding the data inside it."""

import contextlib
import itertools
import logging
from collections.abc import Iterator

from gptmesh import storage
from gptmesh.config import Config, is_run_folder
from gptmesh.data import Corpus, open_corpus
from gptmesh.data.manifest import INDEXES
from gptmesh.data.record_index import user_caches
from gptmesh.errors import InputError
from gptmesh.estimator.run_files.lock import locked

logger = logging.getLogger(__name__)

# What training writes over or prunes, and what marks a TensorFlow checkpoint.
_CLAIMED_NAMES = (
    *("config.json", "tokenizer.json", "metrics.jsonl", "samples.jsonl", "profile.json"),
    *("checkpoints", "latest.json", "best", "best-export", "evaluator", "checkpoint"),
)


def text_folder(model_path: str) -> str:
    """Where text given with --data is prepared."""
    return storage.join(model_path, "prepared-text")


def has_datasets(config: Config) -> bool:
    return bool(config.datasets) or storage.exists(text_folder(config.model_path))


def open_run_corpus(config: Config, eval_only: bool = False) -> Corpus:
    """The config's data sets or, without any, the text that was prepared inside the run folder."""
    if not config.datasets and has_datasets(config):
        config = config.replace(datasets=[text_folder(config.model_path)])
    own = [] if eval_only else [storage.join(config.model_path, INDEXES)]
    return open_corpus(config, [*own, *user_caches()], eval_only)


@contextlib.contextmanager
def claimed(folder: str, new: bool, keep_text: bool) -> Iterator[None]:
    """Holds the folder's lock. With `new`, a run in it moves aside, and back if none begins."""
    _refuse_foreign(folder)
    aside = _move_aside(folder) if new and is_run_folder(folder) else None
    existed = storage.exists(folder)
    try:
        with locked(folder):
            if aside and keep_text and storage.exists(text_folder(aside)):
                storage.copy(text_folder(aside), text_folder(folder))
            yield
    except BaseException:
        if aside and not is_run_folder(folder):
            storage.remove(folder)
            storage.move(aside, folder)
            logger.info("Moved it back.")
        elif not existed and storage.is_dir(folder) and not storage.list_dir(folder):
            storage.remove(folder)
        raise


def _move_aside(folder: str) -> str:
    names = (f"{folder.rstrip('/')}.old-{number}" for number in itertools.count(1))
    aside = next(name for name in names if not storage.exists(name))
    with locked(folder):
        pass  # No other trainer is using it.
    storage.move(folder, aside)
    logger.info("Moved the earlier run to %s.", aside)
    return aside


def _refuse_foreign(folder: str) -> None:
    if storage.exists(folder) and not storage.is_dir(folder):
        raise InputError(f'{folder}: is a file. Set "model_path" to a folder.')
    taken = [name for name in storage.list_dir(folder) if name in _CLAIMED_NAMES]
    if taken and not is_run_folder(folder):
        raise InputError(
            f'{folder}: holds "{taken[0]}", and is not a gptmesh run. Choose another '
            '"model_path"; `gptmesh import` turns other checkpoints into a run.'
        )
