# Synthea's 1,000 patients in OMOP. Few with hypertension go on to an outcome, so every patient enters.
source: synthea_omop_1k
cohort: {entry: any, index: 1999-01-01, horizon_days: 6940}
