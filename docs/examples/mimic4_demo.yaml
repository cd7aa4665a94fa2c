# The MIMIC-IV demo. Its dates are shifted for each patient, so the index date counts from entry.
source: mimic4_demo
cohort: {index: 0, horizon_days: 365}
