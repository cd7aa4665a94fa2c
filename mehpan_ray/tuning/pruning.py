"""Pruning: a search trial stops once its extrapolated loss cannot beat the best trial's.

Trials are not ranked at equal epochs, because trials that learn slowly often reach the lowest loss.
"""

import math
from collections.abc import Sequence

MIN_STEP_COUNT = 100  # a network's loss can be flat for this many optimizer steps
FOLD_NOISE = 0.01  # the difference between two equally good trials' losses on one inner fold of a small pool
_EXTRAPOLATED_EPOCH_COUNT = 2
_SLOPE_EPOCH_COUNT = 2


def should_prune(
    curve: Sequence[float], *, steps_per_epoch: float, fold_losses: Sequence[float], best_fold_losses: Sequence[float]
) -> bool:
    """`curve` is the current inner fold's loss by epoch, and `fold_losses` are this trial's on the earlier folds."""
    if len(curve) < 2 or len(curve) * steps_per_epoch < MIN_STEP_COUNT:
        return False
    window = min(_SLOPE_EPOCH_COUNT, len(curve) - 1)
    extrapolated_loss = min(curve) - _EXTRAPOLATED_EPOCH_COUNT * (min(curve[:-window]) - min(curve)) / window
    fold_count = len(fold_losses) + 1
    margin = FOLD_NOISE * math.sqrt(len(best_fold_losses) - fold_count)
    return sum(fold_losses) + extrapolated_loss > sum(best_fold_losses[:fold_count]) + margin
