# NHANES with linked deaths. The diagnoses are all from one examination, so every outcome is a cause of death.
source: nhanes
cohort:
  entry: hypertension
  exclude: [cardiovascular, cerebrovascular]
  index: 0
  horizon_days: 3650
  data_end: 2019-12-31
  # min_age: 40
  # max_age: 79
  outcomes:
    heart_death: {death_causes: [heart]}
    stroke_death: {death_causes: [stroke]}
