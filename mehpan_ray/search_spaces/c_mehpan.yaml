# The convolutional model, with each of its three reductions over time.
models: [c_mehpan_sum, c_mehpan_weighted, c_mehpan_last]
trials: 20
parameters:
  embedding_size: [16, 32, 64]
  conv_layers: [1, 2, 3]
  kernel_size: [2, 3, 5]
  binary_weight: {low: 0.7, high: 1.4, log: true}
  multiclass_weight: {low: 0.2, high: 3, log: true}
  learning_rate: {low: 0.0015, high: 0.012, log: true}
  weight_decay: {low: 0.003, high: 0.3, log: true}
  code_penalty: {low: 0.015, high: 0.08, log: true}
  dropout: {low: 0, high: 0.3}
