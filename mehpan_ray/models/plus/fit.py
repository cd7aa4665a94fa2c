"""One fit of `mehpan_plus`, which blends a stack, a sparse model and a network. It runs on the CPU.

The sparse model and the network read the timing and order of events. They need many cases, so they get weight only
where the validation patients show that they add to the stack.
"""

import numpy as np
from scipy.special import logsumexp, softmax

from mehpan_ray.models.plus.likelihood import Likelihood, compute_onset_levels
from mehpan_ray.models.plus.network_trainer import train_plus_network
from mehpan_ray.models.plus.scorer import STACK_ALONE, PlusScorer
from mehpan_ray.models.plus.sparse_fit import fit_sparse_model
from mehpan_ray.models.plus.sparse_model import SparseModel
from mehpan_ray.models.plus.stack import fit_stack
from mehpan_ray.models.plus.terms import HistoryEncoder
from mehpan_ray.training.epochs import TrainingContext
from mehpan_ray.training.fit_inputs import FitInputs, TrainOutput
from mehpan_ray.training.one_vs_rest import build_classifier_targets

_BLEND_WEIGHT_GRID = np.array([(i, k, 20 - i - k) for i in range(21) for k in range(21 - i)]) / 20
_MIN_LOG_BAYES_FACTOR = 1.5  # of the blend over the stack alone; the network's early stopping favors the blend


def _fit_outcome_classifiers(inputs: FitInputs, encoder: HistoryEncoder) -> list[SparseModel]:
    is_case, weight = inputs.get_labels_and_weights(inputs.train_rows)
    case_rows = inputs.train_rows[is_case]
    classifiers = []
    for target in build_classifier_targets(inputs.outcomes, case_rows):
        likelihood = Likelihood(target.astype(np.int64), weight[is_case])
        classifiers.append(fit_sparse_model(encoder, case_rows, likelihood, max_rules=0, seed=inputs.seed))
    return classifiers


def fit_blend_weights(inputs: FitInputs, component_logits: np.ndarray) -> list[float]:
    """Return the posterior mean under a uniform prior, or STACK_ALONE unless the validation patients favor a blend."""

    def compute_log_likelihood(weights: np.ndarray) -> float:
        return -len(inputs.validation_rows) * inputs.compute_validation_loss(weights @ component_logits)

    log_likelihoods = np.array([compute_log_likelihood(weights) for weights in _BLEND_WEIGHT_GRID])
    log_evidence = logsumexp(log_likelihoods) - np.log(len(log_likelihoods))
    if log_evidence - compute_log_likelihood(np.array(STACK_ALONE)) < _MIN_LOG_BAYES_FACTOR:
        return STACK_ALONE
    return (softmax(log_likelihoods) @ _BLEND_WEIGHT_GRID).tolist()


def train_plus(inputs: FitInputs) -> TrainOutput:
    """The curve is the blend's loss, at its final weights, with the network as it was after each epoch.

    The network stops early on its own loss, so the score is a point of the curve but not always its minimum.
    """
    context = TrainingContext.from_inputs(inputs)
    rows = inputs.train_rows
    encoder = HistoryEncoder(inputs.histories, context.vocabulary)
    is_case, weight = inputs.get_labels_and_weights(rows)
    levels = compute_onset_levels(is_case, inputs.outcomes.follow_up_days[rows], inputs.parameters["onset_bands"])
    sparse_model = fit_sparse_model(
        encoder, rows, Likelihood(levels, weight), max_rules=inputs.parameters["max_rules"], seed=inputs.seed
    )
    sparse_logit = encoder.map_batches(sparse_model.compute_logit, inputs.validation_rows)
    network, history, epoch_logits = train_plus_network(inputs, context, encoder, levels)
    # Last, because the heap that it frees is not returned to the system, and would add to the sparse model's peak.
    stack, out_of_fold_logit = fit_stack(inputs, context.vocabulary)
    train_logit, stack_logit = np.split(out_of_fold_logit, [len(rows)])
    if inputs.fold.scores_trial:
        stack_logit = stack.compute_logit(inputs.histories, context.vocabulary, inputs.validation_rows)
    blend_weights = fit_blend_weights(inputs, np.array([sparse_logit, stack_logit, history.logit]))

    def blend_logits(network_logit: np.ndarray) -> np.ndarray:
        return np.dot(blend_weights, [sparse_logit, stack_logit, network_logit])

    scorer = PlusScorer(
        sparse_model=sparse_model,
        stack=stack,
        network=network,
        blend_weights=blend_weights,
        outcome_classifiers=_fit_outcome_classifiers(inputs, encoder),
    )
    validation_logit = blend_logits(history.logit)
    return TrainOutput(
        scorer=scorer,
        vocabulary=context.vocabulary,
        validation_logit=validation_logit,
        curve=[inputs.compute_validation_loss(blend_logits(logit)) for logit in epoch_logits],
        patients=len(context.rows),
        pruned=history.pruned,
        score=inputs.compute_validation_loss(validation_logit),
        train_logit=train_logit if blend_weights == STACK_ALONE else None,
    )
