"""What the report reads of a run's saved models. It parses their JSON files, and loads no model."""

import json
from collections.abc import Callable
from typing import Any

import pandas as pd

from mehpan_ray import run_layout
from mehpan_ray.errors import DamagedFileError
from mehpan_ray.evaluation.results import Results

_TERM_TYPES = {"input": str, "code": str, "definition": str}
_TERM_NUMBERS = ["coefficient", "patient_count", "standard_deviation"]


def count_candidate_predictors(results: Results, model: str) -> int | None:
    """Return the number of codes and static features that the saved model knows, or None if it was not saved.

    This is a lower limit of its parameters: a model may derive several from one code.
    """
    feature_count = len(set(results.get_model_metadata(model)["inputs"]) & set(results.schema.static_features))
    return _parse_model_file(
        results, model, run_layout.MODEL_JSON, lambda content: feature_count + sum(map(len, content["codes"]))
    )


def read_equation(results: Results, model: str) -> tuple[float, pd.DataFrame] | None:
    """Return the intercept and a row for each `Term`, or None if the saved model has no equation."""

    def parse_equation(content: dict[str, Any]) -> tuple[float, pd.DataFrame]:
        terms = pd.DataFrame(content["terms"], columns=[*_TERM_TYPES, *_TERM_NUMBERS])
        return float(content["intercept"]), terms.astype(_TERM_TYPES | dict.fromkeys(_TERM_NUMBERS, float))

    return _parse_model_file(results, model, run_layout.EQUATION_JSON, parse_equation)


def _parse_model_file[Parsed](
    results: Results, model: str, file_name: str, parse: Callable[[Any], Parsed]
) -> Parsed | None:
    name = f"{run_layout.get_model_directory(model)}/{file_name}"
    if not results.files.has_file(name):
        return None
    try:
        return parse(json.loads(results.files.read_bytes(name)))
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedFileError(results.directory / name) from error
