"""`from_sklearn`: a `ModelSpec` for any scikit-learn classifier or pipeline. Importing this module is cheap."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from mehpan_ray.data.schema import PAPER_TABLES, PROCEDURES
from mehpan_ray.errors import UserError
from mehpan_ray.models.parameters import COUNT_PARAMETERS
from mehpan_ray.models.spec import (
    LazyFunction,
    LinearMemory,
    ModelSpec,
    Parameter,
    ParameterValue,
    is_parameter_value,
)

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

_FIT_MODULE = "mehpan_ray.models.adapters.scikit_learn_fit"
# The fit sets these: its seed, one thread, and no cache (which would pickle patient data).
MANAGED_PARAMETERS = "random_state", "n_jobs", "memory"
_SPARSE_MEMORY = LinearMemory(bytes_per_event=80, fixed_bytes=100e6)
_DENSE_MEMORY = replace(_SPARSE_MEMORY, bytes_per_patient=300e3)  # three float32 copies of 25,000 features


@dataclass(frozen=True, kw_only=True, eq=False)
class EstimatorTemplate:
    """The user's unfitted estimator, which each fit clones."""

    name: str
    estimator: "BaseEstimator"
    parameters: dict[str, Parameter]  # those of the estimator
    is_dense: bool
    trusted_types: tuple[type, ...]


def from_sklearn(
    estimator: "BaseEstimator",
    *,
    name: str,
    title: str | None = None,
    revision: int = 1,
    inputs: tuple[str, ...] | None = None,
    dense: bool | None = None,
    trusted_types: tuple[type, ...] = (),
) -> ModelSpec:
    """Return a model that fits `estimator` to the features that the shipped baselines use.

        # mine.py
        from mehpan_ray import from_sklearn
        from sklearn.ensemble import ExtraTreesClassifier
        TREES = from_sklearn(ExtraTreesClassifier(n_estimators=200), name="extra_trees")

        # space.yaml
        models: ["mine.py:TREES"]
        parameters: {min_samples_leaf: [3, 10, 30], criterion: [gini, entropy]}

    A space can set `timed_counts`, `min_code_patients` and each parameter of `estimator` whose value is a number, a
    word, a boolean or None (`step__name` in a pipeline), except `random_state`, `n_jobs` and `memory`.

    The censoring weights are passed as `sample_weight`, or applied by repeating rows if `fit` does not accept it.
    Scores come from `predict_proba`, or else from `decision_function` with Platt scaling.

    Args:
        revision: increment it when `estimator` changes; models that were saved at another revision are then refused.
        inputs: the tables and static features to read; by default, all of the study's. Age, sex and measurements are
            standard scores, so an estimator whose tags exclude negative values reads only codes by default.
        dense: whether to pass a dense matrix; by default, only if the estimator's tags exclude sparse input.
        trusted_types: classes that loading may construct, in addition to those of scikit-learn and of the packages
            that `estimator` is made of. The fitted estimator is saved with skops, and is never pickled.
    """
    from sklearn.base import clone
    from sklearn.pipeline import Pipeline
    from sklearn.utils import get_tags

    _validate_estimator(estimator)
    estimator = clone(estimator)
    first_step = estimator[0] if isinstance(estimator, Pipeline) else estimator
    reads_codes_only = (
        inputs is None and hasattr(first_step, "__sklearn_tags__") and get_tags(first_step).input_tags.positive_only
    )
    template = EstimatorTemplate(
        name=name,
        estimator=estimator,
        parameters=_collect_parameters(estimator),
        is_dense=not get_tags(estimator).input_tags.sparse if dense is None else dense,
        trusted_types=tuple(trusted_types),
    )
    return ModelSpec(
        name=name,
        title=title or name,
        description=f"{title or name} (a user-supplied {type(estimator).__name__})",
        revision=revision,
        inputs=tuple(table.name for table in PAPER_TABLES) if reads_codes_only else inputs,
        optional_inputs=(PROCEDURES.name,) if reads_codes_only else (),
        parameters=template.parameters | COUNT_PARAMETERS,
        fit=partial(LazyFunction(f"{_FIT_MODULE}:fit_template"), template),
        load=partial(LazyFunction(f"{_FIT_MODULE}:load_template"), template),
        estimate_bytes=_DENSE_MEMORY if template.is_dense else _SPARSE_MEMORY,
    )


def _validate_estimator(estimator: Any) -> None:
    from sklearn.base import is_classifier

    if isinstance(estimator, type):
        raise UserError(f"from_sklearn needs an instance, such as {estimator.__name__}(); got the class.")
    type_name = type(estimator).__name__
    if not hasattr(estimator, "__sklearn_tags__") or not is_classifier(estimator):
        raise UserError(f"from_sklearn needs a classifier, or a pipeline that ends in one; got {type_name}.")
    for component in (estimator, *estimator.get_params().values()):
        if message := _find_constraint_violation(component):
            raise UserError(message)


def _find_constraint_violation(estimator: object) -> str | None:
    """Return scikit-learn's message about an invalid parameter. Its public API checks them only during `fit`."""
    if isinstance(estimator, type) or not hasattr(estimator, "_parameter_constraints"):
        return None
    try:
        getattr(estimator, "_validate_params", lambda: None)()
    except ValueError as error:
        return str(error)
    return None


def _collect_parameters(estimator: "BaseEstimator") -> dict[str, Parameter]:
    import numpy as np

    values = estimator.get_params()
    parameters = {}
    for path, value in values.items():
        owner_path, _, name = path.rpartition("__")
        default = value.item() if isinstance(value, np.generic) else value
        if is_parameter_value(default) and name not in MANAGED_PARAMETERS and path not in COUNT_PARAMETERS:
            owner = values[owner_path] if owner_path else estimator
            parameters[path] = Parameter(default, convert=partial(_convert_value, owner, name, default))
    return parameters


def _convert_value(owner: "BaseEstimator", name: str, default: ParameterValue, value: ParameterValue) -> ParameterValue:
    """Return `value`, as an int or a float according to the parameter's constraints. Raises ValueError if invalid."""

    def find_violation(candidate: ParameterValue) -> str | None:
        modified = copy.copy(owner)
        setattr(modified, name, candidate)
        return _find_constraint_violation(modified)

    if type(value) is type(default) and value == default:
        return value
    is_constrained = name in getattr(owner, "_parameter_constraints", {})
    if type(value) is int and (type(default) is float or (is_constrained and isinstance(default, str | None))):
        # In parameters such as max_features, an int is a count and a float is a fraction, so 2 is valid but 2.0 is not.
        int_is_count = find_violation(2) is None and find_violation(2.0) is not None
        value = value if int_is_count else float(value)
    message = find_violation(value)
    if message is None:
        return value
    if isinstance(value, float) and value.is_integer() and find_violation(int(value)) is None:
        return int(value)
    raise ValueError(message)
