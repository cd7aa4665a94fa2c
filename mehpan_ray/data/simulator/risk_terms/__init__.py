"""The terms of the simulated log odds, by the events that they read. Planted effects come from fixed seeds."""
