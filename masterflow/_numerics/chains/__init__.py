"""Finite Markov chains: where they go, in the long run and step by step."""
