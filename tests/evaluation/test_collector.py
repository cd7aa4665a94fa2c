import io
import json
import stat
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from rich.console import Console
from scipy import stats
from scipy.special import logit
from sklearn import metrics as sk

from benchmarks.runs import relabel_cases, write_run
from mehpan_ray.data.simulator.generate import simulate
from mehpan_ray.errors import UserError
from mehpan_ray.evaluation.metrics import compute_binary_scores, compute_calibration
from mehpan_ray.evaluation.results import load_results, read_results
from mehpan_ray.evaluation.table import show_table
from mehpan_ray.evaluation.verdict import write_verdict
from mehpan_ray.output import open_output_directory
from mehpan_ray.run_layout import REPORT_FILES

SIMULATION = simulate(1500, censoring=0.25)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    assert write_run(directory, SIMULATION, splits=4)
    return load_results(directory)


def render_table(directory):
    with open_output_directory(directory, REPORT_FILES) as output:
        write_verdict(read_results(output), output, None)
        output.commit()
    console = Console(file=io.StringIO(), width=80, force_terminal=True, color_system=None)
    show_table(directory, console)
    return console.file.getvalue()


def recompute_scores(test, fit):
    case = test.label.isin(["cardiovascular", "cerebrovascular"])
    p, positive, weighted = test.probability, test.probability >= fit.threshold, {"sample_weight": test.weight}
    glm = {"family": sm.families.Binomial(), "var_weights": test.weight}
    scores = {
        "precision": sk.precision_score(case, positive, zero_division=0, **weighted),
        "recall": sk.recall_score(case, positive, **weighted),
        "f1": sk.f1_score(case, positive, **weighted),
        "auroc": sk.roc_auc_score(case, p, **weighted),
        "balanced_accuracy": sk.balanced_accuracy_score(case, positive, **weighted),
        "auprc": sk.average_precision_score(case, p, **weighted),
        "brier": sk.brier_score_loss(case, p, **weighted),
        "scaled_brier": sk.d2_brier_score(case, p, **weighted),
        "minutes": fit.train_seconds / 60,
        "calibration_slope": sm.GLM(case, sm.add_constant(logit(p)), **glm).fit().params.iloc[1],
        "calibration_intercept": sm.GLM(case, np.ones(len(p)), offset=logit(p), **glm).fit().params.iloc[0],
    }
    for disease in ("cardiovascular", "cerebrovascular"):
        scores[f"auroc_{disease}"] = sk.roc_auc_score(test.label == disease, test[f"p_{disease}"], **weighted)
    fraction = test.p_cardiovascular / (test.p_cardiovascular + test.p_cerebrovascular)
    scores["auroc_which"] = sk.roc_auc_score(test.label == "cardiovascular", fraction, sample_weight=test.weight * case)
    for year in range(1, 6) if fit.model == "r_mehpan" else ():
        is_case_by_year, risk, weight = (test[f"{name}_year_{year}"] for name in ("case", "risk", "weight"))
        scores[f"auroc_year_{year}"] = sk.roc_auc_score(is_case_by_year, risk, sample_weight=weight)
        scores[f"brier_year_{year}"] = sk.brier_score_loss(is_case_by_year, risk, sample_weight=weight)
    return scores


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_results_files_match_scores_recomputed_from_predictions(results):
    tests = results.predictions.groupby(["model", "split"])
    expected = pd.DataFrame(
        [recompute_scores(tests.get_group((fit.model, fit.split)), fit) for fit in results.splits.itertuples()],
        index=pd.MultiIndex.from_frame(results.splits[["model", "split"]]),
    )
    metadata_columns = {"seed", "threshold", "epochs", "patients_seen", "train_seconds", "node", "device"}
    actual = results.splits.set_index(["model", "split"]).drop(columns=list(metadata_columns))
    pd.testing.assert_frame_equal(actual, expected, check_like=True, atol=1e-6)

    first = results.assignments.query("split == 0")
    test_count, eligible = (first.part == "test").sum(), (~first.in_pool).sum()

    def compute_shifted_scores(fit, label):
        """Return the scores at the mean threshold, with `label`'s weights raised by its count's relative error."""
        test = tests.get_group((fit.model, fit.split))
        count = (results.predictions.query("model == @fit.model").label == label).sum() / 4 / 0.2
        factor = 1 + (test.label == label) / np.sqrt(max(count, 1))
        shifted = test.assign(**{name: test[name] * factor for name in test.filter(like="weight")})
        mean_threshold = results.splits.query("model == @fit.model").threshold.mean()
        return pd.Series(recompute_scores(shifted, fit._replace(threshold=mean_threshold)))

    fits, labels = list(results.splits.itertuples()), (*results.schema.labels, "unshifted")
    shifted = pd.DataFrame(
        {(label, f.model, f.split): compute_shifted_scores(f, label) for f in fits for label in labels}
    ).T
    unshifted = shifted.loc["unshifted"]
    shifts = pd.concat({label: shifted.loc[label] - unshifted for label in labels}).groupby(level=[1, 0]).mean()

    def compute_interval(values, values_at_mean_threshold, label_shifts, factor=1):
        variance = values.var()
        test_variance = min(variance, values_at_mean_threshold.var())
        split_variance = variance / 4 + factor * test_count / (eligible - test_count) * test_variance
        total_variance = split_variance + np.sum(np.square(label_shifts.to_numpy()))
        degrees = 3 * (total_variance / split_variance) ** 2 if split_variance else 3
        half = stats.t.ppf(0.975, degrees) * np.sqrt(total_variance)
        return [values.mean(), values.std(), values.mean() - half, values.mean() + half]

    assert len(results.summary.columns) == 2 + 4 * len(expected.columns)
    for row in results.summary.to_dict("records"):
        for name, values in expected.loc[row["model"]].items():
            bounds = {"calib": (-np.inf, np.inf), "scale": (-np.inf, 1), "minut": (0, np.inf)}.get(name[:5], (0, 1))
            actual = [row[name + end] for end in ("", "_sd", "_low", "_high")]
            limits = compute_interval(
                values,
                unshifted.loc[row["model"], name],
                shifts.loc[row["model"], name],
                1.2 if name[:2] == "au" else 1,
            )
            np.testing.assert_allclose(actual, np.clip(limits, *bounds), atol=1e-5)
    assert len(results.differences) == 3 * 2 * 6
    for row in results.differences.itertuples():
        tables = expected, unshifted, shifts
        limits = compute_interval(*(t.loc[row.model, row.metric] - t.loc[row.reference, row.metric] for t in tables))
        np.testing.assert_allclose([row.difference, row.sd, row.low, row.high], limits, atol=1e-9)


@pytest.mark.parametrize("year", range(1, 5))
def test_yearly_scores_match_scipy_kaplan_meier_weights(results, year):
    """Uno's cumulative/dynamic AUC and Graf's Brier score, from the simulated onset and censoring times."""
    is_case, day = SIMULATION.outcomes.is_case, 365 * year
    # A patient observed through a day outlasts an outcome on that day.
    times = SIMULATION.outcomes.follow_up_days + 0.5 * ~is_case
    test = results.predictions.query("model == 'r_mehpan' and split == 0")
    is_test = np.isin(SIMULATION.patient_id, test.patient_id)
    uncensored = stats.ecdf(stats.CensoredData.right_censored(times, is_case)).sf
    has_onset = (is_case & (times <= day))[is_test]
    weight = (has_onset | (times[is_test] > day)) / uncensored.evaluate(np.minimum(times[is_test], day))
    risk, fit = test[f"risk_year_{year}"], results.splits.iloc[0]
    assert fit[f"auroc_year_{year}"] == pytest.approx(sk.roc_auc_score(has_onset, risk, sample_weight=weight))
    assert fit[f"brier_year_{year}"] == pytest.approx(sk.brier_score_loss(has_onset, risk, sample_weight=weight))


def test_single_split_intervals_match_scipy_bootstrap(tmp_path):
    write_run(tmp_path, SIMULATION, splits=1, validation="temporal", noise={"logistic": 1.0, "svm": 2.0})
    results = load_results(tmp_path)
    first, second = (results.predictions.query("model == @model") for model in results.models)
    case = first.label.str.endswith("vascular").to_numpy()

    def compute_aurocs(rows):
        weight = first.weight.to_numpy()[rows]
        a, b = (sk.roc_auc_score(case[rows], m.probability.iloc[rows], sample_weight=weight) for m in (first, second))
        return np.array([a, a - b])

    low, high = stats.bootstrap(
        (np.arange(len(case)),), compute_aurocs, n_resamples=400, method="percentile", rng=1
    ).confidence_interval
    difference = results.differences.iloc[0]
    np.testing.assert_allclose([results.summary.auroc_low[0], difference.low], low, atol=0.012)
    np.testing.assert_allclose([results.summary.auroc_high[0], difference.high], high, atol=0.012)
    assert "One split, by index date, with 95% bootstrap intervals" in render_table(tmp_path)


def test_resample_counts_equal_repeated_rows():
    case, risk = SIMULATION.true_label > 0, SIMULATION.true_risk**0.7
    counts = np.random.default_rng(0).poisson(1, (3, len(case)))
    batched = compute_calibration(case, risk, counts) | compute_binary_scores(case, risk, counts, 0.3)
    for draw, row in enumerate(counts):
        arrays = case.repeat(row), risk.repeat(row), np.ones((1, row.sum()))
        for name, single in (compute_calibration(*arrays) | compute_binary_scores(*arrays, 0.3)).items():
            assert batched[name][draw] == pytest.approx(single[0], abs=1e-5)


def test_undefined_metrics_are_nan():
    case, weight = np.array([True, False, True, False]), np.ones((1, 4))
    assert compute_binary_scores(case, np.full(4, 0.2), weight, 0.5)["precision"] == 0
    assert np.isnan(compute_binary_scores(np.zeros(4, bool), np.full(4, 0.2), weight, 0.5)["auroc"])
    assert np.isnan(compute_calibration(case, np.full(4, 0.2), weight)["calibration_slope"])
    assert np.isnan(compute_calibration(case, np.array([0.9, 0.1, 0.8, 0.2]), weight)["calibration_slope"])


def test_patient_ids_stay_in_private_directory(results):
    assert stat.S_IMODE((results.directory / "private").stat().st_mode) == 0o700
    for path in results.directory.glob("*.*"):
        text = pd.read_parquet(path).to_csv() if path.suffix == ".parquet" else path.read_text()
        assert "P000" not in text
    assert not results.assignments.query("part == 'test'").in_pool.any()
    assert results.assignments.groupby("split").patient_id.nunique().tolist() == [1500] * 4


def test_terminal_table_fits_80_columns_with_marks_and_warnings(tmp_path):
    noise = {"c_mehpan_weighted": 1.0, "record_length": 1.1}
    assert not write_run(tmp_path, SIMULATION, splits=3, noise=noise, missing=[("record_length", 1)])
    text = render_table(tmp_path)
    row = load_results(tmp_path).summary.iloc[0]
    names = ["precision", "recall", "f1", "auroc", "balanced_accuracy", "auprc", "brier", "scaled_brier"]
    assert ["c_mehpan_weighted", *(f"{row[name]:.3f}" for name in names), "0.517"] in map(str.split, text.splitlines())
    assert max(map(len, text.splitlines())) <= 80
    for phrase in (
        "SIMULATED, INCOMPLETE",
        "record_length 2 of 3",
        'against the paper\'s "AUC"',
        "sees only the size and span of the record",
        "has an effective size of about",
    ):
        assert phrase in " ".join(text.split())


def test_chance_level_recommendation_is_warned_of(results, tmp_path):
    write_run(tmp_path, SIMULATION, splits=4, noise={"r_mehpan": 100})
    assert "Nothing was learned: no model is clearly better than chance" in render_table(tmp_path)
    assert "chance" not in render_table(results.directory)
    assert "size and span" not in render_table(results.directory)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "has no run.json"), ("{", "damaged"), ("[]", "damaged"), (json.dumps({"format_version": 9}), "Upgrade")],
)
def test_load_results_refuses_unreadable_run(tmp_path, content, message):
    if content:
        (tmp_path / "run.json").write_text(content)
    with pytest.raises(UserError, match=message):
        load_results(tmp_path)


def test_effective_test_size_is_kishs(results):
    weights = results.predictions.query("model == 'logistic'").groupby("split").weight
    expected = (weights.sum() ** 2 / weights.apply(lambda values: (values**2).sum())).mean()
    assert results.run["censoring"] == {
        "uses_history": False,
        "test_size": 300,
        "effective_test_size": round(expected, -1),
    }


def test_parquet_files_carry_the_marks(results):
    for name in ("summary", "splits", "differences", "trials", "private/predictions"):
        assert pd.read_parquet(results.directory / f"{name}.parquet").attrs["marks"] == ["simulated"]


def test_outcome_scores_match_scikit_learn_for_three_outcomes(tmp_path):
    outcomes = "kidney", "heart", "stroke"
    simulation = simulate(900)
    write_run(tmp_path, simulation, cohort=relabel_cases(simulation.cohort(), outcomes), splits=2, noise={"svm": 1})
    results = load_results(tmp_path)
    test, actual = results.predictions.query("split == 0"), results.splits.iloc[0]
    for name in outcomes:
        assert actual[f"auroc_{name}"] == pytest.approx(sk.roc_auc_score(test.label == name, test[f"p_{name}"]))
    pairs = [(test[test.label.isin([first, second])], first, second) for first, second in combinations(outcomes, 2)]
    expected = [sk.roc_auc_score(rows.label == a, rows[f"p_{a}"] / rows[f"p_{b}"]) for rows, a, b in pairs]
    assert actual["auroc_which"] == pytest.approx(np.mean(expected))
