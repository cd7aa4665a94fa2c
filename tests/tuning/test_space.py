import re
from dataclasses import replace

import pandas as pd
import pytest
from optuna.distributions import CategoricalDistribution, IntDistribution

from mehpan_ray.errors import UserError
from mehpan_ray.models.registry import SHIPPED_SPECS
from mehpan_ray.tuning.export import TRIAL_COLUMNS, build_trial_table
from mehpan_ray.tuning.search import Search
from mehpan_ray.tuning.space import Range, load_space
from tests.tuning.fakes import build_job_runner, build_schedule, run_schedule

PLUGIN_SOURCE = """
from mehpan_ray import ModelSpec, Parameter
PARAMETERS = {
    "criterion": Parameter("gini", choices=("gini", "entropy", "1")),
    "bootstrap": Parameter(False),
    "max_features": Parameter("sqrt", convert=lambda value: value),
    "max_depth": Parameter(None, convert=lambda value: value),
    "epochs": Parameter(3, 1, 9),
}
WORDS = ModelSpec(name="words", title="Words", fit=print, load=print, parameters=PARAMETERS)
"""
WORDS_MODEL = "models: words.py:WORDS\n"


def load_space_text(directory, text):
    (directory / "words.py").write_text(PLUGIN_SOURCE)
    (directory / "space.yaml").write_text(text)
    return load_space(directory / "space.yaml")


def test_shipped_spaces_list_their_models():
    spaces = {name: load_space(name) for name in ("r_mehpan", "c_mehpan", "paper", "all")}
    assert [len(space.models) for space in spaces.values()] == [1, 3, 6, len(SHIPPED_SPECS)]
    searched = spaces["r_mehpan"].models["r_mehpan"].searched
    assert {"embedding_size", "gru_width", "binary_weight", "multiclass_weight"} <= searched.keys()


def test_load_space_parses_common_number_formats(tmp_path):
    text = """
        models: [r_mehpan, logistic]
        parameters:
          learning_rate: {low: 1e-2, high: 1E-1, log: yes}
          embedding_size: [128, "96", 96.0]
          batch_size: 064
          logistic_c: [2]
    """
    network, logistic = load_space_text(tmp_path, text).models.values()
    assert network.searched == {"embedding_size": [96, 128], "learning_rate": Range(low=0.01, high=0.1, log=True)}
    assert network.initial_parameters.items() >= {"embedding_size": 96, "learning_rate": 0.01, "batch_size": 64}.items()
    assert not logistic.searched
    assert logistic.constants["logistic_c"] == 2
    assert "batch_size" not in logistic.constants


def test_search_draws_words_booleans_and_null_with_their_types(tmp_path):
    parameters = """parameters:
        criterion: [gini, entropy, 1]
        bootstrap: [true, False]
        max_features: [sqrt, 1, 1.0, true, null]
        max_depth: {low: 2, high: 4}
    """
    space = load_space_text(tmp_path, WORDS_MODEL + parameters).models["words"]
    assert space.initial_parameters == space.default_values | {"max_depth": 3}

    def run_search(max_job_count):
        schedule = build_schedule(tmp_path, [space.plugin], space.searched, trials=30, lag=30, job_runner=job_runner)
        run_schedule(schedule, max_job_count=max_job_count)
        return schedule

    job_runner = replace(build_job_runner(), plugins={"words": space.plugin})
    run_search(10)
    schedule = run_search(100)
    results = schedule.searches["words", "pool"].results
    assert {name: {repr(result.job.parameters[name]) for result in results} for name in space.searched} == {
        "criterion": {"'gini'", "'entropy'", "'1'"},
        "bootstrap": {"True", "False"},
        "max_features": {"'sqrt'", "1", "1.0", "True", "None"},
        "max_depth": {"2", "3", "4"},
    }
    build_trial_table(schedule).to_parquet(tmp_path / "trials.parquet")
    trials = pd.read_parquet(tmp_path / "trials.parquet")
    assert list(trials) == [*TRIAL_COLUMNS, "epochs_parameter", *space.searched]
    assert set(trials["max_features"]) == {"sqrt", "1", "1.0", "true", "null"}


def test_only_numeric_choices_are_ordinal(tmp_path):
    text = WORDS_MODEL + "parameters: {epochs: [9, 2, 4], max_depth: [3, 5, null], bootstrap: [true, false]}"
    search = Search(load_space_text(tmp_path, text).models["words"], "pool", {}, trials=1, seed=0, lag=1)
    assert {name: type(distribution) for name, distribution in search._distributions.items()} == {
        "epochs": IntDistribution,
        "max_depth": CategoricalDistribution,
        "bootstrap": CategoricalDistribution,
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("models: [r_mehpam]", "no model 'r_mehpam'"),
        ("trials: 3", "models: Field required"),
        ("models: [svm]\ntrails: 3", "trails is not a setting"),
        ("models: [svm]\ntrials: -1", "trials: Input should be greater than or equal to 0, got '-1'"),
        ("models: [svm]\nparameters: {gru_width: 8}", "none of the models listed has a parameter 'gru_width'"),
        ("models: [r_mehpan]\nparameters: {gru_widht: 8}", "Did you mean gru_width?"),
        ("models: [r_mehpan]\nparameters: {gru_width: [8, 8.5]}", "gru_width must be a whole number"),
        ("models: [r_mehpan]\nparameters: {gru_width: []}", "gru_width is an empty list"),
        ("models: [r_mehpan]\nparameters: {gru_width: [[8]]}", "parameters.gru_width.choice.0: Input should be"),
        ("models: [r_mehpan]\nparameters: {dropout: true}", "dropout must be a number from 0 to 0.95; got True"),
        ("models: [r_mehpan]\nparameters: {dropout: }", "dropout must be a number from 0 to 0.95; got None"),
        ("models: [r_mehpan]\nparameters: {dropout: nan}", "dropout must be a number from 0 to 0.95; got nan"),
        ("models: [r_mehpan]\nparameters: {dropout: {low: 0.5, high: 0.1}}", "low 0.5 above high 0.1"),
        ("models: [r_mehpan]\nparameters: {dropout: {low: 0, high: 0.1, log: true}}", "low must be above 0"),
        ("models: [r_mehpan]\nparameters: {dropout: {min: 0, max: 0.1}}", "dropout.range.low: Field required"),
        (WORDS_MODEL + "parameters: {criterion: [gini, mse]}", "criterion must be one of gini, entropy, 1; got 'mse'"),
        (WORDS_MODEL + "parameters: {bootstrap: {low: 0, high: 1}}", "bootstrap must be one of True, False; got 0"),
        (WORDS_MODEL + "parameters: {max_depth: {low: a, high: 3}}", "low: must be a finite number; got 'a'"),
    ],
)
def test_load_space_reports_the_file_and_the_error(tmp_path, text, message):
    with pytest.raises(UserError, match=f"space.yaml: .*{re.escape(message)}"):
        load_space_text(tmp_path, text)


def test_load_space_lists_the_shipped_spaces_for_an_unknown_name():
    with pytest.raises(UserError, match="all, c_mehpan, paper, r_mehpan"):
        load_space("rmehpan")
