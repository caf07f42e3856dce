"""Densities on a grid: where it lies, how fine it is, and how a law is read from it."""
