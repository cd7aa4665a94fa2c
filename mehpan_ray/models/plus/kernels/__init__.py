"""The Numba kernels of MeHPAN+."""
