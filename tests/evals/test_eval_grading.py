"""`eval`'s default match, on replies as models write them. The right and wrong ones are model-labelled."""

import json

import pytest

from hybridserve.evals.suites.expectations import Expectation
from hybridserve.outputs import CompletionOutput

WORKING = """Let's break it down.

#### Step 1: Eggs left
1. She has 16 eggs and uses 3 + 4 = 7.
2. That leaves 16 - 7 = **9** eggs.

#### Step 2: Income
\\[ 9 \\times 2 = 18 \\]

So, Janet makes **$18** every day from her 16 eggs."""
OPTIONS = """Let me look at each one.
A. Mercury is too small.
B. Jupiter has the most mass.
C. Mars is rocky.
D. Venus is rocky too.
"""


def passes(expected, reply, **fields):
    output = CompletionOutput(0, reply, [], None, None, "stop", None)
    return Expectation.from_fields({"prompt": "", "expected": expected} | fields).met_by(output)


def cases(*rows):
    """Each row is an expected answer, the replies that give it, and those that do not."""
    flat = [
        pytest.param(expected, reply, reply in right, id=f"{expected}:{json.dumps(reply[-40:])}")
        for expected, right, wrong in rows
        for reply in right + wrong
    ]
    return pytest.mark.parametrize(("expected", "reply", "right"), flat)


@cases(
    (
        5,
        ["5", "+5", "5.0", "- 5", "x = 5", "5km", "Five.", "\uff15"],
        ["-5", "\u22125", "\u20135", "negative 5"],
    ),
    (5, ["It came 5th.", "5°C"], ["0.5", ".5", "5.5", "5 million", "5-7", "5:30", "\\sqrt{5}", "2^5", "5x"]),
    (-5, ["-5", "\u22125", "-$5", "$-5", "minus 5", "negative five", "3 - 8 = -5"], ["5", "10-5", "10 - 5"]),
    (3, ["3", "6/2"], ["3/4", "4/3", "\\frac{3}{4}", "3 1/2", "3½", "1.2.3", "3/4/2020", "3\\pi", "NH3"]),
    ("3/4", ["3/4", "0.75", "75%", "$\\dfrac{3}{4}$", "\\frac34", "¾", "3 / 4"], ["3", "4/3", "-3/4", "3/0"]),
    ("1/3", ["0.333", "about 0.33", "33.3%"], ["0.3", "0.34"]),
    (1.5, ["1 1/2", "1½", "3/2", "1.50", "1\\frac{1}{2}"], ["11/2", "15", "1.54"]),
    (1000, ["1,000", "$1,000.00", "1{,}000", "1\\,000", "1\u202f000", "1e3", "one thousand"], ["1,000,000"]),
    ("1,000", ["1000", "1 \\times 10^{3}", "10^3"], ["1", "1.000", "100"]),
    (1500000, ["$1.5 million", "15,00,000"], ["1.5"]),
    (18, ["$18.00", "\\$18", "€18", "18 dollars", "eighteen", "**18**", "`18`"], ["$18.50", "180", "-$18"]),
    ("$18.00", ["18"], ["1800"]),
    (50, ["50%", "50 percent"], ["0.5"]),
    ("50%", ["50 %", "50\\%", "0.5", "50", "1/2"], ["5%", "0.5%"]),
    (1, ["One.", "There is only one."], ["That is a tricky one.", "No one knows.", "twenty-one"]),
    (1e-7, ["1e-7", "0.0000001"], ["1", "7"]),
    ("007", ["It is 007."], ["It is 7."]),
    ("She sells 9 eggs.\n#### 18", ["18"], ["9"]),
    (2, [], ["9" * 5000, "2e999999999", "2^999999999"]),
)
def test_numbers_are_compared_by_value(expected, reply, right):
    assert passes(expected, reply) == right


@pytest.mark.parametrize(
    "reply",
    [
        WORKING,
        "She sells 9 eggs at $2 each.\n#### 18",
        "9 * 2 = 18\n\n$$\\boxed{18}$$\n\nThat is from 9 eggs.",
        "\\boxed{\\text{\\$18}} for 9 eggs",
        "At first I got \\boxed{9}, but it is \\boxed{18}.",
        "The answer is 18. She sells 9 eggs at $2.",
        "The answer is 9 x 2 = 18.",
        "**Final Answer:**\n\n$18 for the 9 eggs",
        "**Answer**: 18 dollars (9 eggs at $2)",
        '{"eggs": 9, "answer": 18, "price": 2}',
        "18\n\nShe sells 9 eggs at $2 each.",
        "$18. She sells 9 eggs at $2 each.",
        "She makes $18, because she sells 9 eggs at $2.",
        "Since she sells 9 eggs at $2, she makes $18.",
        "She makes $18 from 9 eggs.",
        "The total for 9 eggs is $18.",
        "She has 9 eggs and each brings $2, so she makes $18.",
        "9 eggs times $2 equals $18.",
        "It is 18, not 9.",
        "It isn't 9 but 18.",
        "The answer is 9. Wait, that is the eggs. She makes $18.",
        "She makes 9 * 2 = 18 dollars.\nCheck: 18 / 2 = 9.",
        "1. She sells 9 eggs.\n2. She makes $18.",
        " 18\n\nQuestion: And the eggs?\nAnswer: 9",
        "The answer is 9.</think>18",
        "她卖了9个鸡蛋。答案是18。",
    ],
)
def test_the_answer_is_told_from_the_working(reply):
    assert [number for number in (1, 2, 9, 16, 18) if passes(number, reply)] == [18]


@cases(
    (3, ["It takes a total of 3 bolts to make 1 robe.", "It is three, not 6.", "Hmm...3"], []),
    (1969, ["Apollo 11 landed on the Moon in 1969."], []),
    (100, ["It boils at 100 degrees Celsius or 212 degrees Fahrenheit.", "a hundred", "Rs.100"], []),
    (2, ["<answer>2</answer> I used 6.", "It is **2**.\n\nSteps:\n1. 3 + 3 = 6\n2. Divide by 3"], []),
    (2, [], ["2 plus 2 is 4.", "\\boxed{2+i}", "\\boxed{2, 6}", "\\boxed{\\frac{2}{x}}", "2 \\boxed{y}"]),
    ("B", ["option b", "Between A and B, I pick B.", "B\n\nA) no\nB) yes"], ["The answer is B and C."]),
    ("St. Louis", ["The answer is St. Louis."], ["The answer is St. Paul. St. Louis is larger."]),
    ("J. K. Rowling", ["The answer is J. K. Rowling."], []),
    ("no", ["No it isn't."], []),
)
def test_answers_in_everyday_sentences(expected, reply, right):
    assert passes(expected, reply) == right


@cases((5, [], ["5 or 6", "It is either 4, 5, or 6.", "The answer is 5 or 6.", "It is not 5."]))
def test_a_hedge_or_a_denial_is_no_answer(expected, reply, right):
    assert passes(expected, reply) == right


def test_a_reply_may_open_with_its_answer_but_not_with_what_it_was_given():
    assert passes(1889, "It was finished in 1889. It is 330 m tall.", prompt="When was it finished?")
    question = [{"role": "user", "content": "Ann has 5 apples and eats 3. How many are left?"}]
    reply = "Ann has 5 apples. She eats 3. She has 2 left."
    assert [number for number in (5, 3, 2) if passes(number, reply, messages=question)] == [2]


@pytest.mark.parametrize(
    "reply",
    [
        "B",
        "b",
        "(b)",
        "**B**",
        "B) Jupiter",
        "B. Vitamin C",
        "It is a tricky one: B",
        "A tricky one. I would say B.",
        "I think it's B, as a giant has more mass.",
        "The answer is B. A is too small, and C is rocky.",
        "The correct answer is **(B) Jupiter**, not A.",
        "Answer: b",
        "The answer is a gas giant: B.",
        "\\boxed{\\text{B}}",
        "A is wrong, and C is incorrect. That leaves B.",
        "Option B is correct. Option A is too small.",
        "B, because A and C are rocky.",
        "Not A but B.",
        "It is B (at 20 °C, in the U.S.A.).",
        "A. No wait, B.",
        OPTIONS + "\nSo I choose B.",
        OPTIONS + "\nThe best option is B.",
        "答案是B",
    ],
)
def test_a_choice_is_the_letter_that_the_reply_settles_on(reply):
    assert [letter for letter in "ABCDI" if passes(letter, reply)] == ["B"]


@cases(
    ("A", ["A", "a", "A.", "A is right.", "It is A because B is too big.", "The answer is A since"], []),
    ("A", [], ["A good question.", "It is a planet.", "A or B", "Either A or C.", OPTIONS]),
    ("D", [], [OPTIONS, "I'd rather not say."]),
    ("(c)", ["C"], ["C++", "A"]),
    ("no", ["No.", "No, yes is wrong.", "I would say no."], ["Yes, there is no doubt.", "I have no idea."]),
    ("false", ["False", "That is false, not true."], ["True. It is false that it is flat.", "Not false."]),
    (True, ["True", "Yes."], ["False"]),
    ("Lima", ["It is **Lima**.", "Not Cusco but Lima.", "The answer is easy. It is Lima."], ["Limassol"]),
    ("Lima", ["Lima. I hope this answer is useful."], ["Cusco, not Lima.", "Lima? No, the answer is Cusco."]),
    ("New York", ["new\nyork", "**New** York"], ["York"]),
    ("5 km", ["It is 5 km."], ["It is -5 km.", "It is 1/5 km."]),
    ("x^2", ["\\boxed{x^2}"], ["x^2 gives \\boxed{2x}"]),
    ("a*b", ["It is a*b."], ["It is ab."]),
)
def test_letters_and_words_are_read_in_their_place(expected, reply, right):
    assert passes(expected, reply) == right


def test_contains_takes_any_mention_but_still_reads_numbers_whole():
    assert [number for number in (9, 18, 8) if passes(number, WORKING, match="contains")] == [9, 18]
    assert passes(1000, "1,000", match="contains") and not passes(5, "-5", match="contains")


@pytest.mark.parametrize(
    ("reply", "chosen"),
    [
        ("Jupiter.", ["Jupiter"]),
        ("Jupiter is bigger than the Earth.", ["Jupiter"]),
        ("Earth and Jupiter are planets. Jupiter is the bigger. Earth is small.", ["Jupiter"]),
        ("Jupiter is far away, but the answer is Earth.", ["Earth"]),
        ("Earth and Jupiter are both planets.", []),
    ],
)
def test_only_one_of_a_questions_own_options_passes(reply, chosen):
    question = "Which is bigger, the Earth or Jupiter?"
    assert [option for option in ("Earth", "Jupiter") if passes(option, reply, prompt=question)] == chosen
