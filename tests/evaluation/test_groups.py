"""Results by group: their metrics, masking, cautions and random-effects summary."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score
from statsmodels.stats.meta_analysis import combine_effects

from mehpan_ray.evaluation.group_metrics import compute_group_metrics
from mehpan_ray.evaluation.meta_analysis import fit_random_effects
from mehpan_ray.evaluation.report.groups import build_group_tables
from mehpan_ray.evaluation.results import Results
from mehpan_ray.evaluation.subgroups import evaluate_subgroups, list_group_cautions


def simulate_predictions(sizes, *, seed=0, shifts=None):
    """`shifts` is added to the true log odds of a group."""
    rng = np.random.default_rng(seed)
    group = np.repeat(list(sizes), list(sizes.values()))
    log_odds = rng.normal(-2.5, 1, len(group))
    is_case = rng.random(len(group)) < expit(log_odds + np.array([(shifts or {}).get(name, 0) for name in group]))
    columns = {"patient_id": np.arange(len(group)), "group:site": group, "label": np.where(is_case, "onset", "none")}
    return pd.DataFrame(columns).assign(probability=expit(log_odds), weight=1.0, model="m", split=0, sex="unknown")


def build_results(cohort, predictions=None):
    results = Results(None, {"recommended_model": "m", "settings": {"splits": 1}})
    predictions = cohort if predictions is None else predictions
    vars(results).update(cohort=cohort, predictions=predictions, summary=pd.DataFrame({"model": ["m"]}))
    return results


@pytest.mark.parametrize("spread", [0.01, 0.5])
def test_random_effects_match_statsmodels(spread):
    rng = np.random.default_rng(0)
    estimates, errors = rng.normal(1, spread, 7), rng.uniform(0.05, 0.3, 7)
    actual = fit_random_effects(estimates, errors)
    expected = combine_effects(estimates, errors**2, method_re="pm", use_t=True, atol=1e-12)
    assert actual.between_variance == pytest.approx(expected.tau2, abs=1e-9)
    assert actual.mean == pytest.approx(expected.mean_effect_re)
    assert [actual.low, actual.high] == pytest.approx(expected.conf_int()[1])
    assert actual.heterogeneity_fraction == pytest.approx(max(expected.i2, 0))
    assert actual.heterogeneity_p_value == pytest.approx(expected.test_homogeneity().pvalue)
    scale = np.sqrt(expected.tau2 + expected.sd_eff_w_re**2)
    assert [actual.prediction_low, actual.prediction_high] == pytest.approx(
        stats.t(5, actual.mean, scale).interval(0.95)
    )


def test_group_metrics_match_references_and_count_each_patient_once():
    predictions = simulate_predictions({"a": 2000})
    predictions["weight"] = weight = np.random.default_rng(1).uniform(1, 2, 2000)
    is_case, probability = predictions["label"] == "onset", predictions["probability"]
    metrics = compute_group_metrics(predictions)
    assert expit(metrics.logit_auroc.value) == pytest.approx(roc_auc_score(is_case, probability, sample_weight=weight))
    assert np.exp(metrics.log_observed_ratio.value) == pytest.approx(weight @ is_case / (weight @ probability))
    design = sm.add_constant(logit(probability.to_numpy()))
    fit = sm.GLM(is_case.to_numpy(float), design, sm.families.Binomial(), var_weights=weight).fit(cov_type="HC0")
    assert list(metrics.slope) == pytest.approx([fit.params[1], fit.bse[1]], rel=1e-3)
    repeated = compute_group_metrics(pd.concat([predictions, predictions[:700], predictions[:300]]))
    assert np.hstack(repeated) == pytest.approx(np.hstack(metrics), rel=1e-3)


def test_cautions_name_only_the_miscalibrated_groups():
    sizes = {f"site{index}": 400 for index in range(8)}
    false_alarms = [bool(list_group_cautions(build_results(simulate_predictions(sizes, seed=s)))) for s in range(30)]
    assert sum(false_alarms) <= 3
    cohort = simulate_predictions(sizes, shifts={"site2": 1, "site5": -9})
    [caution] = list_group_cautions(build_results(cohort))
    assert "2 of 8 groups" in caution
    assert "site site2 (too low, observed/expected" in caution
    assert "site site5 (too high)" in caution  # it has too few cases for a figure


@pytest.mark.parametrize("seed", range(10))
def test_no_small_count_is_shown_or_follows_by_subtraction(seed):
    sizes = dict(zip("abcde", np.random.default_rng(seed).choice([3, 40, 400, 900], 5), strict=True))
    cohort = simulate_predictions(sizes | {"": 300}, seed=seed)
    results = build_results(cohort, cohort[: len(cohort) - 3 * (seed % 2)])
    groups = evaluate_subgroups(results)
    assert not {group.name for group in groups} & {name for name, size in sizes.items() if size < 10}
    shown = [(group.case_count, group.patient_count) for group in groups]
    case_count = (cohort["label"] == "onset").sum()
    for counts, total in zip(zip(*shown, strict=True), (case_count, len(cohort)), strict=True):
        visible = [count for count in counts if count is not None]
        assert not any(0 < count < 10 for count in [*visible, total - sum(visible)])
    for group, row in zip(groups, build_group_tables(results)["study_subgroups"].itertuples(), strict=True):
        assert row.AUROC.is_masked == group.has_small_class


def test_counts_by_sex_are_masked_if_the_cohorts_would_reveal_the_untested_ones():
    cohort = simulate_predictions({"f": 500, "m": 500})
    cohort["sex"] = cohort["group:site"].map({"f": "female", "m": "male"})
    groups = evaluate_subgroups(build_results(cohort, cohort[4:-300]))
    assert [(group.patient_count, group.case_count) for group in groups] == [(None, None)] * 2
