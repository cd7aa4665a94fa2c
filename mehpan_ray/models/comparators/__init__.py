"""The comparators that a clinician asks for: age and sex, a published equation, and the study's existing scores."""
