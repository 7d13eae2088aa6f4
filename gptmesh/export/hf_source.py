"""A Hugging Face model's files, in a local folder or fetched one by one from the hub."""

import os

import huggingface_hub
from huggingface_hub import errors as hub_errors

from gptmesh import storage
from gptmesh.errors import InputError


class ModelSource:
    """`folder` holds `config.json`, and every file for which `fetch` has returned a path."""

    def __init__(self, name_or_folder: str) -> None:
        self.name = self.folder = name_or_folder
        self._commit: str | None = None
        self._trouble: str | None = None  # Once the hub has failed, only the cache is asked.
        if storage.is_remote(self.name):
            raise InputError(f"{self.name}: is remote. Copy the model to a local folder first.")
        self._is_local = os.path.exists(self.name)
        config_path = self.fetch("config.json")
        if config_path is None:
            raise self.missing("config.json", "Give a Hugging Face model's name or folder.")
        self.config_path = config_path
        if not self._is_local:
            self.folder = os.path.dirname(config_path)
            # The cache names a snapshot after its commit. Keep to it, even if the branch moves.
            self._commit = os.path.basename(self.folder)

    def fetch(self, file: str) -> str | None:
        """The local path of one of the model's files; None if it is not to be had."""
        if self._is_local:
            path = os.path.join(self.folder, file)
            return path if os.path.isfile(path) else None
        try:
            return huggingface_hub.hf_hub_download(
                self.name, file, revision=self._commit, local_files_only=bool(self._trouble)
            )
        except hub_errors.LocalEntryNotFoundError as error:
            # The library reports most of the hub's refusals, such as 403, as a lost connection.
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            if status != 404:  # A mirror says no more than that of a file that a model lacks.
                answer = f"answers with status {status}" if status else "cannot be reached"
                self._trouble = self._trouble or answer
            return None
        except hub_errors.EntryNotFoundError:
            return None
        except hub_errors.GatedRepoError:  # A kind of `RepositoryNotFoundError`, so it comes first.
            raise InputError(
                f"{self.name}: is a gated model. Accept its terms on its Hugging Face page, then "
                "run `hf auth login`."
            ) from None
        except (hub_errors.HFValidationError, hub_errors.RepositoryNotFoundError):
            raise InputError(
                f"{self.name}: no such folder, and no such model on the Hugging Face hub. "
                "Check the name; for a private model, run `hf auth login`."
            ) from None
        except Exception as error:  # The hub's HTTP library, and so its errors, vary by version.
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise InputError(
                f"{self.name}: {file} could not be downloaded ({cause}). "
                "Check the network and the free disk space, then try again."
            ) from None

    def missing(self, files: str, advice: str) -> InputError:
        """The error for needed files that `fetch` did not find."""
        if self._trouble:
            return InputError(
                f"{self.name}: is not a local folder, its {files} is not in the cache, and the "
                f"Hugging Face hub {self._trouble}. Check the name and the network."
            )
        return InputError(f"{self.name}: has no {files}. {advice}")
