"""The models on code counts."""
