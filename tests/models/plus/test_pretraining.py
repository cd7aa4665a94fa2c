"""Pre-training, on an extract where most patients with the outcome are outside the cohort."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from mehpan_ray.data.cohort.splits import make_splits
from mehpan_ray.data.load import load_cohort
from mehpan_ray.kernels.threads import use_serial_arithmetic
from mehpan_ray.models.fit import fit_model
from mehpan_ray.models.plus import pretraining, stack
from mehpan_ray.models.predictor import Predictor
from mehpan_ray.models.registry import get_model_spec
from mehpan_ray.training.cross_fitting import TrainingData
from mehpan_ray.training.fit_inputs import FitInputs

MODEL = "mehpan_plus"
PARAMETERS = {"max_epochs": 1, "max_rules": 0}
PATIENT_COUNT = 5000
CODES = np.array([f"X{index}" for index in range(120)])
STUDY = """
code_system: other
subgroups: [site]
cohort: {entry: [other:entry], index: 0, horizon_days: 365, outcomes: {ill: [other:ill]}}
"""


def generate_diagnoses(effect):
    """Half of the codes mark frailty, which raises the rates of later codes, and of the outcome by `effect`."""
    rng = np.random.default_rng(0)
    frailty = rng.normal(size=PATIENT_COUNT)
    rate = expit(-3.5 + frailty[:, None] * (np.arange(len(CODES)) % 2) * 0.7)
    risk = expit(-2 + effect * frailty)
    first_day = rng.integers(1500, size=PATIENT_COUNT)
    parts = [
        (rng.random(rate.shape) < rate, CODES, 0),
        (rng.random(rate.shape) < rate, CODES, 100),
        (np.ones((PATIENT_COUNT, 1), bool), np.array(["visit"]), 0),
        (rng.random((PATIENT_COUNT, 1)) < 0.25, np.array(["entry"]), 0),
        (rng.random((PATIENT_COUNT, 1)) < risk[:, None], np.array(["ill"]), 0),
        (rng.random((PATIENT_COUNT, 1)) < risk[:, None], np.array(["ill"]), 200),
    ]
    frames = []
    for mask, codes, days in parts:
        patient, code = np.nonzero(mask)
        dates = np.datetime64("2010-01-01") + (first_day[patient] + days).astype("timedelta64[D]")
        frames.append(pd.DataFrame({"patient_id": patient.astype(str), "date": dates, "code": codes[code]}))
    return pd.concat(frames, ignore_index=True)


def load_diagnoses(directory, diagnoses):
    ids = np.arange(PATIENT_COUNT)
    patients = pd.DataFrame({"patient_id": ids.astype(str), "observed_until": "2016-12-31", "site": ids % 3})
    patients.to_parquet(directory / "patients.parquet")
    diagnoses.to_parquet(directory / "diagnoses.parquet")
    (directory / "study.yaml").write_text(STUDY)
    return load_cohort(directory)


def replace_codes(diagnoses, row_mask):
    """Return `diagnoses` with other codes in `row_mask`, one of them new, and with the same cohort and labels."""
    codes = np.random.default_rng(1).choice([*CODES[:30], "unseen"], len(diagnoses))
    return diagnoses.assign(code=np.where(row_mask & diagnoses["code"].isin(CODES), codes, diagnoses["code"]))


def fit_predictor(cohort, fold, **parameters):
    return fit_model(MODEL, PARAMETERS | parameters, cohort.histories, cohort.outcomes, fold, seed=0).predictor


def pretrain_model(cohort, fold):
    parameters = get_model_spec(MODEL).complete_parameters({})
    inputs = FitInputs(
        model=MODEL, parameters=parameters, histories=cohort.histories, outcomes=cohort.outcomes, fold=fold
    )
    with use_serial_arithmetic():
        return pretraining.get_pretrained_model(inputs, inputs.fit_vocabulary(inputs.train_rows))


def list_coefficients(model):
    assert list(model.scores) == [pretraining.TRANSFER, pretraining.MULTI_TASK]
    return [score.coefficients.tolist() for score in model.scores.values()]


@pytest.fixture(scope="module")
def diagnoses():
    return generate_diagnoses(effect=1.2)


@pytest.fixture(scope="module")
def cohort(diagnoses, tmp_path_factory):
    return load_diagnoses(tmp_path_factory.mktemp("extract"), diagnoses)


def test_each_pretrained_score_improves_a_small_training_set(cohort):
    fold = make_splits(cohort, splits=1).searches["pool"][0]
    test = np.setdiff1d(np.arange(len(cohort.histories)), np.append(fold.train, fold.validation))
    aurocs = {}
    for name in ("none", "transfer", "multi_task"):
        probability = fit_predictor(cohort, fold, pretraining=name).predict(cohort.histories, test)["probability"]
        aurocs[name] = roc_auc_score(cohort.outcomes.is_case[test], probability)
    assert min(aurocs["transfer"], aurocs["multi_task"]) > aurocs["none"] + 0.01
    assert pretrain_model(cohort, fold) is pretrain_model(cohort, fold)  # shared by the fold's trials


def test_test_patients_records_change_no_saved_weight(cohort, diagnoses, tmp_path):
    fold = make_splits(cohort, splits=1).fits["split-0"]
    changed = load_diagnoses(
        tmp_path, replace_codes(diagnoses, diagnoses["patient_id"].isin(cohort.patient_id[fold.test]))
    )
    changed_fold = make_splits(changed, splits=1).fits["split-0"]
    onset_days = changed_fold.corpus.onset_days.copy()
    onset_days[fold.test] = 1
    changed_fold = replace(changed_fold, corpus=replace(changed_fold.corpus, onset_days=onset_days))
    predictor = fit_predictor(cohort, fold)
    files = predictor.to_files()
    assert "pretrained" in files
    assert changed.fingerprint != cohort.fingerprint
    assert fit_predictor(changed, changed_fold).to_files() == files
    np.testing.assert_equal(Predictor.from_files(files).predict(cohort.histories), predictor.predict(cohort.histories))


@pytest.mark.parametrize("options", [{"validation": "temporal"}, {"validation": "group", "split_by": "site"}])
def test_pretraining_reads_nothing_of_the_test_period_or_group(cohort, diagnoses, options, tmp_path):
    splits = make_splits(cohort, splits=1, **options)
    test = splits.fits["split-0"].test
    if "split_by" in options:
        is_hidden = diagnoses["patient_id"].astype(int) % 3 == int(cohort.groups["site"][test[0]])
    else:
        is_hidden = diagnoses["date"] >= cohort.index_date[test].min()
    changed = load_diagnoses(tmp_path, replace_codes(diagnoses, is_hidden))
    changed_splits = make_splits(changed, splits=1, **options)

    def list_folds(splits):
        search = splits.search_of["split-0"]
        return splits.fits["split-0"], splits.searches[search][0], next(iter(splits.comparisons[search].values()))

    for fold, changed_fold in zip(list_folds(splits), list_folds(changed_splits), strict=True):
        assert list_coefficients(pretrain_model(changed, changed_fold)) == list_coefficients(
            pretrain_model(cohort, fold)
        )
    unlimited = replace(splits.fits["split-0"], corpus=changed.dated_corpus.corpus)
    assert list_coefficients(pretrain_model(changed, unlimited)) != list_coefficients(pretrain_model(cohort, fold))


def test_noise_scores_one_half(tmp_path):
    """The outcome's code must not reach the pre-trained features, as a count or as an unknown code."""
    cohort = load_diagnoses(tmp_path, generate_diagnoses(effect=0))
    fold = make_splits(cohort, splits=1).fits["split-0"]
    fit = fit_model(MODEL, PARAMETERS, cohort.histories, cohort.outcomes, fold, seed=0)
    assert roc_auc_score(fit.out_of_sample.is_case, fit.out_of_sample.probability) == pytest.approx(0.5, abs=0.07)
    assert np.abs(pretrain_model(cohort, fold).scores[pretraining.TRANSFER].coefficients).max() < 0.6


def test_stack_weights_match_scikit_learn_when_cases_are_many():
    rng = np.random.default_rng(2)
    logits = rng.normal(size=(50_000, 2))
    is_case = rng.random(len(logits)) < expit(logits @ [0.9, 0.2] - 1)
    data = TrainingData(None, is_case, np.ones(len(logits)), None, None)
    weights, intercept = stack.fit_stack_weights(dict(zip(("regression", "transfer"), logits.T, strict=True)), data)
    expected = LogisticRegression(alpha=1e-6).fit(logits, is_case)
    np.testing.assert_allclose([*weights, intercept], [*expected.coef_[0], *expected.intercept_], atol=0.01)
