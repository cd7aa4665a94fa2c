"""The ten-year PREVENT base equations: Khan et al., Circulation 2024;149:430-449, supplemental table S12A."""

from typing import NamedTuple

import numpy as np

AGE_RANGE = 30, 79
MEASUREMENT_RANGES = {  # that the equations were developed for, by analyte
    "sbp": (90, 200),
    "total_cholesterol": (130, 320),
    "hdl": (20, 100),
    "egfr": (15, 140),
    "bmi": (18.5, 39.9),
}
_CHOLESTEROL_MMOL_PER_MG_DL = 0.02586
_EQUATIONS = "total_cvd", "ascvd", "heart_failure"
# For each of _EQUATIONS, the female and then the male coefficient. A term with a * is a product.
_COEFFICIENTS = {
    "intercept": (-3.307728, -3.031168, -3.819975, -3.500655, -4.310409, -3.946391),
    "unclipped_age": (0.7939329, 0.7688528, 0.719883, 0.7099847, 0.8998235, 0.8972642),
    "non_hdl": (0.0305239, 0.0736174, 0.1176967, 0.1658663, 0, 0),
    "hdl": (-0.1606857, -0.0954431, -0.151185, -0.1144285, 0, 0),
    "low_sbp": (-0.2394003, -0.4347345, -0.0835358, -0.2837212, -0.4559771, -0.6811466),
    "high_sbp": (0.3600781, 0.3362658, 0.3592852, 0.3239977, 0.3576505, 0.3634461),
    "diabetes": (0.8667604, 0.7692857, 0.8348585, 0.7189597, 1.038346, 0.923776),
    "smoking": (0.5360739, 0.4386871, 0.4831078, 0.3956973, 0.583916, 0.5023736),
    "low_bmi": (0, 0, 0, 0, -0.0072294, -0.0485841),
    "high_bmi": (0, 0, 0, 0, 0.2997706, 0.3726929),
    "low_egfr": (0.6045917, 0.5378979, 0.4864619, 0.3690075, 0.7451638, 0.6926917),
    "high_egfr": (0.0433769, 0.0164827, 0.0397779, 0.0203619, 0.0557087, 0.0251827),
    "antihypertensive": (0.3151672, 0.288879, 0.2265309, 0.2036522, 0.3534442, 0.2980922),
    "statin": (-0.1477655, -0.1337349, -0.0592374, -0.0865581, 0, 0),
    "antihypertensive*high_sbp": (-0.0663612, -0.0475924, -0.0395762, -0.0322916, -0.0981511, -0.0497731),
    "statin*non_hdl": (0.1197879, 0.150273, 0.0844423, 0.114563, 0, 0),
    "age*non_hdl": (-0.0819715, -0.0517874, -0.0567839, -0.0300005, 0, 0),
    "age*hdl": (0.0306769, 0.0191169, 0.0325692, 0.0232747, 0, 0),
    "age*high_sbp": (-0.0946348, -0.1049477, -0.1035985, -0.0927024, -0.0946663, -0.1289201),
    "age*diabetes": (-0.27057, -0.2251948, -0.2417542, -0.2018525, -0.3581041, -0.3040924),
    "age*smoking": (-0.078715, -0.0895067, -0.0791142, -0.0970527, -0.1159453, -0.1401688),
    "age*high_bmi": (0, 0, 0, 0, -0.003878, 0.0068126),
    "age*low_egfr": (-0.1637806, -0.1543702, -0.1671492, -0.1217081, -0.1884289, -0.1797778),
}


class RiskFactors(NamedTuple):
    """Each is float64 [patient]. A condition or a drug is 1 or 0."""

    age: np.ndarray  # years
    male: np.ndarray  # a fraction interpolates between the two sexes' logits
    sbp: np.ndarray  # mmHg
    total_cholesterol: np.ndarray  # mg/dL
    hdl: np.ndarray  # mg/dL
    egfr: np.ndarray  # mL/min/1.73m2
    bmi: np.ndarray  # kg/m2
    diabetes: np.ndarray
    smoking: np.ndarray
    antihypertensive: np.ndarray
    statin: np.ndarray


def compute_prevent_logit(factors: RiskFactors, equation: str) -> np.ndarray:
    """Return the log odds of the ten-year risk. Values are clipped to their ranges, except in age's main effect."""
    sbp, total, hdl, egfr, bmi = (getattr(factors, name).clip(*limits) for name, limits in MEASUREMENT_RANGES.items())
    terms = factors._asdict() | {
        "intercept": np.ones(len(sbp)),
        "unclipped_age": (factors.age - 55) / 10,
        "age": (factors.age.clip(*AGE_RANGE) - 55) / 10,
        "non_hdl": (total - hdl) * _CHOLESTEROL_MMOL_PER_MG_DL - 3.5,
        "hdl": (hdl * _CHOLESTEROL_MMOL_PER_MG_DL - 1.3) / 0.3,
        "low_sbp": (np.minimum(sbp, 110) - 110) / 20,
        "high_sbp": (np.maximum(sbp, 110) - 130) / 20,
        "low_bmi": (np.minimum(bmi, 30) - 25) / 5,
        "high_bmi": (np.maximum(bmi, 30) - 30) / 5,
        "low_egfr": (60 - np.minimum(egfr, 60)) / 15,
        "high_egfr": (90 - np.maximum(egfr, 60)) / 15,
    }
    index = 2 * _EQUATIONS.index(equation)
    logit = np.zeros(len(sbp))
    for term, coefficients in _COEFFICIENTS.items():
        female, male = coefficients[index : index + 2]
        logit += (female + factors.male * (male - female)) * np.prod([terms[name] for name in term.split("*")], 0)
    return logit


def compute_egfr(creatinine: np.ndarray, age: np.ndarray, male: np.ndarray) -> np.ndarray:
    """Return the CKD-EPI 2021 estimate from `creatinine` in mg/dL, as PREVENT uses it."""
    ratio = creatinine / np.interp(male, [0, 1], [0.7, 0.9])
    exponent = np.where(ratio < 1, np.interp(male, [0, 1], [-0.241, -0.302]), -1.2)
    return 142 * ratio**exponent * 0.9938**age * np.interp(male, [0, 1], [1.012, 1])
