"""The baselines: classifiers on code counts."""

from typing import Any

from mehpan_ray.data.schema import DIAGNOSES, MEASUREMENTS, MEDICATIONS, PROCEDURES
from mehpan_ray.models.parameters import (
    AUTO,
    BOOSTING_PARAMETERS,
    COUNT_PARAMETERS,
    VOCABULARY_PARAMETERS,
    define_auto_parameter,
)
from mehpan_ray.models.spec import (
    LazyFunction,
    LinearCost,
    LinearMemory,
    ModelSpec,
    Parameter,
    ParameterValues,
    build_published_scores,
)

LANDMARK_COUNT = 640  # with more training patients, the kernel is approximated by Nystroem features
_PAPER_INPUTS = DIAGNOSES.name, MEDICATIONS.name
_PLAIN_BYTES_PER_EVENT = 20
_TIMED_MEMORY = LinearMemory(bytes_per_event=55, bytes_per_patient=800, fixed_bytes=40e6)


def _define_baseline(count_model: str, **fields: Any) -> ModelSpec:
    """`count_model` is the name of a `CountModel` in fit.py."""
    reference = f"mehpan_ray.models.baselines.fit:{count_model}"
    return ModelSpec(
        fit=LazyFunction(f"{reference}.fit"),
        load=LazyFunction(f"{reference}.load"),
        is_cross_fitted=True,
        has_compiled_kernels=True,
        **fields,
    )


def _estimate_forest_bytes(parameters: ParameterValues, event_count: float, patient_count: float) -> float:
    min_leaf = 10 if parameters["forest_min_leaf"] == AUTO else parameters["forest_min_leaf"]
    node_count = parameters["forest_trees"] * min(patient_count / 2, 15_000) / min_leaf
    bytes_per_node = 150  # scikit-learn's tree, and its copy in a `Forest`
    return _PLAIN_BYTES_PER_EVENT * event_count + bytes_per_node * node_count


SPECS = (
    _define_baseline(
        "SVM",
        name="svm",
        revision=3,
        title="SVM",
        description="a kernel SVM",
        color="#cc79a7",
        complexity_rank=30,
        parameters={
            **VOCABULARY_PARAMETERS,
            "svm_c": Parameter(1.0, 1e-6, 1e6),
            "svm_gamma": Parameter(0.5, 1e-6, 1e6),
        },
        inputs=_PAPER_INPUTS,
        estimate_seconds=LinearCost(0.7),
        estimate_bytes=LinearMemory(bytes_per_event=15, bytes_per_patient=2 * LANDMARK_COUNT, fixed_bytes=70e6),
        published_scores=build_published_scores(1.00000, 0.02212, 0.04328, 0.51106, 78.02172),
    ),
    _define_baseline(
        "RANDOM_FOREST",
        name="random_forest",
        revision=2,
        title="Random forest",
        description="a random forest",
        color="#8c6d31",
        complexity_rank=25,
        parameters={
            **VOCABULARY_PARAMETERS,
            "forest_trees": Parameter(100, 1, 10_000),
            "forest_min_leaf": define_auto_parameter(1, 10_000),
        },
        inputs=_PAPER_INPUTS,
        estimate_seconds=LinearCost(1.0),
        estimate_bytes=_estimate_forest_bytes,
        published_scores=build_published_scores(0.86850, 0.43689, 0.58130, 0.71051, 0.09290),
    ),
    _define_baseline(
        "LOGISTIC",
        name="logistic",
        revision=2,
        title="Logistic regression",
        description="logistic regression",
        color="#e69f00",
        complexity_rank=10,
        parameters={
            **COUNT_PARAMETERS,
            "logistic_c": define_auto_parameter(1e-8, 1e6),
            "logistic_lasso": define_auto_parameter(0, 1),
        },
        estimate_seconds=LinearCost(1.8),
        estimate_bytes=_TIMED_MEMORY,
    ),
    _define_baseline(
        "LIGHTGBM",
        name="lightgbm",
        revision=2,
        title="LightGBM",
        description="boosted trees (LightGBM)",
        color="#d1492e",
        complexity_rank=20,
        parameters={**COUNT_PARAMETERS, **BOOSTING_PARAMETERS},
        estimate_seconds=LinearCost(3.0),
        estimate_bytes=_TIMED_MEMORY,
    ),
    _define_baseline(
        "RECORD_LENGTH",
        name="record_length",
        revision=2,
        title="Record length",
        description="a control that sees only the size and span of the record",
        color="#8a949e",
        estimate_seconds=LinearCost(0.05),
        estimate_bytes=LinearMemory(bytes_per_event=15, bytes_per_patient=800),
        inputs=_PAPER_INPUTS,
        optional_inputs=(PROCEDURES.name, MEASUREMENTS.name),
        is_control=True,
        reference_role="record_size",
        complexity_rank=1,
    ),
)
