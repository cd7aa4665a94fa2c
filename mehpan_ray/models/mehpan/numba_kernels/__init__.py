"""The networks' forward and backward passes on a CPU. Tests compare them with `mehpan.network`."""
