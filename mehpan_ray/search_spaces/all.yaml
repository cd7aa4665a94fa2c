# Every model. A parameter that each fit chooses by cross-validation is left out.
models: [record_length, age_sex, prevent, logistic, svm, random_forest, lightgbm,
         r_mehpan, c_mehpan_sum, c_mehpan_weighted, c_mehpan_last, mehpan_plus]
trials: 20
parameters:
  min_code_patients: [1, 3, 10]
  embedding_size: [16, 32, 64]
  gru_width: [16, 32, 64]
  conv_layers: [1, 2, 3]
  kernel_size: [2, 3, 5]
  binary_weight: {low: 0.7, high: 1.4, log: true}
  multiclass_weight: {low: 0.2, high: 3, log: true}
  learning_rate: {low: 0.0015, high: 0.012, log: true}
  weight_decay: {low: 0.003, high: 0.3, log: true}
  code_penalty: {low: 0.015, high: 0.08, log: true}
  dropout: {low: 0, high: 0.3}
  svm_c: {low: 0.01, high: 10, log: true}
  svm_gamma: {low: 0.1, high: 5, log: true}
  forest_min_leaf: [auto, 5, 20, 80]
  timed_counts: [0, 1]
  boost_min_leaf: {low: 10, high: 150, log: true}
  boost_feature_share: {low: 0.05, high: 0.8, log: true}
  boost_l2: {low: 3, high: 300, log: true}
