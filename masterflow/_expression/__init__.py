"""A user's NumPy function as a graph of scalar operations, and the readers of that graph."""
