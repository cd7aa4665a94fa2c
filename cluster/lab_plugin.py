"""A hand-written plugin model for the lab and the tests: the log odds are linear in the number of diagnoses."""

import time
from dataclasses import asdict, dataclass

import numpy as np

from mehpan_ray import ModelSpec, Parameter, Scores, TrainOutput

TRANSFORMS = {"log": np.log1p, "sqrt": np.sqrt, None: np.asarray}


@dataclass(frozen=True)
class CountScorer:
    slope: float
    transform: str | None
    outcome_count: int

    def compute_scores(self, histories, vocabulary, rows, thread_count):
        logit = self.slope * TRANSFORMS[self.transform](histories["diagnoses"].lengths[rows].astype(float)) - 2
        return Scores(logit, np.zeros((len(rows), self.outcome_count)), np.zeros((len(rows), 0)))

    def compute_attention(self, histories, vocabulary, rows):
        return None

    def save(self):
        return asdict(self), {}


def fit_count_model(inputs):
    parameters = inputs.parameters
    time.sleep(parameters["delay_seconds"])
    scorer = CountScorer(parameters["slope"], parameters["transform"], len(inputs.outcomes.schema.outcomes))
    vocabulary = inputs.fit_vocabulary(inputs.train_rows)
    logit = scorer.compute_scores(inputs.histories, vocabulary, inputs.validation_rows, 1).logit
    return TrainOutput(
        scorer=scorer,
        vocabulary=vocabulary,
        validation_logit=logit,
        curve=[inputs.compute_validation_loss(logit)],
        patients=len(inputs.train_rows),
    )


COUNT = ModelSpec(
    name="diagnosis_count",
    title="Diagnosis count",
    fit=fit_count_model,
    load=lambda saved: CountScorer(**saved.settings),
    parameters={
        "slope": Parameter(0.1, 0, 1),
        "transform": Parameter("log", choices=tuple(TRANSFORMS)),
        "delay_seconds": Parameter(0.0, 0, 60),
    },
)
