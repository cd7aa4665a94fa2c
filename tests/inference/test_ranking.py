import numpy as np
import pandas as pd

from benchmarks.explanation import count_planted_codes, measure_removal_effects
from mehpan_ray.data.simulator.generate import simulate
from mehpan_ray.inference.ranking import rank_codes


def test_explain_events_top_ranks_have_three_times_random_effect(saved_run):
    histories = simulate(100, seed=1).cohort().histories
    assert measure_removal_effects(saved_run.predictors["r_mehpan"], histories)["top / random"] >= 3


def test_rank_codes_recovers_planted_codes(saved_run):
    histories = simulate(500, seed=1).cohort().histories
    planted_count, chance_count = count_planted_codes(saved_run.predictors["logistic"], histories).values()
    assert planted_count >= max(12, 2 * chance_count)


def test_rank_codes_omits_codes_of_under_ten_patients(saved_run):
    cohort = simulate(153, seed=1).cohort()
    ranked = rank_codes(saved_run.predictors["logistic"], cohort.histories).query("table == 'diagnoses'")
    events = cohort.histories["diagnoses"]
    patient_counts = (
        pd.Series(np.repeat(np.arange(153), events.lengths)).groupby(events.vocabulary[events.code]).nunique()
    )
    assert set(ranked.code) == set(patient_counts.index[patient_counts >= 10])
    assert set((ranked.share * 153).round()) <= {*range(10, 153, 10), 153}
