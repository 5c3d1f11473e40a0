"""Expansion of a study file into its runs. Every setting is validated here, before any run starts."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reticent.config.declarations import get_all_settings, get_setting_names
from reticent.config.fields import SettingValues
from reticent.config.inputs import InputHashes, hash_inputs, select_inputs, shorten_paths
from reticent.config.run import RunConfig
from reticent.errors import UsageError, make_unknown_name_error
from reticent.files import read_toml
from reticent.studies.shared_settings import resolve_with_shared_learner

BUILT_IN_STUDIES = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}
AXIS_KEYS = "tasks", "methods", "seeds"
DEFAULT_SEEDS = [0, 1, 2]
MAX_RUNS = 10_000


@dataclass(frozen=True)
class PlannedGroup:
    """Runs that differ only in their seeds.

    Attributes:
        name: The `name` of its product, which replaces the method's name in reports.
        explicit_names: The settings that the study file gives, except the seed.
        input_hashes: The hashes of the runs' inputs when the plan was made.
        runs: Each run's config, by the name of its directory.
    """

    name: str | None
    explicit_names: frozenset[str]
    input_hashes: InputHashes
    runs: dict[str, RunConfig] = field(default_factory=dict)

    @property
    def first_config(self) -> RunConfig:
        return next(iter(self.runs.values()))


@dataclass(frozen=True)
class StudyPlan:
    """A study's runs.

    Attributes:
        title: The heading of its report.
        groups: The runs, grouped by their settings.
        adopted_names: The name of each run of an earlier release that the study keeps, by its planned name.
    """

    title: str
    groups: list[PlannedGroup]
    adopted_names: dict[str, str] = field(default_factory=dict)

    @property
    def runs(self) -> dict[str, RunConfig]:
        return {run_name: config for group in self.groups for run_name, config in group.runs.items()}


@dataclass(frozen=True)
class _Product:
    """A table of a study file, which stands for the Cartesian product of its lists.

    Attributes:
        axes: The list of values under each key.
        name: The table's `name`.
    """

    axes: dict[str, list[Any]] = field(default_factory=dict)
    name: str | None = None

    def merge(self, overrides: "_Product") -> "_Product":
        return _Product(self.axes | overrides.axes, overrides.name or self.name)


def read_plan(source: str, quick: bool) -> StudyPlan:
    """Read and validate a study.

    Args:
        source: The name of a built-in study, or the path of a TOML file.
        quick: Whether the file's `quick` tables override its settings.
    """
    path = BUILT_IN_STUDIES.get(source, Path(source).expanduser())
    if not path.suffix and not path.exists():
        raise make_unknown_name_error("study", source, BUILT_IN_STUDIES)
    document = read_toml(path)
    try:
        title = _validate_text("title", document.pop("title", path.stem))
        groups = _make_groups(_parse_products(document, quick))
    except UsageError as error:
        raise UsageError(f"{path.name}: {error}") from None
    return StudyPlan(f"{title} (quick scale)" if quick else title, groups)


def hash_settings(settings: Mapping[str, object], names: Collection[str]) -> str:
    """Return the part of a run's directory name that identifies the entries `names` of `settings`."""
    selected = {name: value for name, value in settings.items() if name in names}
    return hashlib.sha256(json.dumps(selected, sort_keys=True).encode()).hexdigest()[:8]


def _parse_products(document: dict[str, Any], quick: bool) -> list[_Product]:
    """Merge each `[[product]]` over the top level and, with `quick`, both `quick` tables over the result."""
    tables = document.pop("product", [{}])
    if not (tables and isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        raise UsageError("product must be an array of tables, each with the header [[product]].")
    if quick and not any("quick" in table for table in (document, *tables)):
        raise UsageError("the study has no quick table, so --quick would change nothing.")
    defaults, quick_defaults = _parse_table(document)
    defaults = _Product({"seeds": DEFAULT_SEEDS}).merge(defaults)
    products = []
    for table in tables:
        overrides, quick_overrides = _parse_table(table)
        product = defaults.merge(overrides)
        products.append(product.merge(quick_defaults).merge(quick_overrides) if quick else product)
    run_count = sum(math.prod(map(len, product.axes.values())) for product in products)
    if run_count > MAX_RUNS:
        raise UsageError(f"the study has {run_count:,} runs, and the maximum is {MAX_RUNS:,}.")
    return products


def _parse_table(table: dict[str, Any]) -> tuple[_Product, _Product]:
    """Validate `table`, and return it and its `quick` subtable as products."""
    quick_table = table.get("quick", {})
    if not isinstance(quick_table, dict):
        raise UsageError("quick must be a table of settings, as in: quick.steps = 10_000")
    valid_keys = {*AXIS_KEYS, "name", "quick", *get_all_settings()} - {"seed"}
    axes = {}
    name = None
    for raw_key, value in table.items():
        key = raw_key.replace("-", "_")
        if key not in valid_keys:
            raise make_unknown_name_error("key", raw_key, valid_keys)
        if key == "name":
            name = _validate_text(key, value)
        elif key != "quick":
            axes[key] = value if isinstance(value, list) else [value]
            _validate_axis(key, axes[key])
    quick_product = _parse_table(quick_table)[0] if quick_table else _Product()
    return _Product(axes, name), quick_product


def _validate_axis(key: str, values: Sequence[object]) -> None:
    if not values:
        raise UsageError(f"{key} is empty.")
    seen = set()
    for value in values:
        canonical_value = re.sub(r"\.0$", "", repr(value))  # 3 and 3.0 are the same setting.
        if canonical_value in seen:
            raise UsageError(f"{key} has {value!r} twice. A duplicate run is not an independent sample.")
        seen.add(canonical_value)


def _validate_text(key: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise UsageError(f"{key} must be a non-empty string in quotes, not {value!r}.")
    return value


def _make_groups(products: Sequence[_Product]) -> list[PlannedGroup]:
    """Group the runs of `products` by their settings. A run that is in several products is planned once."""
    groups: dict[str, PlannedGroup] = {}
    planned_runs: set[tuple[str, int]] = set()
    hashes_by_inputs: dict[str, InputHashes] = {}
    unused_keys = {key for product in products for key in product.axes if key not in AXIS_KEYS}
    for product in products:
        for settings in _expand_product(product):
            config = resolve_with_shared_learner(settings)
            inputs = select_inputs(config.to_dict())
            if (inputs_key := repr(inputs)) not in hashes_by_inputs:
                hashes_by_inputs[inputs_key] = hash_inputs(inputs)
            input_hashes = hashes_by_inputs[inputs_key]
            identity = _identify_by_content(config.without_seed(), input_hashes)
            group_key = json.dumps(identity, sort_keys=True)
            group = groups.setdefault(
                group_key,
                PlannedGroup(product.name, frozenset(settings) - {"seed"}, input_hashes),
            )
            if (group_key, config.training.seed) not in planned_runs:
                planned_runs.add((group_key, config.training.seed))
                # Only explicit settings name a run, so that its name is stable when the study grows.
                digest = hash_settings(identity, settings.keys() - {"seed"} | {"inputs"})
                group.runs[f"{config.directory_prefix}-{digest}-{config.training.seed}"] = config
            unused_keys.difference_update(settings)
    if unused_keys:
        raise UsageError(f"no task or method of the study has the setting {min(unused_keys)!r}.")
    return list(groups.values())


def _expand_product(product: _Product) -> Iterator[SettingValues]:
    """Yield the settings of each run. A setting applies only to the tasks and methods that declare it."""
    axes = product.axes
    for key in ("methods", "tasks"):
        if key not in axes:
            raise UsageError(f'{key} is missing. List them, as in: {key} = ["...", "..."]')
    for task, method in itertools.product(axes["tasks"], axes["methods"]):
        names = sorted(axes.keys() & get_setting_names(task, method))
        for *values, seed in itertools.product(*(axes[name] for name in names), axes["seeds"]):
            yield {"task": task, "method": method, "seed": seed} | dict(zip(names, values, strict=True))


def _identify_by_content(config: RunConfig, input_hashes: InputHashes) -> SettingValues:
    """Return the settings of `config`, with `input_hashes` in place of the directories of its inputs."""
    settings = config.to_dict()
    return shorten_paths(settings) | {"inputs": input_hashes} if input_hashes else settings
