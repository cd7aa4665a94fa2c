"""What lies outside private/ holds no small count and no patient's date, and load_results stays exact."""

import shutil
from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import confusion_matrix

from benchmarks.runs import write_run
from mehpan_ray import prepare
from mehpan_ray.data.simulator.generate import simulate
from mehpan_ray.evaluation.report.build import build_report
from mehpan_ray.evaluation.results import load_results
from tests.data.extracts import PLAIN, write_extract

LAST_DATE = "2031-07-19"
FLOW = (("in the extract", 900), ("entered", 703), ("observed", 700), (f"data ends {LAST_DATE}", 604), ("kept", 600))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory, simulation = tmp_path_factory.mktemp("run"), simulate(600)
    cohort = simulation.cohort()
    label = cohort.outcomes.label.copy()
    label[np.flatnonzero(label == 2)[6:]] = 1  # six cerebrovascular cases
    cohort = replace(cohort, flow=FLOW, outcomes=replace(cohort.outcomes, label=label))
    write_run(directory, simulation, cohort=cohort, splits=4, noise={"r_mehpan": 1.0, "logistic": 5.0})
    build_report(directory)
    return load_results(directory)


def test_shared_flow_hides_small_differences_and_dates(results):
    assert list(results.flow.itertuples(index=False)) == list(FLOW)
    counts = pd.read_parquet(results.directory / "flow.parquet")["patients"].dropna().tolist()
    assert counts == [900, 700, 600]
    assert min(high - low for high, low in combinations(counts, 2)) >= 10
    for path in [*results.directory.glob("*.*"), *results.directory.glob("figures/*")]:
        assert LAST_DATE not in (pd.read_parquet(path).to_csv() if path.suffix == ".parquet" else path.read_text())


def test_shared_row_counts_are_rounded_or_blank(tmp_path):
    for index, data in enumerate((write_extract(tmp_path / "extract", PLAIN), "simulated:123")):
        prepare.main(str(data), directory := tmp_path / str(index))
        shared, exact = (
            pd.read_parquet(directory / parent / "accounting.parquet")["rows"] for parent in ("", "private")
        )
        assert shared.isna().tolist() == exact.between(1, 9).tolist()
        assert (exact % 10).any()
        assert not (shared % 10).any()
        assert not ((shared - exact).abs() > 5).any()


def test_shared_metrics_of_few_patients_are_blank(results):
    splits, summary = (pd.read_parquet(results.directory / f"{name}.parquet") for name in ("splits", "summary"))
    assert results.summary["auroc_cerebrovascular"].notna().all()
    assert results.splits["recall"].notna().all()
    assert summary.filter(regex="cerebrovascular|which").isna().all(axis=None)
    assert splits["auroc_cerebrovascular"].isna().all()
    assert splits["auroc"].equals(results.splits["auroc"])
    for fit in splits.itertuples():
        test = results.predictions.query("model == @fit.model and split == @fit.split")
        cells = confusion_matrix(test["label"] != "none", test["probability"] >= fit.threshold)
        assert np.isnan(fit.recall) == ((cells > 0) & (cells < 10)).any()
    assert splits["recall"].isna().any()


def test_results_load_without_private_directory(results, tmp_path):
    copy = load_results(shutil.copytree(results.directory, tmp_path / "copy", ignore=shutil.ignore_patterns("private")))
    assert copy.summary["auroc"].equals(results.summary["auroc"])
    assert copy.flow["patients"].isna().sum() == 2
