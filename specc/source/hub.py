"""Files of a Hugging Face repository, written `hf://owner/repo[@revision][/path]`."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from specc.errors import OutsideError, SpeccError, nearest

HUB = "hf://"
_FORM = "a Hugging Face model is written hf://owner/repo[@revision][/path]"
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


@dataclass(frozen=True)
class Revision:
    """One commit of a repository. All files of a model come from it, even if its branch moves meanwhile."""

    repository: str
    folder: Path  # in the client's cache, and named after the commit
    files: frozenset[str]  # whether they are downloaded or not
    address: str  # as the user wrote it

    def download(self, file: str) -> Path:
        """Returns where the file is in the cache. The hub is asked only for a file that is not there."""
        if file not in self.files:
            raise SpeccError(f'the repository has no file "{file}"', nearest(file, self.files), place=self.address)
        with _client(self.address) as hub:
            return Path(hub.hf_hub_download(self.repository, file, revision=self.folder.name))

    def files_under(self, folder: str) -> list[str]:
        """Returns the paths of the files in a folder and its subfolders, relative to it."""
        paths = map(PurePosixPath, self.files)
        return [path.relative_to(folder).as_posix() for path in paths if PurePosixPath(folder) in path.parents]

    def download_nearest(self, model: Path, names: Sequence[str]) -> dict[str, Path]:
        """Downloads each named file from the folder of a downloaded model, or from the nearest above that has it."""
        folders = model.relative_to(self.folder).parents
        candidates = [(name, (folder / name).as_posix()) for folder in reversed(folders) for name in names]
        found = {name: file for name, file in candidates if file in self.files}
        return {name: self.download(file) for name, file in found.items()}


def open_snapshot(address: str) -> tuple[Revision, str]:
    """Returns the commit that an address names, and the path in it. Without the hub, the cached commit is taken."""
    with _client(address) as hub:
        uri = hub.parse_hf_uri(address)
        if uri.type != "model":
            raise SpeccError(_FORM, place=address)
        with _quiet(hub):  # this fetches no file, of which the client would warn, but it stores the list of them
            folder = Path(hub.snapshot_download(uri.id, revision=uri.revision, allow_patterns=[]))
        try:
            files = [file.path for file in hub.get_cached_repo_tree(uri.id, revision=folder.name)]
        except hub.errors.CachedRepoTreeNotFoundError:  # the hub is out of reach, and another program filled the cache
            files = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
    return Revision(uri.id, folder, frozenset(files), address), uri.path_in_repo


def download_present(address: str, names: Sequence[str]) -> Path:
    """Downloads the file at an address, and the named files beside it or in that folder. Returns its local path."""
    snapshot, path = open_snapshot(address)
    folder = PurePosixPath(path).parent if path in snapshot.files else PurePosixPath(path)
    for file in snapshot.files & {path, *((folder / name).as_posix() for name in names)}:
        snapshot.download(file)
    return snapshot.folder / path


@contextmanager
def _client(address: str) -> Iterator[Any]:
    """Yields `huggingface_hub`, and turns its errors into specc's. Only a terminal gets its progress bars."""
    try:
        import huggingface_hub
        from huggingface_hub import errors, get_cached_repo_tree  # noqa: F401 - an old client lacks the second
    except ImportError:
        raise OutsideError("hf:// needs huggingface_hub", "install it: pip install huggingface_hub --upgrade") from None
    hub: Any = huggingface_hub  # its modules export some names only lazily, which hides them from type checkers
    try:
        with nullcontext() if sys.stderr.isatty() else hub.utils.disable_progress_bars():
            yield hub
    except (errors.HfUriError, errors.HFValidationError) as error:
        raise SpeccError(_FORM, _first_line(error), place=address) from None
    except errors.GatedRepoError:
        fix = f"ask for access on the repository's page, and {_LOG_IN}"
        raise OutsideError("this repository is gated, and you have no access to it", fix, place=address) from None
    except errors.RepositoryNotFoundError:
        fix = f"for a private one, {_LOG_IN}"
        raise SpeccError("Hugging Face has no such repository, or it is private", fix, place=address) from None
    except errors.RevisionNotFoundError:
        raise SpeccError("the repository has no such branch, tag or commit", place=address) from None
    except errors.LocalEntryNotFoundError as error:
        if huggingface_hub.is_offline_mode():
            raise OutsideError("the cache lacks files of this, and HF_HUB_OFFLINE is set", place=address) from None
        raise _failure(error.__cause__ or error, address) from None
    except (OSError, hub.errors.HTTPError, errors.XetDownloadError) as error:
        raise _failure(error, address) from None


@contextmanager
def _quiet(hub: Any) -> Iterator[None]:
    verbosity = hub.logging.get_verbosity()
    hub.logging.set_verbosity_error()
    try:
        with hub.utils.disable_progress_bars():
            yield
    finally:
        hub.logging.set_verbosity(verbosity)


def _failure(cause: BaseException, address: str) -> OutsideError:
    return OutsideError("cannot download from Hugging Face", _first_line(cause), place=address)


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
