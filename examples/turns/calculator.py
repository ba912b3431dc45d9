"""A calculator for the model to call."""

import operator
from typing import Literal

from swift.rollout.tools import tools

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def calculate(left: float, operation: Literal["+", "-", "*", "/"], right: float) -> str:
    """Does one step of arithmetic.

    Args:
        left: The first number.
        operation: What to do with the two.
        right: The second number.
    """
    return f"{OPERATIONS[operation](float(left), float(right)):.12g}"


tools["calculate"] = calculate
