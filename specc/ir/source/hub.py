"""Files of a Hugging Face repository, written `hf://owner/repo/path`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from specc.errors import OutsideError, SpeccError

HUB = "hf://"


@contextmanager
def opened(address: str) -> Iterator[tuple[Any, str, str]]:
    """Yields the client, the repository and the path in it. The client's errors become specc's."""
    owner, name, path = [*address.removeprefix(HUB).rstrip("/").split("/", 2), "", ""][:3]
    if not (owner and name):
        raise SpeccError("a Hugging Face model is written hf://owner/repo or hf://owner/repo/path.onnx", place=address)
    try:
        import huggingface_hub
        from huggingface_hub import errors
    except ImportError:
        raise OutsideError("hf:// needs huggingface_hub", "install it: pip install huggingface_hub") from None
    try:
        yield huggingface_hub, f"{owner}/{name}", path
    except (errors.RepositoryNotFoundError, errors.RemoteEntryNotFoundError, ValueError) as error:
        raise SpeccError("Hugging Face has no such file", str(error).splitlines()[0], place=address) from None
    except OSError as error:
        raise OutsideError("cannot download from Hugging Face", str(error).splitlines()[0], place=address) from None


def download_present(address: str, names: Sequence[str]) -> Path:
    """Those of the files that the repository has, at that path and at its top. Gives where that path now is."""
    with opened(address) as (hub, repository, path):
        inner = PurePosixPath(path)
        folders = {PurePosixPath(), inner.parent if inner.suffix else inner}
        wanted = [(folder / name).as_posix() for folder in folders for name in names]
        return Path(hub.snapshot_download(repository, allow_patterns=wanted), path)
