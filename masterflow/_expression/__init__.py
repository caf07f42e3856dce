"""A user's NumPy function as a graph of array operations, and the readers of that graph."""

from masterflow._expression.complex_maths import FORMULAS
from masterflow._expression.functions import FUNCTIONS
from masterflow._expression.traced import Complex, Traced

# These are written in terms of the classes.
Traced.functions = FUNCTIONS
Complex.formulas = FORMULAS
