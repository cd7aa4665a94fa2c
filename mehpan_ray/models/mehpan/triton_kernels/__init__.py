"""A whole training step of R-MeHPAN and C-MeHPAN as Triton kernels. Tests compare them with `mehpan.network`.

- Events are not padded. The sequences of a batch are concatenated in `[stream, capacity, feature]` buffers.
- A launch's arguments do not depend on the batch's lengths, so one CUDA graph serves every batch.
- Gradients are summed in 64-bit fixed point, so the order in which a GPU runs the programs cannot change a result.
"""
