"""The accuracy reward: answer extraction, comparison, and the start-up check of solutions."""

from fractions import Fraction

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from swift import InferArguments, RLHFArguments, infer_main, rlhf_main
from swift.rewards import orms
from swift.rewards.math_check import check_solution
from swift.utils import UserError

# A solution, answers that are correct, and answers that are wrong.
ANSWERS = [
    ("(-3, 10)", ["(-3,10)", r"\left(-3, 10\right)"], ["10", "(4, 10)", "(10, -3)"]),
    ("[2, 5)", ["[2,5)"], ["[2, 5]", "(2, 5)", "5"]),
    ("6t - 5", ["-5 + 6t", "6*t-5"], ["5", "-5", "7t - 5"]),
    ("6t", ["6 t", r"t \cdot 6"], ["6"]),
    ("2", ["2.0", "x = 2", "2 m", "2cm", r"2\text{ cm}^2", "2nd"], ["2t", "2 x^2", "2ab", "2 pi", "2 thirds", "2!+1"]),
    ("8, 125", ["125, 8", "8 and 125", "x = 8 or x = 125"], ["125", "8", "8125"]),
    ("8 and 125", ["8, 125"], ["125"]),
    ("5x + 2y - 1 = 0", ["2y + 5x = 1"], ["x - y + 4 = 0", "0"]),
    ("x^2 + 1 = 0", ["x^2 = -1"], ["x^2 + x + 1 = 0"]),
    ("2ax + by = 3", ["by + 2ax = 3"], ["3"]),
    ("2021-02-07", ["2021-02-07."], ["2021-07-02"]),
    ("4:20", ["4:20."], ["2:10"]),
    ("31_5", ["31_{5}"], ["31_6"]),
    ("9", ["It is 4 + 5 = 9 in all."], ["4 5", "ax + 9", "x is 4 and y is 9", "It could be 4, it could be 9"]),
    ("1-2i", ["-2i + 1"], ["1", "2"]),
    ("B", ["(B)", "b", r"\text{B}", "**B**", "B. 12", r"\textbf{(B) }12", "Option B"], ["A", "A or B", "B. 1 C. 2"]),
    ("E", ["(E)"], ["D"]),
    ("(D) 12", ["D", "12"], ["(A) 12", "13"]),
    ("No", ["no.", r"\text{No}", "No, it is not."], ["Yes", "Yes or no", "not"]),
    ("listen", ["Listen"], ["silent"]),
    ("New York", ["new york", "The city is New York.", r"\text{New York}"], ["York"]),
    ("Apollo 11", ["apollo 11"], ["11", "Gemini 11"]),
    ("47", ["**47**", "3*9 = 27, so it is **47**", "*47*", "$47$", r"\mathbf{47}"], ["**48**", "**4** or **47**"]),
    (
        "18",
        [r"\$18", "18 dollars", "She makes $18 every day.", "9 are left. She earns 9 * 2 = 18 dollars.", "18.00"],
        ["5 or 18", "18 or 5", "5, 18", "It is 5 or 18", "not 18", "less than 18", "18 or more", "5 eggs or 18 eggs"],
    ),
    ("5", ["5 apples"], ["5 million", r"5\text{ million}", "5 thousand dollars", "5 squared", "It is 5 million."]),
    ("5 million", ["5000000", "5,000,000", "5 000 000", r"5\times10^6", "$5 million"], ["5", "5 billion"]),
    (
        "1,200",
        ["1200", "h = 1,200", "$1,200/year", "1200 times", "1{,}200", r"1,\!200", "1.2 thousand"],
        ["200", "1.2"],
    ),
    ("3 cm", ["3", "3 centimetres"], ["3 km"]),
    ("25%", ["25", "0.25", r"25\%", "25 percent"], ["0.25%", "26%"]),
    ("1 1/2", ["1.5", r"1\frac{1}{2}"], ["11/2", "1/2"]),
    (r"\frac{1}{3}", ["0.333333", "1/3"], ["0.33", "0.333334"]),
    (r"2\sqrt{2}", ["2√2", "sqrt(8)", "2.828427"], ["2"]),
    (r"90^\circ", ["90", "90°", "90 degrees"], ["45°"]),
    (r"6.6\times10^{-34}", ["6.6e-34", r"66 \cdot 10^{-35}"], [r"1.1\times10^{-34}", "0"]),
    ("0.00000008", ["8e-8"], ["0.00000009", "0"]),
    (r"\frac{1}{3^{70}}", ["3^{-70}"], [r"\frac{1}{3^{71}}"]),
    (r"10^{-30}\pi", [r"\frac{\pi}{10^{30}}"], [r"10^{-31}\pi"]),
    ("(1, 0.00000002)", ["(1, 2e-8)"], ["(1, 0.00000003)"]),
    ("3e-7", ["0.0000003"], ["3", "-7"]),
    ("1", ["1.0"], ["1.0000001"]),
    (r"\begin{pmatrix}1\\0.5\end{pmatrix}", [r"\begin{pmatrix} 1 \\ 1/2 \end{pmatrix}"], ["0.5"]),
    ("The answer is 3 per box, so 3*4 = $<<3*4=12>>12 for $4.\n#### 1,012", ["1012"], ["12", "3", "4"]),
    ("Two are sold, so she has 7 left.", ["7"], ["2"]),
    (["12"], ["12"], ["13"]),
    ('["12"]', ["12"], ["13"]),
    (["NYC", "New York"], ["nyc", "New York"], ["Boston"]),
    ([[1, 2]], ["(1, 2)"], ["2"]),
    ({"style": "rule", "ground_truth": "12"}, ["12"], ["13", "rule"]),
    ({"ground_truth": {"target": ["Paris"]}}, ["Paris"], ["Rome"]),
    (0.1 + 0.2, ["0.3"], ["0.31"]),
    (0, ["0.0"], ["1"]),
]


def score_completions(completions, solution):
    return orms["accuracy"]()(completions, [solution] * len(completions))


@pytest.mark.parametrize(("solution", "correct", "wrong"), ANSWERS, ids=[str(case[0])[:30] for case in ANSWERS])
def test_only_equal_answers_score_1(solution, correct, wrong):
    check_solution(solution)
    for pattern in (r"So we get $\boxed{%s}$.", "<think>Hm.</think><answer>%s</answer>"):
        scores = score_completions([pattern % answer for answer in correct + wrong], solution)
        assert dict(zip(correct + wrong, scores, strict=True)) == dict.fromkeys(correct, 1) | dict.fromkeys(wrong, 0)


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        ("<think>Use <answer></answer> tags.</think><answer>6</answer>", 1),
        ("<think>Is it <answer>5</answer>?</think><answer>6</answer>", 1),
        ("<think>Is it <answer>6</answer>?</think><answer>5</answer>", 0),
        (r"Maybe \boxed{6}.</think> The answer is 5.", 0),
        (r"<think>Maybe \boxed{6}, but let me", 0),
        ("2 * 3 = 6\n#### 6", 1),
        ("2 * 3 = 6\n#### 5", 0),
        ("#### 6\nThe next section has 4 parts", 0),
        (r"\boxed{5} or \boxed{6}", 0),
        (r"$\boxed{6}$, $\boxed{5}$", 0),
        (r"\boxed{5} was a mistake. It is \boxed{6}.", 1),
        (r"\boxed{6", 0),
        (r"\boxed{\boxed{6}}", 1),
        ("The final answer is $6$. I hope it is correct.", 1),
        ("**Answer:** 6", 1),
        ("**Answer: 6**", 1),
        ("Final answer:\n$$\n6\n$$", 1),
        ("The answer is 6, since she has 2 bags.", 1),
        ("The answer is not 6.", 0),
        ("The answer is 5 or 6.", 0),
        ("So there are **6** apples.", 1),
        ("**Step 6**", 0),
    ],
)
def test_only_the_final_marked_answer_counts(completion, expected):
    assert score_completions([completion], "6") == [expected]


# Each is injective in its first argument, for a positive second argument.
ANSWER_FORMATS = [
    *("{0}", "({0}, {1})", "[{0}, 9{1}99)", "{0}t - {1}", "{1} + {0}i", "{0}, -{1}", "{0}e-{1}", "{0} million"),
    *(r"\frac{{{0}}}{{{1}}}", r"{0}\sqrt{{{1}}}", r"{0}\times10^{{-{1}}}", "y = {0}x + {1}", "{0}%", "{0} cm"),
]
SOLUTION_FORMATS = [
    str,
    lambda answer: [answer],
    lambda answer: {"style": "rule", "ground_truth": answer},
    "<answer> {} </answer>".format,
    "Add 3 and 4 to get 7.\n#### {}".format,
    r"Since $2^2 = 4$, we get $\boxed{{{}}}$.".format,
]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.sampled_from(ANSWER_FORMATS),
    st.sampled_from(SOLUTION_FORMATS),
    st.lists(st.integers(1, 999), min_size=2, max_size=2, unique=True),
    st.integers(1, 40),
)
def test_a_solution_scores_1_against_itself_and_0_against_another(answer_format, format_solution, values, parameter):
    answer, other = (answer_format.format(value, parameter) for value in values)
    check_solution(solution := format_solution(answer))
    # The delimiters make the third differ as text, so that it is parsed.
    completions = [rf"\boxed{{{text}}}" for text in (answer, other, f"${answer}$")]
    assert score_completions(completions, solution) == [1, 0, 1]


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(1, 9999), st.integers(-60, 60))
def test_numbers_are_compared_at_any_magnitude(mantissa, exponent):
    values = [Fraction(10) ** exponent * value for value in (mantissa, mantissa + 1)]
    assert score_completions([rf"\boxed{{{value}}}" for value in values], f"{mantissa}e{exponent}") == [1, 0]


DERIVATION = "We add 3 apples to 4 apples, and then we share the 7 apples among 2 of the children"


@pytest.mark.parametrize("solution", ["", [], {"style": "rule", "index": 3}, r"\frac{1}{2", DERIVATION])
@pytest.mark.parametrize("reward", ["accuracy", "cosine"])
def test_an_unusable_solution_is_refused_before_weights_load(flags, tmp_path, monkeypatch, solution, reward):
    monkeypatch.setattr("swift.pipelines.models.load_model", lambda *args, **options: pytest.fail("weights loaded"))
    rows = [{"query": "q", "solution": None}, {"query": "r", "solution": solution}]
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    with pytest.raises(UserError, match=r"rows\.jsonl.*line 2: its solution .* does not score 1 against itself"):
        rlhf_main(RLHFArguments(**flags(dataset=dataset, reward_funcs=reward)))


def test_infer_refuses_an_unusable_solution(files, tmp_path):
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"query": "q", "solution": DERIVATION}])
    with pytest.raises(UserError, match="line 1: its solution"):
        infer_main(InferArguments(model=files["model"], val_dataset=dataset, reward_funcs="accuracy"))


def test_an_unusable_solution_outside_the_sample_is_unscored():
    assert score_completions([r"\boxed{2}"], DERIVATION) == [None]
