"""A sweep with --split-by, without Ray."""

from dataclasses import replace

import numpy as np
import pytest

from mehpan_ray import load_results
from mehpan_ray.data.simulator.generate import simulate
from mehpan_ray.errors import UserError
from mehpan_ray.evaluation.recommendation import describe_recommendation
from mehpan_ray.evaluation.report.groups import build_group_tables, draw_forest
from mehpan_ray.evaluation.subgroups import list_group_cautions
from mehpan_ray.tuning.config import SweepConfig

SITES = ["<north>", "east", "south"]


@pytest.mark.parametrize("options", [{"splits": 3}, {"nested": True}, {"temporal": True}])
def test_split_by_excludes_other_kinds_of_split(options):
    with pytest.raises(UserError, match="Leave --splits, --nested and --temporal out"):
        SweepConfig(split_by="site", **options)


def test_each_split_tests_one_site_and_chooses_its_model_without_it(sweep, plugin_path, monkeypatch):
    other_path = plugin_path.with_name("other.py")
    other_path.write_text(plugin_path.read_text().replace('"diagnosis_count"', '"same_count"'))
    cohort = simulate(600).cohort()
    site = np.resize(SITES, 600)
    site[np.flatnonzero(cohort.outcomes.is_case)[::2]] = "east"
    groups = {"site": site}
    monkeypatch.setattr("mehpan_ray.tuning.run.load_cohort", lambda *_, **__: replace(cohort, groups=groups))
    options = {"models": ["other.py:COUNT", "mine.py:COUNT"], "trials": 0, "splits": None, "split_by": "site"}
    assert "3 splits, each testing one site" in sweep.run(**options)

    results = load_results(sweep.run_directory)
    tested = results.predictions.merge(results.cohort, on="patient_id").groupby("split")["group:site"].unique()
    assert tested.map(list).tolist() == [[name] for name in SITES]
    assert results.run["recommendation"]["models_by_split"] == ["diagnosis_count"] * 3
    assert "All chose" in describe_recommendation(results)
    table = build_group_tables(results)["test_groups"]
    assert [cell.text for cell in table["Patients"]] == [str((site == name).sum()) for name in SITES]
    aurocs = results.splits.query("model == 'diagnosis_count'")["auroc"]
    assert [cell.text for cell in table["AUROC"]] == [f"{auroc:.3f}" for auroc in aurocs]
    assert "site east (too low" in (cautions := " ".join(list_group_cautions(results)))
    assert "Observed / expected differs between the values of site" in cautions
    assert b"&lt;north&gt;" in draw_forest(results)
    results.run["recommendation"] |= {"is_blind": False, "models_by_split": ["same_count", *["diagnosis_count"] * 2]}
    assert f"each split's own choice is {aurocs.mean():.3f}" in describe_recommendation(results)

    assert "keeps its earlier work" not in sweep.run(**options)
    assert not sweep.started_jobs
    groups["site"] = np.roll(site, 1)
    with pytest.raises(UserError, match=r"split_by\.checksum was"):
        sweep.run(**options)
