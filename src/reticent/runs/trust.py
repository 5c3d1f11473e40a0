"""Which code a stored run may execute: only what this user has trained with, or has allowed.

The trust store is a directory with one empty file for each entry, so concurrent writers need no lock.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from reticent.config.inputs import CODE_SETTINGS, get_code_reference, hash_inputs, list_input_files
from reticent.errors import UsageError
from reticent.user_code import split_reference

TRUST_DIRECTORY_VARIABLE = "RETICENT_TRUST_DIRECTORY"


@dataclass(frozen=True)
class _Code:
    """A custom task or method, and the two entries of the trust store that can permit it.

    Attributes:
        reference: Its `LOCATION:NAME`.
        content_entry: Permits this content, at any path.
        path_entry: Permits any content at this path, so that the user can edit their own file.
    """

    reference: str
    content_entry: Path
    path_entry: Path


def trust_own_code(settings: Mapping[str, object]) -> None:
    """Record that the user trains with the task and method of `settings`."""
    for code in _list_code(settings):
        _add_entry(code.content_entry)
        _add_entry(code.path_entry)


def require_trusted_code(settings: Mapping[str, object], source: Path, trust_code: bool) -> None:
    """Raise `UsageError` if stored settings name code that the user has neither trained with nor allowed.

    Args:
        settings: The stored settings.
        source: The file that holds them.
        trust_code: Whether the user allows the code. Its present content is then trusted from now on.
    """
    if type(trust_code) is not bool:
        raise UsageError(f"trust_code must be True or False, not {trust_code!r}.")
    for code in _list_code(settings):
        if trust_code:
            _add_entry(code.content_entry)
        elif not (code.content_entry.exists() or code.path_entry.exists()):
            raise UsageError(
                f"{source} names the code {code.reference}, which you have not trained with. It would be "
                "executed. Read it, and allow it with --trust-code (in Python, trust_code=True)."
            )


def _list_code(settings: Mapping[str, object]) -> list[_Code]:
    """Return the code that `settings` name, except a file that does not exist, which cannot be executed."""
    entries = []
    for setting_name in CODE_SETTINGS:
        value = str(settings.get(setting_name, ""))
        if (reference := get_code_reference(setting_name, value)) is None:
            continue
        location, name = split_reference(reference)
        paths = list_input_files(setting_name, value)
        if location.endswith(".py") and not paths:
            continue
        path_entry = _get_entry_path(location, str(paths[0].resolve()) if paths else "", name)
        digest = hash_inputs({setting_name: value}).get(setting_name)
        content_entry = _get_entry_path(Path(location).name, digest, name) if digest else path_entry
        entries.append(_Code(reference, content_entry, path_entry))
    return entries


def _get_entry_path(*key: str) -> Path:
    directory = os.environ.get(TRUST_DIRECTORY_VARIABLE) or platformdirs.user_data_path("reticent") / "trust"
    return Path(directory, hashlib.sha256(json.dumps(key).encode()).hexdigest())


def _add_entry(path: Path) -> None:
    # With a read-only home directory, training still works, and later commands need --trust-code.
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch()
