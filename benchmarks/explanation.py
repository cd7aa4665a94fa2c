"""Measures whether the explanations identify the events that a model uses, and the simulator's planted codes.

    python -m benchmarks.explanation [--patients 20000] [--models ...]

For 300 new patients, the five events with the largest contributions are removed, and then five at random. The
cohort's 20 top-ranked diagnoses are compared with the planted ones.
"""

import argparse

import numpy as np
import pandas as pd
from scipy.special import logit

from benchmarks.runs import fit_final_model
from mehpan_ray.data.simulator.generate import planted_codes, simulate
from mehpan_ray.inference.explainer import Explainer
from mehpan_ray.inference.ranking import rank_codes
from mehpan_ray.models.explanation import replace_inputs

REMOVED_EVENT_COUNT = 5
TOP_CODE_COUNT = 20


def compute_log_odds(predictor, histories):
    return logit(predictor.predict(histories)["probability"])


def measure_removal_effects(predictor, histories):
    """Return the mean absolute change in log odds when each patient's top-ranked or random events are removed."""
    explainer = Explainer(predictor, histories, {})
    events = pd.concat(explainer.explain_batches(np.arange(len(histories))), ignore_index=True)
    events = events.join(explainer.entries["table"], on="entry")
    baseline = compute_log_odds(predictor, histories)
    priorities = {"top": events["contribution"].abs(), "random": np.random.default_rng(0).random(len(events))}
    effects = {}
    for name, priority in priorities.items():
        ranks = pd.Series(priority).groupby(events["row"]).rank(method="first", ascending=False)
        remaining = {
            table: table_events.filter_events((ranks[events["table"] == table] > REMOVED_EVENT_COUNT).to_numpy())
            for table, table_events in histories.events_by_table.items()
        }
        effects[name] = np.abs(compute_log_odds(predictor, replace_inputs(histories, remaining)) - baseline).mean()
    return effects | {"top / random": effects["top"] / effects["random"]}


def count_planted_codes(predictor, histories):
    """Return how many of the top-ranked diagnoses are planted and have the right sign, and the count by chance."""
    ranking = rank_codes(predictor, histories).query("table == 'diagnoses'")
    planted_effects = planted_codes()[0]
    has_right_sign = ranking["code"].map(planted_effects) * ranking["contribution"] > 0
    return {
        f"planted, right sign, of top {TOP_CODE_COUNT}": has_right_sign.head(TOP_CODE_COUNT).sum(),
        "planted by chance": TOP_CODE_COUNT * ranking["code"].isin(planted_effects).mean(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--patients", type=int, default=20_000)
    parser.add_argument("--models", nargs="+", default=["r_mehpan", "c_mehpan_sum", "logistic", "mehpan_plus"])
    arguments = parser.parse_args()
    cohort = simulate(arguments.patients).cohort()
    new_histories = simulate(300, seed=1).cohort().histories
    results = {}
    for model in arguments.models:
        predictor = fit_final_model(cohort, model)
        results[model] = measure_removal_effects(predictor, new_histories) | count_planted_codes(
            predictor, cohort.histories
        )
    print(f"Fitted on {arguments.patients:,} simulated patients, with default settings")
    print(pd.DataFrame(results).round(2))


if __name__ == "__main__":
    main()
