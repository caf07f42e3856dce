"""Integrals: nodes and weights, splines, and normal probabilities."""
