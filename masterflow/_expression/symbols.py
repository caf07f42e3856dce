"""SymPy symbols in a graph, and the SymPy reader.

A symbolic value is a constant that is a float too, so that tracing and its checks run as usual.
SymPy itself is loaded only once a user brings a symbol or asks for a formula.
"""

import fractions
import math
import sys
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from masterflow._errors import UnsupportedError
from masterflow._expression.arrays import constant
from masterflow._expression.graph import Program, Symbolic
from masterflow._expression.operations import OPERATIONS
from masterflow._expression.traced import Traced, as_traced
from masterflow._numerics.arrays import Array

_ROUNDING = 1e-15  # a few units in the last place of a float
# The largest denominators of a fraction, of one under a root, and of a multiple of pi. They are so
# small that a float seldom lies within rounding of such a number by chance.
_FRACTION = 10**6
_UNDER_ROOT = 10**4
_OF_PI = 100


def symbols_in(value: Any) -> set[Any]:
    """The free symbols of an expression, or of an array or a list of them."""
    sympy = sys.modules.get("sympy")
    if sympy is None or (isinstance(value, np.ndarray) and value.dtype != object):
        return set()
    if isinstance(value, np.ndarray):
        return symbols_in(value.tolist())
    if isinstance(value, list):
        return set().union(*map(symbols_in, value))
    return set(value.free_symbols) if isinstance(value, sympy.Expr | sympy.MatrixBase) else set()


def stand_in(expression: Any) -> float:
    """The value of an expression, with each symbol at an arbitrary number near 1/4."""
    sizes = {x: 0.2 + zlib.crc32(x.name.encode()) / 2**32 / 10 for x in symbols_in(expression)}
    numbers = {x: -size if x.is_negative else size for x, size in sizes.items()}
    return complex(expression.subs(numbers) if numbers else expression).real


def as_constants(values: Array) -> Traced:
    """An array of numbers or expressions, as constants."""
    if values.dtype != object:
        return as_traced(values)
    numbers = [Symbolic(stand_in(x), x) for x in values.flat]
    return Traced(constant(np.array(numbers, object).reshape(values.shape)))


def exact(number: Any) -> Any:
    """A float as the simple fraction, or root of one, that it stands for; else digit for digit."""
    import sympy

    if isinstance(number, Symbolic):
        number = number.expression
    if isinstance(number, sympy.Expr):
        return number.xreplace({x: exact(float(x)) for x in number.atoms(sympy.Float)})
    if not math.isfinite(number):
        return sympy.sympify(number)
    number = float(number)
    for power, largest in ((1, _FRACTION), (2, _UNDER_ROOT)):
        target = abs(number) ** power
        guess = fractions.Fraction(target).limit_denominator(largest)
        if math.isclose(guess, target, rel_tol=_ROUNDING * power):
            return sympy.sign(number) * sympy.root(sympy.Rational(guess), power)
    turns = fractions.Fraction(number / math.pi).limit_denominator(_OF_PI)
    if math.isclose(turns * math.pi, number, rel_tol=_ROUNDING):
        return sympy.Rational(turns) * sympy.pi
    return sympy.Rational(repr(number))


def formulas(program: Program, inputs: Sequence[Any]) -> list[Any]:
    """The outputs as expressions. An input that picks a row of a table must be a number."""
    import sympy

    def step(program: Program, position: int, operands: list[Any]) -> Any:
        name, _, payload = program.instructions[position]
        if name == "constant":
            return exact(payload)
        if name == "lookup" and operands[0].is_Integer:
            return exact(payload[0][int(operands[0]), payload[1]])
        if operation := OPERATIONS.get(name):
            return operation.formula(sympy, *operands)
        cause = payload.reason if name == "call" else "an index that depends on the state"
        raise UnsupportedError(f"The rule has no formula, because it uses {cause}.")

    return program.run(inputs, step)
