"""A script that compares two extracted answers with math-verify, a JSON line at a time. Past its timeout, it dies.

math-verify's own timeout is a Python signal handler, which works in the main thread alone and not inside a long
arithmetic operation. A timer signal's default action always does.
"""

import calendar
import json
import logging
import re
import signal
import sys
from decimal import Decimal
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, LatexNormalizationConfig, grader, parse, verify

# `units=True` would remove variables too, and read 6t as 6.
_LATEX = LatexExtractionConfig(
    normalization_config=LatexNormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="none")
)
# Pairs of a pattern and its replacement, applied in order.
_MARKUP = [
    (r"\\(?:text(?:bf|it|rm)?|math(?:rm|bf|it)|mbox)\s*\{((?:[^{}]|\{[^{}]*\})*)\}", r" \1 "),
    (r"(?<![\w)])(\*\*?|__|`)(?=\S)(.+?)\1(?!\w)", r"\2"),
    (r"\\?\$|(?<!\\)\\[()\[\]]|[€£¥₹]|\\!|\\(?:left|right)\b", ""),
    (r"(?<!\\)\\[,;: ]|\\q?quad|~|\s", " "),
    (r" +", " "),
    (r"^ ?(?:\\approx|≈)? ?|(?:[ .,。]|(?<=[a-z]{2})!)+$", ""),
]
_SYMBOLS = str.maketrans(
    {"\u2212": "-", "\u2013": "-", "\u00d7": r"\times ", "·": r"\cdot ", "÷": "/", "π": r"\pi ", "∞": r"\infty "}
    | {"≤": r"\le ", "≥": r"\ge ", "±": r"\pm ", "\u222a": r"\cup ", "²": "^2", "³": "^3", "°": r"^\circ "}
)
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "crore": 10**7}
_SCALES |= {"million": 10**6, "billion": 10**9, "trillion": 10**12}
_NOTATION: list[tuple[str, Any]] = [
    (r"\*\*", "^"),
    (r"\^(-?\d+(?:\.\d+)?)", r"^{\1}"),
    (r"(?<![\w.])(\d+\.?\d*|\.\d+)[eE]([-+]?\d+)\b", lambda match: rf"({match[1]}\times 10^{{{int(match[2])}}})"),
    (r"(?<=\d)(?: |\{,\})(?=\d{3}(?![\d/]))", ""),
    (r"^[^()\[\]]*$", lambda match: re.sub(r"(?<=\d),(?=\d{3}\b)", "", match[0])),  # (1,200) is a pair
    (r"^\d+(?: \d+)+$", lambda match: match[0].replace(" ", ", ")),  # the parser would add them
    (r"(?<=\d) ?x ?(?=10\^)", r"\\times "),
    (r"(?<![\w.])(\d+) (\d+)/(\d+)", r"(\1+\2/\3)"),
    (r"√(\d+|[a-z])|√\(([^()]*)\)", r"\\sqrt{\1\2}"),
    (r"(?<![\\a-zA-Z])(pi|sin|cos|tan|log|ln|exp)\b", r"\\\1"),
    (rf"(?i)(?<=[\d}})]) ?((?:(?:{'|'.join(_SCALES)})s? ?)+)\b", lambda match: _format_scale(match[1])),
    (r"(?<=\d) (?:percent|per cent)\b", "%"),
    (r"\\?%[a-zA-Z ]*$|\\%", "%"),
]
# Each pattern lists the spellings of one unit. Two answers in different units differ.
_UNITS = [
    *(f"{prefix[:1]}m|{prefix}met(?:er|re)s?" for prefix in ("", "milli", "centi", "kilo")),
    *(f"{prefix[:1]}g|{prefix}grams?" for prefix in ("", "milli", "kilo")),
    *("in|inch(?:es)?", "ft|foot|feet", "yd|yards?", "mi|miles?", "lbs?|pounds?", "oz|ounces?", "dollars?", "cents?"),
    *("s|secs?|seconds?", "mins?|minutes?", "h|hrs?|hours?", "days?", "weeks?", "months?", "years?", "st|nd|rd|th"),
    *("L|lit(?:er|re)s?", "m[lL]|millilit(?:er|re)s?", r"am|AM|a\.m", r"pm|PM|p\.m", "mph", "Hz", "Pa", *"NJWVK"),
    *calendar.month_name[1:],
]
_KNOWN_UNIT = rf"(?:{'|'.join(_UNITS)})\b"
_NOT_A_UNIT = r"(?:and|squared|cubed|factorial|times.\w|plus|minus|sqrt|xyz|abc|hal[fves]+|thirds?|quarters?|\w+ths)\b"
_UNIT_SUFFIX = re.compile(
    rf"""(?: (?<=[\d}})]) | (?<=\\pi) | (?<=\\circ) )
    (?: [ ](?={_KNOWN_UNIT})                      # 5 m
      | (?=[a-zA-Z]{{2}})(?={_KNOWN_UNIT})        # 5cm, but 5m is a product
      | [ ](?!{_NOT_A_UNIT})(?=[a-zA-Z]{{3}}|(?:a|at|o[fn]|to)[ ])  # 5 apples
      | (?=/{_KNOWN_UNIT})(?=/\w{{3}})            # 5/year
      | [ ]?(?=[\u4e00-\u9fff])(?![百千万亿]) )   # a Chinese unit
    (?!.*\b(?:or|not)\b)
    (?P<unit> (?: [^\W\d] | [/.'\u2019\ ] | (?<=[a-z])-(?=[a-z]{{2}}) | \^\{{-?\d\}} )+ )$""",
    re.VERBOSE,
)
_LABEL = re.compile(
    r"""(?i:option[ ]|choice[ ])?
    (?: \(? (?P<letter>[A-J]|[a-j](?=\)?$)) (?:[.:)][ ]|\)?$)    # (C) 7
      | (?i:(?P<verdict>yes|no|true|false)) (?:[,.][ ]|$) )      # Yes, it is
    (?! .*(?:\b[A-J][.:)]|\bor\b) | (?i:yes|no|true|false)$ )    # no second label
    (?P<description>.*)""",
    re.VERBOSE,
)
# Words, dates, times and numerals in a base. Parsed as formulas, anagrams would be equal, and so would 3:45 and 1:15.
_LITERAL = re.compile(r"[^\W\d]{3}[^\d\\=+*/^,]*|\d+([-/])\d+\1\d+|\d+:\d\d|\d+_\{?\d+\}?")
_compare_with_absolute_tolerance, _compare_solution_sets = grader.sympy_numeric_eq, grader.sympy_solve_and_compare


def compare_answers(answer: str, expected: str) -> bool:
    answer, expected = _apply_rules(_MARKUP, answer), _apply_rules(_MARKUP, expected)
    if _normalize_text(answer) == _normalize_text(expected):
        return bool(answer)
    labels = [_LABEL.fullmatch(text) for text in (answer, expected)]
    if len(names := [(label["letter"] or label["verdict"]).lower() for label in labels if label]) == 2:
        return names[0] == names[1]
    answer, expected = (
        (label and label["description"]) or text for label, text in zip(labels, (answer, expected), strict=True)
    )
    if _LITERAL.fullmatch(answer) and _LITERAL.fullmatch(expected):
        return _normalize_text(answer) == _normalize_text(expected)
    (answer, answer_unit), (expected, expected_unit) = _split_unit(answer), _split_unit(expected)
    if answer_unit and expected_unit and answer_unit != expected_unit:
        return False
    # Where only one side has a percent sign, 50% is both 0.5 and 50.
    replacements = [r"\%", ""] if ("%" in answer) != ("%" in expected) else [r"\%"]
    return any(
        verify(*(_parse_formula(text.replace("%", percent)) for text in (expected, answer)), timeout_seconds=None)
        for percent in replacements
    )


def _apply_rules(rules: list[tuple[str, Any]], text: str) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text)
    return text


def _normalize_text(text: str) -> str:
    text = re.sub(r"_\{(\d+)\}", r"_\1", text.strip("\"'").casefold())
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def _format_scale(words: str) -> str:
    return "".join(rf"\cdot {_SCALES[word.removesuffix('s')]} " for word in words.lower().split())


def _split_unit(text: str) -> tuple[str, str | None]:
    """The formula in LaTeX without any trailing unit or noun, and the pattern in `_UNITS` that matches that."""
    text = " ".join(_apply_rules(_NOTATION, text.translate(_SYMBOLS)).split())
    if not (suffix := _UNIT_SUFFIX.search(text)):
        return text, None
    return text[: suffix.start()], next((unit for unit in _UNITS if re.match(rf"(?:{unit})\b", suffix["unit"])), None)


def _parse_formula(text: str) -> list[Any]:
    """With delimiters, because math-verify otherwise extracts one number from the formula."""
    return parse(f"$${text}$$", [_LATEX], extraction_mode="first_match", parsing_timeout=None)


def _compare_numbers(left: Any, right: Any, *precisions: int) -> bool:
    """Equality at any magnitude. math-verify's own rounds to 6 decimal places, so that all small numbers are equal."""
    if isinstance(left, sympy.MatrixBase | sympy.MatrixExpr):
        return _compare_with_absolute_tolerance(left, right, *precisions)  # calls this function for each element
    exact_left, exact_right = (
        side.xreplace({number: sympy.Rational(str(number)) for number in side.atoms(sympy.Float)}).doit()
        for side in (left, right)
    )
    difference = exact_left - exact_right
    if exact_left == exact_right or not (difference.is_number and difference.is_finite):
        return exact_left == exact_right
    # simplify() misses some identities between irrational numbers, so those are compared to 100 digits.
    tolerance = 0 if difference.is_Rational else abs(exact_left.evalf()) * 1e-100
    return bool(abs(difference.evalf(120)) <= max(tolerance, *map(_get_rounding_error, (left, right))))


def _get_rounding_error(number: Any) -> Any:
    """Half a unit of the last digit, for a decimal long enough to be a rounded value, such as 0.333333. Otherwise 0."""
    if not isinstance(number, sympy.Float):
        return 0
    _, digits, exponent = Decimal(str(number)).normalize().as_tuple()
    return sympy.Rational(10) ** min(int(exponent), -6) / 2 if len(digits) >= 5 and int(exponent) < -3 else 0


def _compare_equations(expected: Any, answer: Any, *precisions: int) -> bool:
    """math-verify's own finds any two equations without a real root equal."""
    return sympy.solve(expected, expected.free_symbols) != [] and _compare_solution_sets(expected, answer, *precisions)


def main() -> None:
    logging.disable()
    # `verify` has no parameter for either, and calls them for the elements of sets, tuples and matrices too.
    grader.sympy_numeric_eq, grader.sympy_solve_and_compare = _compare_numbers, _compare_equations
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback of its own when the user presses Ctrl-C
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    compare_answers(r"\frac{1}{3}", "0.5")  # builds the parsers, which should not count against a timeout
    for line in sys.stdin:
        answer, expected, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # CPU time, so that a verdict does not depend on the host's load
        verdict = compare_answers(answer, expected)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    main()
