"""Training code that is common to several models: batches, losses, early stopping, calibration and saving."""
