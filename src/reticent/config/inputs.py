"""A run's inputs: the code, scenario files and parent run that its settings name. Content identifies them."""

import contextlib
import hashlib
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from reticent.config.fields import SettingValues
from reticent.config.scenario_files import list_scenario_files
from reticent.config.tasks import split_adapter_prefix
from reticent.objects import is_object_reference
from reticent.source_files import find_source_files
from reticent.user_code import split_reference

CODE_SETTINGS = "task", "method", "link_model", "encoder"
SCENARIO_SETTINGS = "net", "routes"
PARENT_SETTING = "start_from"
INPUT_SETTINGS = *CODE_SETTINGS, *SCENARIO_SETTINGS, PARENT_SETTING
TASK_INPUT_SETTINGS = "task", *SCENARIO_SETTINGS
CHECKPOINT_FILE = "checkpoint.safetensors"
PETTINGZOO_REGISTRY_NAME = re.compile(r"[\w.-]+/[\w-]+|[\w.-]+-v\d+")
"""`NAMESPACE/NAME` or `NAME-vN`, neither of which can be a module's name."""
ABSOLUTE_DIRECTORY = re.compile(r"""(?<![^\s"'(=:,])(?:[A-Za-z]:)?[/\\](?:[^/\\\n"':,]*[^/\\\s"':,][/\\])+""")
"""The directories of an absolute path in a sentence. Their names may contain spaces."""

type InputHashes = dict[str, str]
"""The SHA-256 of each input's content, by the name of its setting."""


def get_code_reference(setting_name: str, value: str) -> str | None:
    """Return the `LOCATION:NAME` in the task or method `value`, or None if it is built in or registered."""
    adapter, reference = split_adapter_prefix(value) if setting_name == "task" else ("", value)
    if is_object_reference(reference):
        return None
    if adapter == "pettingzoo":
        return None if PETTINGZOO_REGISTRY_NAME.fullmatch(reference) else reference
    return reference if ":" in reference or reference.endswith(".py") else None


def select_inputs(settings: Mapping[str, object]) -> dict[str, str]:
    """Return the entries of `settings` that name an input."""
    values = {name: str(settings[name]) for name in INPUT_SETTINGS if settings.get(name)}
    return {
        name: value
        for name, value in values.items()
        if name not in CODE_SETTINGS or get_code_reference(name, value)
    }


def hash_inputs(settings: Mapping[str, object]) -> InputHashes:
    """Hash the inputs that `settings` name. An unreadable one is omitted, and reported when it is used."""
    hashes = {}
    for name, value in select_inputs(settings).items():
        with contextlib.suppress(OSError):
            if paths := list_input_files(name, value):
                hashes[name] = _hash_files(paths)
    return hashes


def list_input_files(setting_name: str, value: str) -> list[Path]:
    """Return the files of the input `setting_name=value`, in an order that does not depend on their paths."""
    if setting_name in CODE_SETTINGS:
        reference = get_code_reference(setting_name, value)
        return [] if reference is None else find_source_files(split_reference(reference)[0])
    if setting_name == PARENT_SETTING:
        checkpoint_path = Path(value, CHECKPOINT_FILE)
        return [checkpoint_path] if checkpoint_path.is_file() else []
    return [file for path in value.split(",") for file in list_scenario_files(Path(path))]


def list_changed_inputs(expected: InputHashes, actual: InputHashes) -> list[str]:
    """Return the names of the inputs that have different hashes in `expected` and `actual`."""
    return [name for name, digest in expected.items() if actual.get(name, digest) != digest]


def shorten_paths(settings: Mapping[str, object]) -> SettingValues:
    """Return `settings` with only the file name of each input's path, for outputs that are shared."""
    short_values = {}
    for name, value in select_inputs(settings).items():
        if name in CODE_SETTINGS:
            adapter, reference = split_adapter_prefix(value)
            short_values[name] = ":".join(filter(None, [adapter, _get_file_name(reference)]))
        elif name in SCENARIO_SETTINGS:
            short_values[name] = ",".join(map(_get_file_name, value.split(",")))
        else:
            short_values[name] = _get_file_name(value)
    return dict(settings) | short_values


def shorten_paths_in_text(text: str) -> str:
    """Return `text`, such as an error message, with only the file name of each absolute path."""
    return ABSOLUTE_DIRECTORY.sub("", text)


def _get_file_name(path: str) -> str:
    """Return the last component of `path`, which another operating system may have written."""
    return re.split(r"[/\\]", path)[-1]


def _hash_files(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
