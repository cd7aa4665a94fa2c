"""Clinical risk models from a hospital extract's diagnosis and medication codes.

    run = mehpan_ray.run_sweep(data="my_extract")
    mehpan_ray.load_results(run).summary
    mehpan_ray.predict_risk(run, "new_patients").patients

Each public name's module is imported on first access.
"""

from importlib import import_module
from typing import Any

_MODULES_BY_NAME = {
    "prepare_extract": "prepare",
    "run_sweep": "tuning.run",
    "load_results": "evaluation.results",
    "load_optuna_study": "tuning.optuna_study",
    "predict_risk": "inference.scoring",
    "validate_run": "inference.external",
    "from_sklearn": "models.adapters.scikit_learn",
    "from_torch": "models.adapters.pytorch",
    "check_model_spec": "models.contract",
    "ModelSpec": "models.spec",
    "Parameter": "models.spec",
    "FitInputs": "training.fit_inputs",
    "TrainOutput": "training.fit_inputs",
    "Scores": "training.fit_inputs",
    "SavedScorer": "training.fit_inputs",
    "Schema": "data.schema",
    "UserError": "errors",
}
__all__ = list(_MODULES_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
