"""The rows of a table that are unlike the others. A sample may miss them, and should not."""

from collections.abc import Iterable

import numpy as np

from masterflow._cost import in_numpy, spend
from masterflow._expression.graph import Program
from masterflow._numerics.arrays import Floats, Integers, pieces

_NOTABLE = 0.01  # of the variance of a column, in one row
_FAR = 100  # an oddness, which a normal value has at ten standard deviations
_MOST = 64  # rows; each joins every sampled average


@np.errstate(all="ignore")
def oddness(programs: Iterable[Program], chances: Floats) -> Floats:
    """For each atom, the squared standard scores of its rows in the tables of that length."""
    size = len(chances)
    total = np.zeros(size)
    tables = {
        id(table): np.asarray(table, float).reshape(size, -1)
        for program in programs
        for position, (name, _, table) in program.body()
        if name == "constant" and program.shapes[position][:1] == (size,)
    }
    for table in tables.values():
        spend(in_numpy(4, table.size))
        mean = chances @ table
        rows = [*pieces(size, 2**16 // table.shape[1] + 1)]  # so that no copy of it is made
        variance = sum(chances[own] @ (table[own] - mean) ** 2 for own in rows)
        for own in rows:
            total[own] += (table[own] - mean) ** 2 @ np.nan_to_num(1 / variance, posinf=0)
    return total


def outliers(programs: Iterable[Program], chances: Floats) -> Integers:
    """The few atoms that are far out, and that each carry a notable share of a variance."""
    scores = oddness(programs, chances)
    found = np.flatnonzero((scores > _FAR + chances @ scores * 2) & (chances * scores > _NOTABLE))
    return found[np.argsort(-scores[found])[:_MOST]]
