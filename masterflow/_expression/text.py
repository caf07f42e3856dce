"""A graph as a formula, for messages and for printing a model."""

import itertools
from collections.abc import Mapping

from masterflow._expression.graph import Node, kinds_of, walk

_LONGEST = 120  # characters in one term
_SUM, _PRODUCT, _POWER, _ATOM = range(4)  # how tightly a term binds
_INFIX = {
    "add": ("+", _SUM),
    "subtract": ("-", _SUM),
    "gap": ("-", _SUM),
    "multiply": ("*", _PRODUCT),
    "divide": ("/", _PRODUCT),
    "less": ("<", _SUM),
    "less_equal": ("<=", _SUM),
    "equal": ("==", _SUM),
}


def _term(node: Node, operands: list[tuple[str, int]]) -> tuple[str, int]:
    def tight(k: int, level: int) -> str:
        return operands[k][0] if operands[k][1] >= level else f"({operands[k][0]})"

    name = node.name
    if name in ("input", "constant"):
        number = f"{node.payload:g}" if node.is_number else "constant"
        return "data" if name == "input" else number, _ATOM
    if name == "view" and node.size < node.operands[0].size:
        return f"{tight(0, _ATOM)}[{', '.join(x for x, _ in operands[1:]) or '...'}]", _ATOM
    if name == "scale":  # it cancels
        return "1", _ATOM
    if name == "divide" and operands[1][0] == "1":
        return operands[0]
    if name in ("view", "guard"):
        return operands[0]
    if name == "negative":
        return f"-{tight(0, _PRODUCT)}", _SUM
    for k in (0, 1) if name in ("add", "multiply") else ():
        if operands[k][0] == ("0" if name == "add" else "1"):
            return operands[1 - k]
    if name == "multiply" and node.operands[0] is node.operands[1]:
        return f"{tight(0, _ATOM)}**2", _POWER
    if name in _INFIX:
        sign, level = _INFIX[name]
        return f"{tight(0, level)} {sign} {tight(1, level + (sign in '-/'))}", level
    if name == "reduce":
        name = {"add": "sum", "multiply": "prod"}.get(node.payload[0], node.payload[0])
    name = {"call": "untraced_function", "absolute": "abs"}.get(name, name)
    return f"{name}({', '.join(x for x, _ in itertools.islice(operands, 4))})", _ATOM


def formula(node: Node, names: Mapping[str, Node]) -> str:
    """With the names of some nodes. Shapes are left out, and so are the depths of a long term."""
    kinds = kinds_of([node, *names.values()])
    named = {kinds[x]: name for name, x in reversed(list(names.items()))}
    terms: dict[Node, tuple[str, int]] = {}
    for x in walk([node]):
        operands = [terms[k] for k in x.operands]
        if sum(len(text) for text, _ in operands) > _LONGEST:
            operands = [("...", _ATOM) if len(own[0]) > 20 else own for own in operands]
        terms[x] = (named[kinds[x]], _ATOM) if kinds[x] in named else _term(x, operands)
    return terms[node][0]
