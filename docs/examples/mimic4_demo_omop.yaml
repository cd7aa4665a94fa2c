# The MIMIC-IV demo in OMOP.
# It has no anchor_year_group for its shifted dates, so `prepare` counts the cohort and a landmark sweep is refused.
source: mimic4_demo_omop
cohort: {index: 0, horizon_days: 365}
