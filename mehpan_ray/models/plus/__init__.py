"""MeHPAN+: a blend of a sparse Bayesian model, boosted trees and a network."""
