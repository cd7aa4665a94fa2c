"""The comparators' declarations."""

import hashlib
import re
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from mehpan_ray.data.schema import AGE, DIAGNOSES, MEASUREMENTS, MEDICATIONS, SCORE_PREFIX, SEX, Schema
from mehpan_ray.errors import UserError
from mehpan_ray.models.spec import LazyFunction, LinearCost, LinearMemory, ModelSpec, Parameter

if TYPE_CHECKING:
    from mehpan_ray.data.packed import Histories

_SCORE_MODEL_PREFIX = "score_"
_MAX_SLUG_LENGTH = 48


def _define_comparator(design: str) -> dict[str, Any]:
    """Return the fields that follow from `design`, the `module:Class` of a `Design` in this package."""
    reference = f"{__package__}.{design}"
    return {
        "fit": LazyFunction(f"{reference}.fit_model"),
        "load": LazyFunction(f"{reference}.load_model"),
        "find_missing_data": LazyFunction(f"{reference}.find_missing_data"),
        "estimate_seconds": LinearCost(0.05),
        "estimate_bytes": LinearMemory(bytes_per_event=10, bytes_per_patient=500),
    }


SPECS = (
    ModelSpec(
        name="age_sex",
        title="Age and sex",
        description="logistic regression on a linear spline of age, sex and their interaction",
        color="#5b6770",
        inputs=(AGE,),
        optional_inputs=(SEX,),
        reference_role="demographics",
        complexity_rank=2,
        **_define_comparator("age_sex:AgeSexDesign"),
    ),
    ModelSpec(
        name="prevent",
        title="PREVENT",
        description="the American Heart Association's ten-year PREVENT base equations (Khan et al., 2024), "
        "recalibrated, with missing measurements at the training median and unrecorded conditions and drugs as absent",
        color="#7a3b69",
        parameters={"prevent_equation": Parameter("total_cvd", choices=("total_cvd", "ascvd", "heart_failure"))},
        inputs=(DIAGNOSES.name, MEDICATIONS.name, MEASUREMENTS.name, AGE, SEX),
        complexity_rank=4,
        **_define_comparator("prevent:PreventDesign"),
    ),
)


def _get_score_model_name(feature_name: str) -> str:
    """`score:CHA2DS2-VASc` gives `score_cha2ds2_vasc`. A name that loses letters gains a hash."""
    name = feature_name.removeprefix(SCORE_PREFIX).lower()
    words = re.findall(r"[a-z0-9]+", name)
    slug = "_".join(words)
    if not words or not name.isascii() or len(slug) > _MAX_SLUG_LENGTH:
        slug = f"{slug[:_MAX_SLUG_LENGTH]}_{hashlib.sha256(name.encode()).hexdigest()[:6]}".lstrip("_")
    return _SCORE_MODEL_PREFIX + slug


def _list_scores(schema: Schema) -> dict[str, str]:
    """Return the static feature of each of the study's `baseline_scores`, by the name of its model."""
    features: dict[str, str] = {}
    for feature in schema.static_features:
        if feature.startswith(SCORE_PREFIX):
            name = _get_score_model_name(feature)
            if features.setdefault(name, feature) != feature:
                first, second = (text.removeprefix(SCORE_PREFIX) for text in (features[name], feature))
                raise UserError(f"baseline_scores {first!r} and {second!r} would both be the model {name}. Rename one.")
    return features


@dataclass(frozen=True, kw_only=True, eq=False)
class _ScoreSpec(ModelSpec):
    """A model's name does not keep the spelling of its score, which the schema therefore supplies."""

    def get_input_names(self, schema: Schema) -> tuple[str, ...]:
        return (_list_scores(schema).get(self.name, SCORE_PREFIX + self.title),)

    def describe_unavailability(self, histories: "Histories", schema: Schema) -> str | None:
        if self.name not in _list_scores(schema):
            return f"{self.name} needs the score {self.title!r} among the study file's baseline_scores."
        return super().describe_unavailability(histories, schema)

    def to_metadata(self, schema: Schema | None = None) -> dict[str, Any]:
        score = self.title if schema is None else self.get_input_names(schema)[0].removeprefix(SCORE_PREFIX)
        labels = {"title": f"Existing score: {score}", "description": f"the existing score {score}, recalibrated"}
        return super().to_metadata(schema) | labels


@cache
def find_score_spec(name: str) -> ModelSpec | None:
    """Return the model `score_NAME`, or None if `name` has another form."""
    if not re.fullmatch(rf"{_SCORE_MODEL_PREFIX}\w+", name):
        return None
    title = name.removeprefix(_SCORE_MODEL_PREFIX)
    return _ScoreSpec(name=name, title=title, complexity_rank=3, **_define_comparator("existing_score:ScoreDesign"))


def list_score_specs(schema: Schema) -> list[ModelSpec]:
    return [spec for name in _list_scores(schema) if (spec := find_score_spec(name))]
