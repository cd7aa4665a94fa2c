"""Seeded hypertension patients whose true risk is known."""
