from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from benchmarks.runs import fit_final_model, save_model, write_run
from mehpan_ray.data.packed import Cohort
from mehpan_ray.data.simulator.generate import simulate
from mehpan_ray.data.simulator.tables import write_tables
from mehpan_ray.models.predictor import Predictor


class SavedRun(NamedTuple):
    directory: Path
    study_file: Path
    cohort: Cohort
    predictors: dict[str, Predictor]
    index_date: str  # of every patient


@pytest.fixture(scope="session")
def saved_run(tmp_path_factory):
    """A run with two saved models, and the extract that they were fitted on."""
    directory = tmp_path_factory.mktemp("run")
    simulation = simulate(4000)
    index_date = np.datetime64("2015-06-01")
    birth_date = simulation.birth_date + (index_date - simulation.index_date)
    simulation = replace(simulation, index_date=np.full(4000, index_date), birth_date=birth_date)
    cohort = simulation.cohort()
    write_run(directory, simulation, splits=2, noise={"r_mehpan": 1, "logistic": 1})
    predictors = {
        "r_mehpan": fit_final_model(cohort, "r_mehpan", embedding_size=16, gru_width=8, max_epochs=6, onset_weight=0.5),
        "logistic": fit_final_model(cohort, "logistic"),
    }
    for predictor in predictors.values():
        save_model(directory, predictor, cohort)
    study_file = write_tables(simulation, tmp_path_factory.mktemp("extract"))
    return SavedRun(directory, study_file, cohort, predictors, str(index_date))
