"""The versions of its inputs that a run was trained on, as `[written_by]` in `config.toml` stores them."""

import hashlib
import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from reticent.config.fields import SettingValues
from reticent.config.inputs import PARENT_SETTING, InputHashes, hash_inputs, select_inputs
from reticent.config.training import MAX_INT32


class EarlierInputs(NamedTuple):
    """The run trained on the inputs with `hashes` until `until_steps`, and was then resumed on others."""

    until_steps: int
    hashes: InputHashes


@dataclass(frozen=True)
class InputHistory:
    """The hashes of a run's inputs. A run of an earlier release has none.

    Attributes:
        hashes: The inputs that it trained on last.
        earlier: Those that it trained on before, oldest first.
    """

    hashes: InputHashes
    earlier: list[EarlierInputs] = field(default_factory=list)

    @classmethod
    def from_provenance(cls, provenance: Mapping[str, Any]) -> Self:
        """Parse the entries that `to_provenance` returns."""
        earlier = [EarlierInputs(**entry) for entry in provenance.get("earlier_inputs", [])]
        return cls(dict(provenance.get("inputs", {})), earlier)

    def to_provenance(self) -> dict[str, object]:
        """Return the entries of `[written_by]`, without empty ones."""
        entries = {"inputs": self.hashes, "earlier_inputs": [entry._asdict() for entry in self.earlier]}
        return {name: value for name, value in entries.items() if value}

    def resume_on(self, current_hashes: InputHashes, trained_steps: int) -> "InputHistory":
        """Return the history of a run that resumes after `trained_steps`, on inputs with `current_hashes`."""
        hashes = {name: current_hashes.get(name, digest) for name, digest in self.hashes.items()}
        if hashes == self.hashes:
            return self
        if trained_steps > (self.earlier[-1].until_steps if self.earlier else 0):
            return InputHistory(hashes, [*self.earlier, EarlierInputs(trained_steps, self.hashes)])
        # No step was trained on `self.hashes`.
        is_reverted = bool(self.earlier) and self.earlier[-1].hashes == hashes
        return InputHistory(hashes, self.earlier[:-1] if is_reverted else self.earlier)

    def get_versions(self, settings: Mapping[str, object]) -> dict[str, str]:
        """Return a string for each input of `settings` that is equal between runs that may be pooled.

        It is the input's hash, or each of its hashes if it changed, or its path if it has no hash.
        """
        versions = {}
        for name, value in select_inputs(settings).items():
            digests = [
                *(entry.hashes.get(name, value) for entry in self.earlier),
                self.hashes.get(name, value),
            ]
            versions[name] = "+".join(digest for digest, _ in itertools.groupby(digests))
        return versions

    def derive_training_seed(self, seed: int) -> int:
        """Return the seed of the training streams: `seed`, mixed with the parent run's hash if any."""
        if PARENT_SETTING not in self.hashes:
            return seed
        digest = hashlib.sha256(f"{seed}:{self.hashes[PARENT_SETTING]}".encode()).hexdigest()
        return int(digest, 16) % (MAX_INT32 + 1)

    def relocate_inputs(self, settings: SettingValues, run_path: Path) -> SettingValues:
        """Return `settings` with the new path of each input that has moved together with the run.

        Args:
            settings: The run's stored settings.
            run_path: Its directory. An input is looked for under the ancestors, and must have its hash.
        """
        relocated = dict(settings)
        run_path = run_path.absolute()
        for name, value in select_inputs(settings).items():
            if name not in self.hashes or hash_inputs({name: value}):
                continue
            stored_path = Path(value[max(value.find(os.sep), 0) :].partition(",")[0])
            old_roots = stored_path.parents[:-1]
            for old_root, new_root in itertools.product(old_roots, [run_path, *run_path.parents]):
                candidate = value.replace(f"{old_root}{os.sep}", f"{new_root}{os.sep}")
                if hash_inputs({name: candidate}).get(name) == self.hashes[name]:
                    relocated[name] = candidate
                    break
        return relocated
