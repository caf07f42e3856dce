"""A graph as a formula, for messages and for printing a model."""

from collections.abc import Mapping

from masterflow._expression.graph import Node, fold, kinds_of, operation_of

# So that a formula fits a message: past so many characters in all, longer operands become "...".
_LONGEST_TERM = 120
_LONGEST_OPERAND = 20
_MOST_ARGUMENTS = 4

_SUM, _PRODUCT, _POWER, _ATOM = range(4)  # the levels of precedence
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
_FUNCTIONS = {"add": "sum", "multiply": "prod", "call": "untraced_function", "absolute": "abs"}

Term = tuple[str, int]  # the text, and its precedence


def _bracketed(term: Term, level: int) -> str:
    text, precedence = term
    return text if precedence >= level else f"({text})"


def _term(node: Node, terms: list[Term]) -> Term:
    if sum(len(text) for text, _ in terms) > _LONGEST_TERM:
        terms = [("...", _ATOM) if len(x[0]) > _LONGEST_OPERAND else x for x in terms]
    texts = [text for text, _ in terms]
    match node.name, texts:
        case "input", _:
            return "data", _ATOM
        case "constant", _:
            return f"{node.payload:g}" if node.is_number else "constant", _ATOM
        case "scale", _:  # it cancels
            return "1", _ATOM
        case "view", [_, *indices] if node.size < node.operands[0].size:
            return f"{_bracketed(terms[0], _ATOM)}[{', '.join(indices) or '...'}]", _ATOM
        case ("add", ["0", _]) | ("multiply", ["1", _]):
            return terms[1]
        case ("add", [_, "0"]) | ("multiply" | "divide", [_, "1"]) | ("view" | "guard", _):
            return terms[0]
        case "negative", _:
            return f"-{_bracketed(terms[0], _PRODUCT)}", _SUM
    if node.is_square:
        return f"{_bracketed(terms[0], _ATOM)}**2", _POWER
    if node.name in _INFIX:
        sign, level = _INFIX[node.name]
        right = _bracketed(terms[1], level + 1 if sign in "-/" else level)
        return f"{_bracketed(terms[0], level)} {sign} {right}", level
    name = "scan" if node.name == "scan" else operation_of(node)
    return f"{_FUNCTIONS.get(name, name)}({', '.join(texts[:_MOST_ARGUMENTS])})", _ATOM


def formula(node: Node, names: Mapping[str, Node]) -> str:
    """With the names of some nodes. Shapes are left out, and so are the depths of a long term."""
    kinds = kinds_of([node, *names.values()])
    by_kind = {kinds[x]: (name, _ATOM) for name, x in reversed([*names.items()])}
    named = {x: by_kind[kind] for x, kind in kinds.items() if kind in by_kind}
    return fold([node], _term, named)[node][0]
