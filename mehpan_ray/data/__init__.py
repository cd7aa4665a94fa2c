"""Reads an extract, selects the cohort and packs its histories into arrays."""
