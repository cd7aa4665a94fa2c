# The MIMIC-IV demo in MEDS, as one Parquet file.
source: mimic4_demo_meds
cohort: {index: 0, horizon_days: 365}
