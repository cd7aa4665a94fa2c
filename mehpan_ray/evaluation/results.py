"""A finished run, read back from its output directory."""

import io
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from mehpan_ray import run_layout
from mehpan_ray.arguments import require_paths
from mehpan_ray.data.codes.shipped_sets import DEFAULT_OUTCOMES
from mehpan_ray.data.schema import Schema
from mehpan_ray.errors import DamagedFileError, UserError
from mehpan_ray.manifest import StoredFiles
from mehpan_ray.models.registry import SHIPPED_SPECS, get_model_spec
from mehpan_ray.models.spec import ModelSpec
from mehpan_ray.operating_point import OperatingPoint

FORMAT_VERSION = 3  # version 1 had no manifest and no masked tables, and version 2 no threshold tables
MIN_TEST_CLASS_COUNT = 100  # and as many controls, in a test set


def read_parquet(files: StoredFiles, name: str) -> pd.DataFrame:
    data = files.read_bytes(name)
    try:
        return pd.read_parquet(io.BytesIO(data))
    except (OSError, ValueError) as error:
        raise DamagedFileError(files.root / name) from error


def _define_table(name: str) -> "cached_property[pd.DataFrame]":
    def read_table(results: "Results") -> pd.DataFrame:
        exact_name = f"{run_layout.PRIVATE_DIRECTORY}/{name}"
        return read_parquet(results.files, exact_name if results.files.has_file(exact_name) else name)

    return cached_property(read_table)


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """Each table is read and verified on first use, from its exact copy under private/ if there is one."""

    files: StoredFiles
    run: dict[str, Any]

    summary = _define_table("summary.parquet")
    splits = _define_table("splits.parquet")
    differences = _define_table("differences.parquet")
    trials = _define_table("trials.parquet")
    curves = _define_table("curves.parquet")
    flow = _define_table("flow.parquet")
    accounting = _define_table("accounting.parquet")
    codes = _define_table("codes.parquet")
    operating_metrics = _define_table(run_layout.OPERATING_METRICS_TABLE)
    cohort = _define_table(run_layout.COHORT_TABLE)
    assignments = _define_table(run_layout.ASSIGNMENTS_TABLE)
    predictions = _define_table(run_layout.PREDICTIONS_TABLE)
    threshold_tables = _define_table(run_layout.THRESHOLDS_TABLE)

    @property
    def directory(self) -> Path:
        return self.files.root

    def __repr__(self) -> str:
        return f"Results({str(self.directory)!r}, {', '.join([*self.marks, *self.models])})"

    @cached_property
    def schema(self) -> Schema:
        if "schema" in self.run:
            return Schema.from_json(self.run["schema"])
        return Schema(outcomes=DEFAULT_OUTCOMES, horizon_days=self.run["cohort"]["horizon_days"])

    def get_model_metadata(self, model: str) -> dict[str, Any]:
        """Return `ModelSpec.to_metadata(schema)` as the run stored it, with defaults for fields that it predates.

        A run that stored none has shipped models only.
        """
        stored = self.run["models"][model] if "models" in self.run else get_model_spec(model).to_metadata()
        spec = SHIPPED_SPECS.get(model, ModelSpec)
        defaults = {"reference_role": spec.reference_role, "complexity_rank": spec.complexity_rank}
        return defaults | {"inputs": list(self.schema.table_names)} | stored

    @cached_property
    def verdict(self) -> dict[str, Any]:
        """The fields of `Verdict`, as the latest report stored them."""
        return json.loads(self.files.read_bytes(run_layout.VERDICT_JSON))

    @cached_property
    def empty_tables(self) -> list[str]:
        return [name for name in self.schema.table_names if not self.cohort[name].any()]

    @property
    def is_external(self) -> bool:
        return self.run["settings"]["validation"] == "external"

    def get_title(self, model: str) -> str:
        return self.get_model_metadata(model)["title"]

    @property
    def has_default_outcomes(self) -> bool:
        return self.schema.outcomes == DEFAULT_OUTCOMES

    @property
    def models(self) -> list[str]:
        return self.summary["model"].tolist()

    @property
    def reference(self) -> str:
        """The model that the others are compared with: the recommended one, unless it finished no split."""
        recommended = self.run.get("recommended_model")
        return recommended if recommended in self.models else self.models[0]

    @property
    def operating_point(self) -> OperatingPoint | None:
        """The one that the run's command named."""
        return OperatingPoint.from_json(self.run.get("operating_point"))

    @property
    def marks(self) -> list[str]:
        return list_marks(self.run)


def list_marks(run: dict[str, Any]) -> list[str]:
    """Return the words that must accompany the results of `run` wherever they are shown."""
    cohort = run["cohort"]
    flags = {
        "simulated": cohort["simulated"],
        "retrospective": cohort["retrospective"],
        "incomplete": not run["complete"],
    }
    marks = [mark for mark, is_set in flags.items() if is_set]
    return marks + [f"no {outcome} cases" for outcome in cohort.get("empty_outcomes", [])]


def load_results(folder: str | Path) -> Results:
    require_paths(run=folder)
    return read_results(StoredFiles(Path(folder)))


def read_results(files: StoredFiles) -> Results:
    path = files.root / run_layout.RUN_JSON
    if not files.has_file(run_layout.RUN_JSON):
        raise UserError(f"{files.root} has no run.json. Give the --out directory of a sweep that has finished.")
    try:
        run = json.loads(files.read_bytes(run_layout.RUN_JSON))
        version = int(run["format_version"])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedFileError(path) from error
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade it.")
    return Results(files, run)
