"""Fetching from the Hugging Face hub, and saying what went wrong."""

import contextlib
import os
from collections.abc import Iterable, Iterator

from gptmesh import storage
from gptmesh.errors import InputError
from gptmesh.waiting import waiting

HUB_PREFIX = "hf://datasets/"


@contextlib.contextmanager
def hub_errors(name: str, kind: str, not_local: str = "") -> Iterator[None]:
    """Turns the hub library's errors into ours. `not_local` says why the hub was asked."""
    from huggingface_hub import errors

    opening = f"{name}: {not_local}, and" if not_local else f"{name}:"
    try:
        yield
    except errors.GatedRepoError:  # A kind of `RepositoryNotFoundError`, so it comes first.
        raise InputError(
            f"{name}: is a gated {kind}. Accept its terms on its Hugging Face page, then run "
            "`hf auth login`."
        ) from None
    except (errors.HFValidationError, errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise InputError(
            f"{opening} no {kind} on the Hugging Face hub has this name. Check it; "
            f"for a private {kind}, run `hf auth login`."
        ) from None
    except Exception as error:  # The hub's HTTP library, and so its errors, vary by version.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"{opening} fetching it from the Hugging Face hub failed ({cause}). "
            "Check the name, the network and the free disk space."
        ) from None


class HubModel:
    """A model's files, fetched one by one. Once the hub has failed, only the cache is asked."""

    def __init__(self, name: str, not_local: str) -> None:
        self._name, self._not_local = name, not_local
        self.trouble: str | None = None  # How the hub failed, such as "cannot be reached".

    def fetch(self, file: str, commit: str | None = None) -> str | None:
        """The file's path in the cache. None if the model lacks it, or after `trouble`."""
        import huggingface_hub
        from huggingface_hub import errors

        with hub_errors(self._name, "model", self._not_local):
            try:
                return huggingface_hub.hf_hub_download(
                    self._name, file, revision=commit, local_files_only=bool(self.trouble)
                )
            except errors.LocalEntryNotFoundError as error:
                # The library reports most refusals as a lost connection, even a mirror's 404 for
                # a file that the model lacks.
                status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
                if status != 404:
                    answer = f"answers with status {status}" if status else "cannot be reached"
                    self.trouble = self.trouble or answer
                return None
            except errors.EntryNotFoundError:
                return None


class HubDataset:
    """One commit of a data set. `fetch` puts any of its `files` under `folder`, in the cache."""

    def __init__(self, name: str) -> None:
        from huggingface_hub import constants

        self._name, self._cache = name, constants.HF_HUB_CACHE
        self._repository, _, revision = name.removeprefix(HUB_PREFIX).partition("@")
        with hub_errors(name, "data set"), waiting(f"Listing {name}"):
            self._commit, self.files = self._listing(revision or "main")
        cached_as = "--".join(["datasets", *self._repository.split("/")])
        self.folder = os.path.join(self._cache, cached_as, "snapshots", self._commit)

    def fetch(self, files: Iterable[str]) -> None:
        from huggingface_hub import hf_hub_download

        with hub_errors(self._name, "data set"), waiting(f"Fetching {self._name}"):
            for file in files:
                hf_hub_download(
                    self._repository,
                    file,
                    repo_type="dataset",
                    revision=self._commit,
                    cache_dir=self._cache,
                )

    def _listing(self, revision: str) -> tuple[str, list[str]]:
        """Kept for use offline, where the cache alone cannot tell whether a split is whole."""
        from huggingface_hub import HfApi, cached_assets_path, constants, errors, hf_api

        api, repository, assets = HfApi(), self._repository, constants.HF_ASSETS_CACHE
        kept = cached_assets_path("gptmesh", repository, revision, assets_dir=assets) / "files.json"
        try:
            commit = str(api.dataset_info(repository, revision=revision, timeout=30).sha)
            tree = api.list_repo_tree(
                repository, recursive=True, revision=commit, repo_type="dataset"
            )
            files = sorted(entry.path for entry in tree if isinstance(entry, hf_api.RepoFile))
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except Exception:
            if not kept.exists():
                raise
            return tuple(storage.read_json(str(kept)))
        storage.write_json(str(kept), [commit, files])
        return commit, files
