"""Hash-verified downloads of public network and route files, which Reticent may not redistribute."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from reticent.errors import UsageError
from reticent.tasks.signals.cache import make_cache_directory

if TYPE_CHECKING:
    from pooch import Pooch

BASE_URL = "https://raw.githubusercontent.com/"
DOWNLOAD_TIMEOUT_SECONDS = 30
MAX_CAUSE_LENGTH = 200
"""An error message of this many characters or more is replaced by the name of its exception."""


@dataclass(frozen=True)
class RemoteFile:
    """A file to download.

    Attributes:
        url_path: Its URL, relative to `BASE_URL`.
        digest: Its SHA-256 or, where that is not known, its git blob id.
    """

    url_path: str
    digest: str


def fetch_file(remote_file: RemoteFile, flag: str) -> str:
    """Return the path of a cached copy of `remote_file`, downloading it on first use.

    Args:
        remote_file: The file to download.
        flag: The command-line flag that takes a local copy. The error message suggests it.

    Raises:
        UsageError: If the download fails, or its hash is not `remote_file.digest`.
    """
    import pooch

    def download_and_verify(url: str, temporary_path: str, registry: "Pooch | None") -> None:
        pooch.HTTPDownloader(timeout=DOWNLOAD_TIMEOUT_SECONDS)(url, temporary_path, registry)
        _verify_digest(Path(temporary_path).read_bytes(), remote_file.digest)

    url = BASE_URL + remote_file.url_path
    file_name = f"{remote_file.digest[:16]}-{Path(remote_file.url_path).name}"
    pooch.get_logger().setLevel("WARNING")
    try:
        return pooch.retrieve(
            url, known_hash=None, fname=file_name, path=make_cache_directory(), downloader=download_and_verify
        )
    except (OSError, ValueError) as error:
        cause = str(error) if len(str(error)) < MAX_CAUSE_LENGTH else type(error).__name__
        raise UsageError(f"Cannot download {url}: {cause}. To use a local copy, pass {flag} PATH") from error


def _verify_digest(content: bytes, expected_digest: str) -> None:
    """Raise `ValueError` unless `expected_digest` is the SHA-256 or the git blob id of `content`."""
    sha256 = hashlib.sha256(content).hexdigest()
    git_blob_id = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    if expected_digest not in (sha256, git_blob_id):
        raise ValueError(f"its hash is not {expected_digest}")
