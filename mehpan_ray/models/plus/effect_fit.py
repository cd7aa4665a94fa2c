"""The variational posterior of a set of terms' effects, under a spike-and-slab prior fitted by empirical Bayes."""

import numpy as np

from mehpan_ray.models.plus.kernels.effects import MEASURE_COUNT, PRIOR_SCALES, TermColumns, run_coordinate_ascent_pass
from mehpan_ray.models.plus.likelihood import Likelihood

_SLAB_COUNT = len(PRIOR_SCALES) * MEASURE_COUNT
_EM_ITERATION_COUNT = 10
_PRIOR_INCLUSION_PROBABILITY = 0.05


class EffectPosterior:
    """An effect is zero, or is Gaussian on one measure at one of `PRIOR_SCALES`.

    The prior has a stratum for each band of each kind of term, numbered `kind * band_count + band`. Each stratum has
    its own inclusion probability, and the bands of one kind have a common distribution over scales and measures.
    """

    def __init__(
        self, likelihood: Likelihood, columns: TermColumns, strata: np.ndarray, term_counts: np.ndarray
    ) -> None:
        """`strata` holds each term's stratum, and `term_counts` is [kind, band]."""
        self.likelihood = likelihood
        self.columns = columns
        self._strata = strata
        self._term_counts = term_counts
        prior = np.full(1 + _SLAB_COUNT, _PRIOR_INCLUSION_PROBABILITY / _SLAB_COUNT)
        prior[0] = 1 - _PRIOR_INCLUSION_PROBABILITY
        self._prior = np.tile(prior, (*term_counts.shape, 1))
        self.means = np.zeros((len(strata), MEASURE_COUNT), np.float32)
        self._evidence = np.ones((len(strata), 1 + _SLAB_COUNT))

    def _get_prior(self) -> np.ndarray:
        """Return [term, component]: the probability of no effect, then of each scale and measure."""
        return self._prior.reshape(-1, 1 + _SLAB_COUNT)[self._strata]

    def compute_inclusion_probabilities(self) -> np.ndarray:
        """Return each term's posterior probability of a nonzero effect."""
        posterior = self._get_prior() * self._evidence
        return posterior[:, 1:].sum(1) / posterior.sum(1)

    def update_effects(self, rng: np.random.Generator) -> None:
        """Run one coordinate ascent pass, then refit the prior."""
        patient_counts = np.diff(self.columns.offsets)
        terms = np.flatnonzero(patient_counts)
        # Frequent terms go first, in a randomized order, so that none always absorbs a correlated term's effect.
        order = terms[np.argsort(-patient_counts[terms] * rng.lognormal(size=len(terms)))]
        prior = self._get_prior()
        run_coordinate_ascent_pass(self.columns, order, prior, self.likelihood.state, self.means, self._evidence)
        strata = self._strata[terms]
        self._fit_prior([self._evidence[terms[strata == stratum]] for stratum in range(self._term_counts.size)])

    def _fit_prior(self, evidence_by_stratum: list[np.ndarray]) -> None:
        """Run expectation-maximization, with pseudocounts that keep every probability positive."""
        for _ in range(_EM_ITERATION_COUNT):
            strata = zip(evidence_by_stratum, self._prior.reshape(len(evidence_by_stratum), -1), strict=True)
            expected_counts = [prior * (1 / (evidence @ prior) @ evidence) for evidence, prior in strata]
            slab_counts = np.reshape(expected_counts, self._prior.shape)[..., 1:]
            inclusion = (slab_counts.sum(2, keepdims=True) + 0.1) / (self._term_counts[..., None] + 5)
            mixture = slab_counts.sum(1, keepdims=True) + 0.02
            self._prior = np.concatenate([1 - inclusion, inclusion * mixture / mixture.sum(2, keepdims=True)], 2)
