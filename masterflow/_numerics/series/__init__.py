"""Polynomials, and series in a small parameter."""
