"""The Numba building blocks and the threading that several models share."""
