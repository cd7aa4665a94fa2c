"""Metrics, intervals, the results files and the report."""
