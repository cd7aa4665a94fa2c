"""Parameters that are common to several models."""

from mehpan_ray.errors import UserError
from mehpan_ray.models.spec import Parameter, ParameterValue

AUTO = "auto"


def define_auto_parameter(low: float, high: float) -> Parameter:
    """Return a parameter that a fit chooses from the data, unless it is given a number of the type of `low`."""

    def convert_value(value: ParameterValue) -> ParameterValue:
        try:
            return value if value == AUTO else Parameter(low, low, high).validate_value(f"Unless {AUTO}, it", value)
        except UserError as error:
            raise ValueError(str(error)) from None

    return Parameter(AUTO, low, high, convert=convert_value)


VOCABULARY_PARAMETERS = {"min_code_patients": Parameter(1, 1, 100_000)}
COUNT_PARAMETERS = {**VOCABULARY_PARAMETERS, "timed_counts": Parameter(1, 0, 1)}
NETWORK_PARAMETERS = {
    "binary_weight": Parameter(1.0, 1e-6, 1e3),
    "multiclass_weight": Parameter(1.0, 0, 1e3),
    "learning_rate": Parameter(3e-3, 1e-8, 1e3),
    "weight_decay": Parameter(0.05, 0, 1e3),
    "code_penalty": Parameter(0.035, 0, 1e3),
    "batch_size": Parameter(128, 1, 8192),
    "max_epochs": Parameter(30, 1, 10_000),
    "patience": Parameter(3, 1, 10_000),
    "onset_weight": Parameter(0.0, 0, 1e3),
}
BOOSTING_PARAMETERS = {
    "boost_rate": define_auto_parameter(1e-4, 1),
    "boost_leaves": define_auto_parameter(2, 4096),
    "boost_min_leaf": Parameter(20, 1, 10_000),
    "boost_feature_share": Parameter(0.3, 1e-3, 1),
    "boost_l2": Parameter(50.0, 0, 1e6),
}
