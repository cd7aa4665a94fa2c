import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog

from mehpan_ray.data.schema import Schema
from mehpan_ray.evaluation.privacy import find_group_starts
from mehpan_ray.evaluation.report.participants import build_characteristics, list_flow_steps

SCHEMA = Schema(outcomes=("heart", "stroke"), horizon_days=365)


def tabulate_counts(counts):
    labels, ages = SCHEMA.labels, [30, 55, 70, 85]
    rows = [(labels[j], ages[i]) for (i, j), count in np.ndenumerate(counts) for _ in range(count)]
    cohort = pd.DataFrame(rows, columns=["label", "age"]).assign(sex="unknown", diagnoses=1, medications=1)
    return build_characteristics(cohort, SCHEMA).map(str)


@pytest.mark.parametrize("seed", range(25))
def test_masked_counts_cannot_be_derived(seed):
    """Linear programming finds the minimum and maximum of each masked count."""
    rng = np.random.default_rng(seed)
    counts = rng.choice([0, 1, 2, 9, 12, 40, 300], rng.integers(2, 5, 2), p=[0.1, 0.1, 0.1, 0.1, 0.2, 0.2, 0.2])
    counts[0] = np.maximum(counts[0], 1)
    counts[:, 0] += np.where(np.arange(len(counts)), 1, 100)
    cells = tabulate_counts(counts).iloc[: len(counts) + 1].to_numpy()
    rows, columns = (np.vstack([np.ones(size), np.eye(size)]) for size in counts.shape)
    sums = np.kron(rows, columns)  # a row for each entry of the table with its margins
    expected, masked = sums @ counts.ravel(), cells.ravel() == "masked"
    assert [int(cell.split()[0].replace(",", "")) for cell in cells.ravel()[~masked]] == expected[~masked].tolist()
    small = (expected > 0) & (expected < 10)
    assert masked[small].all()
    for entry in sums[small]:
        minimum, maximum = (
            sign * linprog(sign * entry, A_eq=sums[~masked], b_eq=expected[~masked]).fun for sign in (1, -1)
        )
        assert maximum - minimum >= 9


def test_large_counts_are_not_masked():
    table = tabulate_counts(np.array([[10, 30], [0, 10]]))
    assert table.loc["Age: under 50"].tolist() == ["40 (80%)", "10 (100%)", "30 (75%)"]
    assert not (table == "masked").any(axis=None)


def test_flow_counts_differ_by_at_least_min_cell_size():
    flow = pd.DataFrame({"step": list("abcdef"), "patients": [1003, 1000, 504, 504, 500, 500]})
    assert [step[1:] for step in list_flow_steps(flow)] == [
        ("masked", ""),
        ("1,000", ""),
        ("masked", ""),
        ("masked", ""),
        ("500", "500"),
        ("500", ""),
    ]


@pytest.mark.parametrize("seed", range(10))
def test_curve_groups_have_min_cell_size(seed):
    rng = np.random.default_rng(seed)
    cases, controls = rng.poisson(np.linspace(0, 2, 200)), rng.poisson(np.linspace(9, 0, 200))
    starts = find_group_starts(cases, controls, 100)
    assert len(starts) > 8
    assert min(np.add.reduceat(cases, starts).min(), np.add.reduceat(controls, starts).min()) >= 10
