import numpy as np
import pytest

from mehpan_ray.data.packed import Fold
from mehpan_ray.data.simulator.generate import simulate


@pytest.fixture(scope="package")
def cohort():
    return simulate(900, censoring=0.1).cohort()


@pytest.fixture(scope="package")
def fold(cohort):
    from mehpan_ray.data.cohort.censoring import compute_kaplan_meier_weights

    rows = np.arange(900)
    weight = compute_kaplan_meier_weights(cohort.outcomes, rows[:700])
    return Fold(train=rows[:550], validation=rows[550:700], test=rows[700:], weight=weight)
