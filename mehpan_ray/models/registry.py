"""The shipped models, by name."""

from collections.abc import Mapping

from mehpan_ray.data.schema import Schema
from mehpan_ray.errors import UserError
from mehpan_ray.models.baselines.spec import SPECS as BASELINE_SPECS
from mehpan_ray.models.comparators.spec import SPECS as COMPARATOR_SPECS
from mehpan_ray.models.comparators.spec import find_score_spec, list_score_specs
from mehpan_ray.models.mehpan.spec import SPECS as MEHPAN_SPECS
from mehpan_ray.models.plus.spec import SPECS as PLUS_SPECS
from mehpan_ray.models.spec import ModelSpec

SHIPPED_SPECS = {spec.name: spec for spec in (*MEHPAN_SPECS, *PLUS_SPECS, *BASELINE_SPECS, *COMPARATOR_SPECS)}
DEFAULT_SPACE = "r_mehpan"


def get_study_specs(schema: Schema) -> dict[str, ModelSpec]:
    """Return the models that a study itself defines, one for each of its `baseline_scores`. They join every sweep."""
    return {spec.name: spec for spec in list_score_specs(schema)}


def get_shipped_specs(schema: Schema) -> dict[str, ModelSpec]:
    """Return the models that load without a plugin, in a study with `schema`."""
    return SHIPPED_SPECS | get_study_specs(schema)


def get_model_spec(name: str, plugin_specs: Mapping[str, ModelSpec] | None = None) -> ModelSpec:
    specs = {**SHIPPED_SPECS, **(plugin_specs or {})}
    if not (spec := specs.get(name) or find_score_spec(name)):
        raise UserError(f"There is no model {name!r}. The models are {', '.join(specs)}.")
    return spec
