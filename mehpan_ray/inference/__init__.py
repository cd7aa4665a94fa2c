"""Scoring, explanation and external validation with a run's saved models."""
