import re
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import mannwhitneyu

from mehpan_ray.data.load import load_cohort
from mehpan_ray.data.schema import NONE
from mehpan_ray.data.simulator import mechanisms
from mehpan_ray.data.simulator.generate import planted_codes, simulate, simulate_named
from mehpan_ray.data.simulator.records import draw_records
from mehpan_ray.data.simulator.risk_terms.diagnoses import compute_order, compute_recency
from mehpan_ray.data.simulator.tables import write_tables
from mehpan_ray.errors import UserError


def test_paper_simulation_matches_published_counts():
    cohort = simulate("paper").cohort()
    diagnoses, medications = cohort.histories.tables
    assert np.bincount(cohort.outcomes.label).tolist() == [50_720, 5_704, 6_454]
    assert (len(diagnoses.vocabulary), len(medications.vocabulary)) == (6_667, 2_000)
    assert all(re.fullmatch(r"[A-Z]\d{2,4}", code) for code in diagnoses.vocabulary)
    assert np.median(diagnoses.lengths) == 25
    assert np.median(medications.lengths) == pytest.approx(60, abs=1)
    assert np.log(diagnoses.lengths).std() == pytest.approx(1, abs=0.03)
    assert np.median(np.bincount(diagnoses.code)) < np.bincount(diagnoses.code).mean() / 4


@pytest.mark.parametrize("mechanism", mechanisms.MECHANISMS)
def test_true_risk_is_calibrated_with_target_auroc(mechanism):
    simulation = simulate(12_000, mechanism=mechanism)
    is_case = simulation.outcomes.is_case
    risk = simulation.true_risk
    pair_count = is_case.sum() * (~is_case).sum()
    assert simulation.true_risk_auroc == pytest.approx(
        mannwhitneyu(risk[is_case], risk[~is_case]).statistic / pair_count
    )
    assert simulation.true_risk_auroc == pytest.approx(0.87, abs=0.015)
    for quintile in np.array_split(np.argsort(risk), 5):
        assert is_case[quintile].mean() == pytest.approx(risk[quintile].mean(), abs=0.03)
    is_early_case = is_case & (simulation.outcomes.follow_up_days <= 365)
    assert is_early_case.mean() == pytest.approx(simulation.true_risk_by(365).mean(), rel=0.15)


def test_simulate_is_stable_across_releases():
    simulation = simulate(1000)
    assert (len(simulation.diagnoses.code), len(simulation.medications.code)) == (38117, 96698)
    assert simulation.true_risk_auroc == pytest.approx(0.892598, abs=1e-6)
    assert simulation.cohort().fingerprint != simulate(1000, seed=1).cohort().fingerprint


def test_mechanism_alias_gives_same_simulation():
    aliased, named = simulate_named("simulated:100:oak"), simulate(100, mechanism="readmission")
    assert aliased.name == named.name == "simulated-100-readmission"
    np.testing.assert_array_equal(aliased.log_odds, named.log_odds)


def test_censoring_changes_only_censored_outcomes():
    uncensored, censored = simulate(3000), simulate(3000, censoring=1 / 3)
    is_censored = censored.outcomes.is_censored
    assert is_censored.sum() == 1000
    np.testing.assert_array_equal(censored.true_label, uncensored.outcomes.label)
    np.testing.assert_array_equal(censored.outcomes.label[~is_censored], uncensored.outcomes.label[~is_censored])
    assert (censored.outcomes.follow_up_days[is_censored] < uncensored.outcomes.follow_up_days[is_censored]).all()
    assert (censored.true_label[is_censored] != NONE).any()


def test_additive_log_odds_sum_planted_effects():
    simulation = simulate(300, mechanism="additive")
    events = simulation.cohort().histories["diagnoses"]
    effect, _ = planted_codes()
    histories = np.split(events.vocabulary[events.code], events.offsets[1:-1])
    sums = [sum(effect.get(code, 0) for code in set(history)) for history in histories]
    assert np.corrcoef(sums, simulation.log_odds)[0, 1] == pytest.approx(1)


def test_order_term_is_shift_invariant_and_antisymmetric():
    records = draw_records(500, np.random.default_rng(0), progression=False)
    rows = records.diagnoses
    older = replace(records, diagnoses=replace(rows, days=rows.days + 1000))
    np.testing.assert_array_equal(compute_order(older), compute_order(records))
    assert np.abs(compute_recency(older)).sum() < np.abs(compute_recency(records)).sum() / 3
    reversed_records = replace(records, diagnoses=replace(rows, days=8000 - rows.days))
    assert np.corrcoef(compute_order(reversed_records), compute_order(records))[0, 1] < 0


@pytest.mark.parametrize("name", ["simulated:900", "simulated:400:progression:censored:seed3", "simulated:300:full"])
def test_loaded_cohort_equals_direct_cohort(name):
    simulation = simulate_named(name)
    direct, loaded = simulation.cohort(), load_cohort(name)
    pairs = [(direct.outcomes, loaded.outcomes), *zip(direct.histories.tables, loaded.histories.tables, strict=True)]
    for expected, actual in pairs:
        np.testing.assert_equal(vars(expected), vars(actual))
    np.testing.assert_equal(direct.histories.static_features, loaded.histories.static_features)
    for column in ("patient_id", "index_date", "sex", "age"):
        np.testing.assert_array_equal(getattr(direct, column), getattr(loaded, column))


def test_written_tables_have_truncated_periods(tmp_path):
    simulation = simulate(100)
    direct = simulation.cohort().histories["medications"]
    loaded = load_cohort(write_tables(simulation, tmp_path)).histories["medications"]
    np.testing.assert_allclose(np.expm1(loaded.duration), np.minimum(np.expm1(direct.duration), direct.days), rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "message"),
    [("simulated:5", "20 to 2,000,000"), ("simulated:99999999999", "20 to"), ("simulated:6,000", "no option '6,000'")],
)
def test_simulate_named_refuses_invalid_options(name, message):
    with pytest.raises(UserError, match=message):
        simulate_named(name)
