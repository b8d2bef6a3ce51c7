"""Expressions in a graph's symbols, which stand for the sizes that vary between calls.

An expression is a number, or a list of words in postfix order. A word is a number, a symbol such as
"s0", or one of the operators below. shared/backends/libtorch/graph_interface.cpp has the same ones.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

Word = int | float | str
Expression = int | float | list[Word]

MAX_WORDS = 512
_MAX_EXPONENT = 8


class UnknownSizeError(Exception):
    """A size of PyTorch's has no expression here."""


def _power(base: Any, exponent: Any) -> Any:
    """Python's own would take any time and memory to give a huge integer."""
    is_small = isinstance(exponent, int | float) and abs(exponent) <= _MAX_EXPONENT
    if not is_small or (isinstance(base, int) and base.bit_length() > 64):
        raise OverflowError("a power is too large")
    return base**exponent


OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "pow": _power,
    "truediv": operator.truediv,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": torch.sym_min,
    "max": torch.sym_max,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "and": operator.and_,
    "or": operator.or_,
    # These take one operand.
    "~float": torch.sym_float,
    "~floor": math.floor,
    "~ceil": math.ceil,
    "~trunc": math.trunc,
    "~sqrt": vars(torch)["_sym_sqrt"],
}

# By the name of the class in SymPy or PyTorch.
_WORDS = {
    "Add": "add",
    "Mul": "mul",
    "Pow": "pow",
    "PowByNatural": "pow",
    "FloatPow": "pow",
    "IntTrueDiv": "truediv",
    "FloatTrueDiv": "truediv",
    "FloorDiv": "floordiv",
    "CleanDiv": "floordiv",
    "Mod": "mod",
    "PythonMod": "mod",
    "Min": "min",
    "Max": "max",
    "Equality": "eq",
    "Unequality": "ne",
    "StrictLessThan": "lt",
    "LessThan": "le",
    "And": "and",
    "Or": "or",
    "ToFloat": "~float",
    "FloorToInt": "~floor",
    "floor": "~floor",
    "CeilToInt": "~ceil",
    "ceiling": "~ceil",
    "TruncToInt": "~trunc",
    "OpaqueUnaryFn_sqrt": "~sqrt",
}


def evaluate(expression: Expression, symbols: Sequence[Any]) -> Any:
    """The symbols may be integers or PyTorch's symbolic ones."""
    if not isinstance(expression, list):
        return expression
    stack: list[Any] = []
    for word in expression:
        if not isinstance(word, str):
            stack.append(word)
        elif word in OPERATORS:
            count = 1 if word.startswith("~") else 2
            stack[-count:] = [OPERATORS[word](*stack[-count:])]
        else:
            stack.append(symbols[int(word[1:])])
    return stack[0]


def express(value: Any, number_of: Callable[[Any], int]) -> Expression:
    """For a number, a symbolic one of PyTorch's or a formula of SymPy's."""
    if isinstance(value, int | float):
        return value
    words = _words_of(value.node.expr if hasattr(value, "node") else value, number_of)
    if len(words) > MAX_WORDS:
        raise UnknownSizeError(value)
    return words[0] if len(words) == 1 and not isinstance(words[0], str) else words


def _words_of(formula: Any, number_of: Callable[[Any], int]) -> list[Word]:
    kind = type(formula).__name__
    if formula.is_Symbol:
        return [f"s{number_of(formula)}"]
    if kind in ("BooleanTrue", "BooleanFalse"):
        return [0, 0, "eq" if formula else "ne"]
    if formula.is_Integer and abs(formula) < 2**63:
        return [int(formula)]
    if formula.is_Float:
        return [float(formula)]
    if kind in ("StrictGreaterThan", "GreaterThan"):
        return _words_of(formula.reversed, number_of)
    operands = [_words_of(each, number_of) for each in formula.args]
    if kind == "Not":
        return [*operands[0], 0, 0, "ne", "eq"]
    if kind == "ModularIndexing":
        return [*operands[0], *operands[1], "floordiv", *operands[2], "mod"]
    if kind not in _WORDS:
        raise UnknownSizeError(formula)
    word = _WORDS[kind]
    if word.startswith("~"):
        return [*operands[0], word]
    return functools.reduce(lambda left, right: [*left, *right, word], operands)
