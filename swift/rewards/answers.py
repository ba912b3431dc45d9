"""Extracting the final answer from a completion or a solution, as text. `math_worker.py` compares two of them."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

ANSWER_FIELDS = ("ground_truth", "final_answer", "answer", "solution", "target", "value")
MAX_TEXT_ANSWER_WORDS = 10  # an unmarked solution with more is a derivation, not an answer
MAX_SCANNED_CHARACTERS = 2000  # bounds the regular expressions that are not linear

_BOX = re.compile(r"\\(?:boxed|fbox)\b\s*")
_BOX_SEPARATOR = re.compile(r"(?:[\s$,;]|\\[()\[\] ,]|\\q?quad|\\text\{|\}|\b(?:and|or|maybe)\b|\b[a-z] ?=)*+")
_ANSWER_PHRASE = re.compile(r"\banswer(?:\**[:=]|\b[^\n.]{0,40}?\bis\b:?)(?:\*\*(?=\s))?|答案[是为:\uff1a]+", re.I)
_DISPLAY_MATH = re.compile(r"\$\$.+?\$\$|\\\[.+?\\\]", re.DOTALL)
_SENTENCE_END = re.compile(r"(?<!\b[A-Z])(?<!\.[a-z])[.!?。]\s+|\n")
_BOLD = re.compile(r"(?<![\w)])\*\*([^*]+)\*\*")
# A word of prose: neither a LaTeX command or its argument, nor a word that can be part of a value.
_WORD = re.compile(
    r"""\\(?:text|mathrm|mbox|begin|end)\{[^{}]*\}
    | (?<![\\\w{^]) (?<!\+[ ])
      (?!(?:and|sqrt|sin|cos|tan|log|exp|mod|dozen|hundred|thousand|lakh|crore|\w+illion|percent|squared|cubed)\b)
      (?P<word> [A-Za-z][A-Za-z']{2,}
              | (?i:a[nst]|be|by|do|[hw]e|i[fnst]|my|[nst]o|o[fn]|up)(?![ ][-+=][ ]) )  # not ax + by
      (?![\w(^])""",
    re.VERBOSE,
)
_HEDGE = re.compile(r"\b(?:or|not|never|maybe|perhaps|possibly|could|might|between|except)\b|n't", re.I)
_MODIFIER = re.compile(r"\b(?:than|least|most|negative|minus|twice|(?:half|root|square|multiples?) of)\W*$", re.I)
_COPULA = re.compile(r"\b(?:is|are|be|equals?|gets?|gives?|so|thus|therefore)\W*$", re.I)
_ARITHMETIC = re.compile(r"^(?:[^a-zA-Z]|\\times|\\cdot| x )*=")  # up to the result, as in "9 * 2 = 18"


def extract_completion_answers(completion: str) -> list[str]:
    """The marked answer and, if that is a sentence, the value that it states. Empty if nothing is marked."""
    reply = _remove_thinking(completion)
    answer = _extract_marked_answer(reply)
    if answer is None:
        bold = _BOLD.findall(sentence := _get_last_sentence(reply))
        return bold if len(bold) == 1 and not bold[0][0].isalpha() and not _HEDGE.search(sentence) else []
    return [text for text in (answer, _extract_stated_value(answer) or _extract_stated_name(answer)) if text]


def extract_solution_answers(solution: Any) -> list[str]:
    """The answers that `solution` accepts. Empty if it has none that can be extracted."""
    if isinstance(solution, str) and solution.startswith(('["', '{"')):
        with suppress(ValueError):
            solution = json.loads(solution)
    if isinstance(solution, Mapping):
        values = [solution.get(name) for name in (ANSWER_FIELDS if len(solution) > 1 else solution)]
        return next(filter(None, map(extract_solution_answers, values)), [])
    if isinstance(solution, list | tuple | np.ndarray):
        items = list(filter(None, map(_extract_item_answers, solution)))
        combined = [", ".join(item[0] for item in items)] if len(items) > 1 else []
        return [answer for item in items for answer in item] + combined
    if isinstance(solution, float):
        return [] if np.isnan(solution) else [f"{solution:.15g}"]
    text = "" if solution is None else _remove_thinking(str(solution))
    answer = text if (marked := _extract_marked_answer(text)) is None else marked
    is_derivation = marked is None and len(_find_words(answer)) > MAX_TEXT_ANSWER_WORDS
    # "Apollo 11" is an answer as a whole, whereas "She has 11." states a value.
    value = _extract_stated_value(answer, requires_copula=not (is_derivation or answer.endswith(".")))
    return [value] if value else [answer] if answer and not is_derivation else []


def _extract_item_answers(item: Any) -> list[str]:
    """A list inside a list is a tuple, such as a point."""
    is_tuple = isinstance(item, list | tuple | np.ndarray) and len(item) > 1
    return [f"({', '.join(map(str, item))})"] if is_tuple else extract_solution_answers(item)


def _remove_thinking(text: str) -> str:
    """The chat template may have opened the block, and the length limit may have left it open."""
    return text.rpartition("</think>")[2].partition("<think>")[0].strip()


def _extract_marked_answer(text: str) -> str | None:
    """Applies each kind of marker to the content of the previous one, since they nest. None if there is no marker."""
    answer = None
    for extract in (_extract_tagged, _extract_boxed, _extract_after_hashes, _extract_after_phrase):
        if (content := extract(text)) is not None:
            answer = text = content.strip()
    return answer


def _extract_tagged(text: str) -> str | None:
    blocks = (part.partition("</answer>") for part in reversed(text.split("<answer>")[1:]))
    return next((content for content, closing_tag, _ in blocks if closing_tag and content.strip()), None)


def _extract_boxed(text: str) -> str | None:
    r"""The last box, with those listed directly before it: `\boxed{5} or \boxed{18}` is not the answer 18."""
    contents: list[str] = []
    for part in reversed(_BOX.split(text)[1:]):
        content, remainder = _split_argument(part)
        if contents and not (content and _BOX_SEPARATOR.fullmatch(remainder)):
            break
        contents.append(content.strip())
    return ", ".join(reversed(dict.fromkeys(contents))) if contents else None


def _split_argument(text: str) -> tuple[str, str]:
    """The LaTeX argument that `text` starts with, which is empty if it is never closed, and the remainder."""
    if bare := re.match(r"[-\w]+", text):
        return bare[0], text[bare.end() :]
    depth = 0
    for token in re.finditer(r"\\.|[{}]", text if text.startswith("{") else ""):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if not depth:
            return text[1 : token.start()], text[token.end() :]
    return "", text


def _extract_after_hashes(text: str) -> str | None:
    """GSM8K's marker. Before the last line, it is a Markdown heading."""
    _, marker, answer = text.rpartition("####")
    return answer if marker and "\n" not in answer.strip() else None


def _extract_after_phrase(text: str) -> str | None:
    if not (phrases := list(_ANSWER_PHRASE.finditer(text))):
        return None
    remainder = text[phrases[-1].end() :].strip()[:MAX_SCANNED_CHARACTERS]
    if display := _DISPLAY_MATH.match(remainder):
        return display[0]
    clause = re.split(r",? (?:because|since|which)\b", _SENTENCE_END.split(remainder)[0])[0]
    return clause if _BOLD.search(clause) else re.sub(r"\*\*\.?$", "", clause)  # the bold may open before the phrase


def _get_last_sentence(text: str) -> str:
    text = _DISPLAY_MATH.sub(lambda display: " ".join(display[0].split()), text[-MAX_SCANNED_CHARACTERS:])
    return _SENTENCE_END.split(text.strip())[-1]


def _find_words(text: str) -> list[re.Match[str]]:
    return [match for match in _WORD.finditer(text[-MAX_SCANNED_CHARACTERS:]) if match["word"]]


def _extract_stated_value(text: str, requires_copula: bool = False) -> str | None:
    """The one value that the last sentence of `text` states, with its unit. None for a formula, or if ambiguous."""
    sentence = _get_last_sentence(text)
    if not _find_words(text) or _HEDGE.search(sentence):
        return None
    if len(bold := _BOLD.findall(sentence)) == 1 and not bold[0].endswith(":"):
        return bold[0]
    words = _find_words(sentence)
    spans = zip([0, *(word.end() for word in words)], [*(word.start() for word in words), len(sentence)], strict=True)
    values = [(start, end) for start, end in spans if re.search(r"[\d$\\]", sentence[start:end])]
    if not values:
        return None
    start, end = values[-1]
    prefix, value = sentence[:start], sentence[start:end].lstrip(" ,:")
    is_stated = _COPULA.search(prefix) or "=" in value
    if not (is_stated or (len(values) == 1 and not requires_copula)):
        return None
    is_operand = _MODIFIER.search(prefix) or (re.match(r"[-+*/] ", value) and "=" not in value)
    if is_operand or re.search(r"\b(?:is|be) \W*\d[\d.$]*(?:,| and) (?!so|thus|therefore)", prefix):
        return None  # part of a formula, or one of several stated values
    return (_ARITHMETIC.sub("", value) + re.split(r"[,;(\d]|\b(?:and|an?)\b", sentence[end:])[0]).strip()


def _extract_stated_name(text: str) -> str | None:
    """Paris in "The capital is Paris."."""
    sentence = _get_last_sentence(text)
    clauses = sentence.split(" is ")
    return clauses[1] if len(clauses) == 2 and not _HEDGE.search(sentence) else None
