import pytest

from mehpan_ray.tuning.pruning import should_prune


@pytest.mark.parametrize(
    ("curve", "expected"),
    [
        ([0.9], False),
        ([0.50, 0.46], False),  # two more epochs at 0.04 each reach 0.38
        ([0.50, 0.48], True),
        ([0.60, 0.50, 0.51], False),  # one epoch without improvement
        ([0.60, 0.50, 0.51, 0.52], True),
        ([0.39, 0.40, 0.41], False),  # the best trial runs until early stopping
    ],
)
def test_should_prune_extrapolates_loss(curve, expected):
    assert should_prune(curve, steps_per_epoch=50, fold_losses=[], best_fold_losses=[0.405]) == expected


@pytest.mark.parametrize(("epoch_count", "expected"), [(9, False), (10, True)])
def test_should_prune_waits_for_min_step_count(epoch_count, expected):
    assert should_prune([0.5] * epoch_count, steps_per_epoch=10, fold_losses=[], best_fold_losses=[0.4]) == expected


@pytest.mark.parametrize(
    ("best_fold_losses", "fold_losses", "loss", "expected"),
    [
        ([0.40, 0.30], [], 0.405, False),
        ([0.40], [], 0.405, True),
        ([0.40, 0.30], [0.38], 0.31, False),
        ([0.40, 0.30], [0.405], 0.298, True),
    ],
)
def test_should_prune_sums_folds_with_a_margin_for_those_remaining(best_fold_losses, fold_losses, loss, expected):
    actual = should_prune([loss] * 3, steps_per_epoch=50, fold_losses=fold_losses, best_fold_losses=best_fold_losses)
    assert actual == expected
