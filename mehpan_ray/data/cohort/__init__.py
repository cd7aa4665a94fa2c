"""Cohort rules, packing, splits and censoring weights."""
