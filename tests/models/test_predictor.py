import threading
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import logit

from mehpan_ray.data.packed import Histories
from mehpan_ray.errors import UserError
from mehpan_ray.features import encoder, summary_kernels
from mehpan_ray.models.fit import fit_model
from mehpan_ray.models.predictor import Predictor
from mehpan_ray.models.registry import SHIPPED_SPECS

DRUG_SPEC = replace(SHIPPED_SPECS["logistic"], name="drugs", revision=1, inputs=("medications",))


@pytest.fixture(scope="module")
def drug_predictor(cohort, fold):
    return fit_model(DRUG_SPEC, {}, cohort.histories, cohort.outcomes, fold, seed=0).predictor


@pytest.mark.parametrize(
    ("model", "parameters", "attention_sum"),
    [("c_mehpan_sum", {"max_epochs": 4}, 1), ("logistic", {}, np.nan), ("mehpan_plus", {"max_epochs": 1}, np.nan)],
)
def test_explain_gives_logit_decrease_without_code(model, parameters, attention_sum, cohort, fold):
    predictor = fit_model(model, parameters, cohort.histories, cohort.outcomes, fold, seed=3).predictor
    events = cohort.histories["diagnoses"]
    row = fold.test[3:4]
    indices = events.get_event_indices(row)
    has_code = events.code[indices] == np.bincount(events.code[indices]).argmax()
    mask = np.ones(len(events.code), bool)
    mask[indices[has_code]] = False
    diagnoses = events.select_events(np.append(0, mask.cumsum())[events.offsets], np.flatnonzero(mask))
    reduced = Histories(diagnoses=diagnoses, medications=cohort.histories["medications"])
    before, after = (predictor.predict(histories, row)["probability"][0] for histories in (cohort.histories, reduced))
    explanation = predictor.explain(cohort.histories, row)[0]
    assert explanation["contribution"][has_code].sum() == pytest.approx(logit(before) - logit(after), abs=1e-5)
    assert explanation["attention"].sum() == pytest.approx(attention_sum, abs=1e-5, nan_ok=True)


@pytest.mark.parametrize("model", ["logistic", "svm", "random_forest", "lightgbm", "mehpan_plus"])
def test_scoring_uses_threads_without_changing_scores(model, cohort, fold, monkeypatch):
    predictor = fit_model(model, {}, cohort.histories, cohort.outcomes, fold, seed=0).predictor
    if model == "mehpan_plus":
        predictor = replace(predictor, scorer=replace(predictor.scorer, blend_weights=[0.3, 0.3, 0.4]))
    monkeypatch.setattr(encoder, "_MAX_BATCH_EVENTS", 2000)
    rows = np.arange(len(cohort.histories))
    expected_scores = predictor.predict(cohort.histories)
    expected_logit = predictor.compute_logit(cohort.histories, rows)
    summarize_counts, thread_ids = summary_kernels.summarize_counts, set()

    def record_thread(*arguments):
        thread_ids.add(threading.get_ident())
        return summarize_counts(*arguments)

    monkeypatch.setattr(summary_kernels, "summarize_counts", record_thread)
    np.testing.assert_equal(predictor.predict(cohort.histories, thread_count=3), expected_scores)
    np.testing.assert_array_equal(predictor.compute_logit(cohort.histories, rows, 3), expected_logit)
    assert len(thread_ids) > 1
    assert threading.get_ident() not in thread_ids


def test_predictor_reads_only_its_input_tables(drug_predictor, cohort, fold):
    medications = cohort.histories["medications"]
    train_codes = medications.code[medications.get_event_indices(fold.train[fold.weight[fold.train] > 0])]
    assert list(drug_predictor.known_codes_by_table) == ["medications"]
    np.testing.assert_array_equal(drug_predictor.known_codes[0], medications.vocabulary[np.unique(train_codes)])
    loaded = Predictor.from_files(drug_predictor.to_files(), {"drugs": DRUG_SPEC})
    np.testing.assert_array_equal(
        loaded.predict(Histories(medications=medications))["probability"],
        drug_predictor.predict(cohort.histories)["probability"],
    )
    diagnosis_explanation, medication_explanation = loaded.explain(cohort.histories, fold.test[:5])
    assert diagnosis_explanation["contribution"].tolist() == [0] * cohort.histories.tables[0].lengths[700:705].sum()
    assert medication_explanation["contribution"].any()


def test_missing_input_table_is_named(drug_predictor, cohort, fold):
    with pytest.raises(UserError, match="drugs reads the table 'medications', which the data does not have"):
        drug_predictor.predict(Histories(diagnoses=cohort.histories["diagnoses"]))
    with pytest.raises(UserError, match="'labs', but the study has only: diagnoses, medications"):
        fit_model(replace(DRUG_SPEC, inputs=("labs",)), {}, cohort.histories, cohort.outcomes, fold, seed=0)


@pytest.mark.parametrize(
    ("plugin_specs", "message"),
    [
        (None, "'drugs' is not a shipped model. Give --plugin"),
        ({"other": replace(DRUG_SPEC, name="other")}, "define only: other"),
        ({"drugs": replace(DRUG_SPEC, revision=2)}, "saved at revision 1, but the plugin defines revision 2"),
        ({"drugs": replace(DRUG_SPEC, inputs=("diagnoses",))}, r"saved with the inputs \['medications'\]"),
    ],
)
def test_from_files_requires_matching_plugin(drug_predictor, plugin_specs, message):
    with pytest.raises(UserError, match=message):
        Predictor.from_files(drug_predictor.to_files(), plugin_specs)
