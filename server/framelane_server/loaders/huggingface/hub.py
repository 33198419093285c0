"""Fetches checkpoint files from the Hugging Face hub, through its cache."""

from __future__ import annotations

from pathlib import Path

from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

from framelane_server.common.errors import ModelError
from framelane_server.loaders.huggingface.store import MissingFileError, create_missing_file_error
from framelane_server.loaders.slow_loads import begin_slow_step

# epoll and poll take their timeout in milliseconds, as a signed 32-bit integer.
_MAX_TIMEOUT_SECONDS = (2**31 - 1) // 1000


class HubCheckpointStore:
    """One commit of a repository. A cached file needs no HTTP request."""

    def __init__(self, repository: str, revision: str | None) -> None:
        self._repository = repository
        self._revision = revision

    def has_local_file(self, filename: str) -> bool:
        return isinstance(self._find_cached_file(filename), str)

    def fetch_file(self, filename: str) -> Path:
        cached = self._find_cached_file(filename) or self._download_file(filename)
        if not isinstance(cached, str):  # The cache also records the files that a commit lacks.
            raise create_missing_file_error(filename)
        path = Path(cached)
        # The cache names the directory after the commit. Pin it, in case the branch moves.
        self._revision = path.parents[filename.count("/")].name
        return path

    def _find_cached_file(self, filename: str) -> object:
        try:
            return try_to_load_from_cache(self._repository, filename, revision=self._revision)
        except errors.HFValidationError as error:
            raise ModelError(str(error)) from error

    def _download_file(self, filename: str) -> str:
        begin_slow_step()
        # The environment variables of these names are read only when the library is imported.
        constants.HF_HUB_DISABLE_TELEMETRY = True
        for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
            setattr(constants, name, min(getattr(constants, name), _MAX_TIMEOUT_SECONDS))
        try:
            return hf_hub_download(self._repository, filename, revision=self._revision)
        except errors.GatedRepoError as error:
            raise ModelError("the repository is gated: request access and set HF_TOKEN") from error
        except errors.RepositoryNotFoundError as error:
            raise ModelError(
                "the hub has no such repository: check the name, or set HF_TOKEN if it is private"
            ) from error
        except errors.RevisionNotFoundError as error:
            raise ModelError(f"the repository has no revision {self._revision!r}") from error
        except errors.RemoteEntryNotFoundError as error:
            raise create_missing_file_error(filename) from error
        except errors.LocalEntryNotFoundError as error:
            raise MissingFileError(
                f"{filename} is not in the cache and the hub cannot be reached "
                f"({error.__cause__}); connect once, or serve a local copy of the repository"
            ) from error
        except Exception as error:  # The library does not wrap its HTTP clients' errors.
            raise ModelError(f"cannot download {filename}: {error}") from error
