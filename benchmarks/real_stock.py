"""The stock models of real.py: what a few lines of scikit-learn or LightGBM achieve, with none of our features.

They read log counts of codes, of kinds of visit, of chapters (a code's first character) and of all events. Where the
study has them, they also read age, sex and each measurement's last value, standardized, with missingness indicators.
They train on the validation patients too.
"""

import numpy as np
from lightgbm import LGBMClassifier
from scipy import sparse
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from mehpan_ray.data.packed import Cohort, Fold
from mehpan_ray.data.schema import STATIC_FEATURES

STOCK_MODELS = {
    "stock_ridge": lambda seed: LogisticRegression(alpha=1 / 0.03, max_iter=1000),
    "stock_forest": lambda seed: RandomForestClassifier(200, min_samples_leaf=10, random_state=seed),
    "stock_lightgbm": lambda seed: LGBMClassifier(
        n_estimators=200, num_leaves=6, learning_rate=0.02, random_state=seed, n_jobs=1, verbosity=-1
    ),
}


def build_stock_features(cohort: Cohort, train_rows: np.ndarray) -> sparse.csr_matrix:
    patient_count = len(cohort.histories)
    blocks = []
    numeric = [values[:, None] for name, values in cohort.histories.static_features.items() if name in STATIC_FEATURES]
    for events in cohort.histories.tables:
        if not len(events.code):
            continue
        patient = np.repeat(np.arange(patient_count), events.lengths)
        if events.value is not None:
            numeric.append(np.full((patient_count, len(events.vocabulary)), np.nan))
            numeric[-1][patient, events.code] = events.value
            continue
        chapter = np.unique(events.vocabulary.astype("U1"), return_inverse=True)[1][events.code]
        for column in (events.code, events.kind, chapter, np.zeros_like(patient)):
            shape = patient_count, int(column.max()) + 1
            blocks.append(sparse.csr_matrix((np.ones(len(patient)), (patient, column)), shape).log1p())
    if numeric:
        scaler = make_pipeline(SimpleImputer(strategy="median", add_indicator=True), StandardScaler())
        blocks.append(sparse.csr_matrix(scaler.fit(np.hstack(numeric)[train_rows]).transform(np.hstack(numeric))))
    return sparse.hstack(blocks, format="csr")


def predict_with_stock_model(model: str, cohort: Cohort, fold: Fold, seed: int) -> np.ndarray:
    """Return the test patients' probabilities."""
    rows = np.union1d(fold.train, fold.validation)
    rows = rows[fold.weight[rows] > 0]
    features = build_stock_features(cohort, rows)
    estimator = STOCK_MODELS[model](seed)
    estimator.fit(features[rows], cohort.outcomes.is_case[rows], sample_weight=fold.weight[rows])
    return estimator.predict_proba(features[fold.test])[:, 1]
