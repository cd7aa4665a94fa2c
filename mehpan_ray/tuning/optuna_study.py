"""A finished search as an in-memory Optuna study, built from the results files alone."""

import json
from pathlib import Path
from typing import Any

import optuna
import pandas as pd
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import TrialState

from mehpan_ray.data.cohort.splits import FINAL, POOL
from mehpan_ray.errors import UserError
from mehpan_ray.evaluation.results import load_results
from mehpan_ray.run_layout import get_table_name
from mehpan_ray.tuning.search import build_distribution
from mehpan_ray.tuning.space import Range, parse_stored_parameters, select_searched

_STATES = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED}


def load_optuna_study(run: str | Path, model: str | None = None, *, search: str | None = None) -> optuna.Study:
    """Return the trials of `model`, by default the recommended one, for Optuna's plots and importances.

    `search` is a value of the column `search` of trials.parquet; by default the search of the saved model.
    A trial's intermediate values are the learning curve of its first inner fold. Without a search the study is empty.
    """
    results = load_results(run)
    model = model or results.reference
    if model not in (spaces := results.run["settings"].get("space", {})):
        raise UserError(f"{run} is no sweep of the model {model!r}. It searched: {', '.join(spaces) or 'none'}.")
    trials = results.trials[results.trials["model"] == model]
    searches = trials["search"].unique().tolist()
    if search and search not in searches:
        raise UserError(f"{run} has no search {search!r} of {model}. It has: {', '.join(searches) or 'none'}.")
    search = search or (FINAL if FINAL in searches else POOL)
    curves: dict[int, dict[int, float]] = {}
    if results.files.has_file(get_table_name("curves")):
        rows = results.curves.query("model == @model and part == @search and inner_fold == 0").groupby("trial")
        curves = {int(trial): curve.set_index("epoch")["loss"].to_dict() for trial, curve in rows}
    searched = select_searched(parse_stored_parameters(spaces[model]))
    study = optuna.create_study(study_name=f"{model}.{search}", direction="minimize")
    study.add_trials(
        _build_trial(row, searched, curves.get(row["trial"], {}))
        for row in trials[trials["search"] == search].sort_values("trial").to_dict("records")
    )
    return study


def _build_trial(
    row: dict[str, Any], searched: dict[str, Range | list[Any]], curve: dict[int, float]
) -> optuna.trial.FrozenTrial:
    parameters: dict[str, Any] = {}
    distributions: dict[str, BaseDistribution] = {}
    for name, values in searched.items():
        cell: Any = row.get(f"{name}_parameter", row.get(name))
        if pd.isna(cell):  # the trial predates the parameter
            continue
        if isinstance(values, Range):
            parameters[name] = int(float(cell)) if values.is_integer else float(cell)
            distributions[name] = build_distribution(values)
        else:
            parameters[name] = next(value for value in values if cell in (value, json.dumps(value)))
            distributions[name] = CategoricalDistribution(values)
    state = _STATES.get(row["state"], TrialState.FAIL)
    return optuna.trial.create_trial(
        state=state,
        value=None if state == TrialState.FAIL else row["score"],
        params=parameters,
        distributions=distributions,
        intermediate_values=curve,
        user_attrs={name: row[name] for name in ("seed", "seconds", "cause")},
    )
