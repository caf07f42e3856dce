"""A user's NumPy function as a graph of array operations, and the readers of that graph."""

from masterflow._expression.functions import FUNCTIONS
from masterflow._expression.traced import Traced

Traced.functions = FUNCTIONS  # they are written in terms of the class
