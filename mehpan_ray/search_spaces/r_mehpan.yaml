# The recurrent model alone.
models: [r_mehpan]
trials: 20
parameters:
  embedding_size: [16, 32, 64]
  gru_width: [16, 32, 64]
  binary_weight: {low: 0.7, high: 1.4, log: true}
  multiclass_weight: {low: 0.2, high: 3, log: true}
  learning_rate: {low: 0.0015, high: 0.012, log: true}
  weight_decay: {low: 0.003, high: 0.3, log: true}
  code_penalty: {low: 0.015, high: 0.08, log: true}
  dropout: {low: 0, high: 0.3}
