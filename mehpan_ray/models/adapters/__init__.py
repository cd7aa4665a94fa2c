"""Adapters that make a ModelSpec from a user's model."""
