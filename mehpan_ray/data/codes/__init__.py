"""Code systems and code sets."""
