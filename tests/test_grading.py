"""Made-up replies, model-labelled; and real ones, with their publisher's marks."""

import json
import lzma
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dropgate import InputError
from dropgate.evaluation.scorers import matches
from dropgate.evaluation.scorers.matches import Question, mark
from tests.support.command import SHARED

needs_replies = pytest.mark.skipif(not (SHARED / "replies").exists(), reason="../shared/replies is absent")
PROMPT = "Which?\nA. $900\nB. Lisbon\nC. Oslo\nD. None of these"


def marked(match, answer, reply, schema=""):
    return mark(match, Question(PROMPT, (answer,) * bool(answer), schema), reply)


@pytest.mark.parametrize(
    ("reply", "number"),
    [
        ("<think>The answer is 5.</think>It comes to 6.", "6"),
        ("The total is **91**. That is 50 + 41.", "91"),
        ("She has **50** in May. In June 41 more, so 91.", "91"),
        ("**Step 1:** add 50 and 41.\n**Step 2:** that gives 91", "91"),
        ("**Final Answer**\n\n$\\boxed{\\$1{,}250}$ over 3 years", "1250"),
        ("\\boxed{x = 12 \\text{ cm}^2}", "12"),
        ("\\boxed{\\dfrac{3}{4}}", "0.75"),
        ("\\boxed{2^{5}}", "32"),
        ("\\boxed{033}", "33"),
        ("\\boxed{90^\\circ}", "90"),
        ("First \\boxed{8}. Wait, I counted 2 twice.\n\\boxed{6}", "6"),
        ("The answer is 40. Sorry, I forgot the tip: it is 44.", "44"),
        ("The answer is 44. Wait, let me check: 40 + 4 = 44. Yes.", "44"),
        ("The answer is 44. Actually, that is 10% more than 40.", "44"),
        ("The answer is 6 * 7 = 42.", "42"),
        ("Answer: She has 16 eggs. She eats 3. That leaves 13.", "13"),
        ("5 + 6 = 11\n\n**Answer:** In 2 days she makes $22.\n\nAsk if step 1 is unclear.", "22"),
        ("If the answer is 3, it is odd. It is even: 4.", "4"),
        ("She earns $18 (9 eggs at $2).", "18"),
        ("It is 8, not 9.", "8"),
        ("9 - 2 = 7\n#### 7\n\nQuestion: And 1 + 1?\n#### 2", "7"),
        ("#### 1. Add\nIt is 7.", "7"),
        ("He owes -$35.", "-35"),
        ("Read pages 5-7", "7"),
        ("It is 12\u202f500 km\u00b2, or so.", "12500"),
        ("Es sind 3,5 Liter.", "3.5"),
        ("About 1.5 million.", "1500000"),
        ("It is 1.2 \u00d7 10\u00b3.", "1200"),
        ("The answer is seven.", "7"),
        ("\u7b54\u6848\u662f42\u3002", "42"),
        ("The rate is 25%.", "25"),
        ("The answer is \\boxed{12}.\n\nIf she had bought 5 instead, the total would be 15.", "12"),
        ("**Final answer: 12**\n\nA common mistake is to add the two, which makes 7.", "12"),
        ("The answer is 25 minutes. That includes the wait, which is 10 minutes.", "25"),
        ("The answer is 8.\n\nTo verify this answer: 8 - 3 = 5.", "8"),
        ("Answer:\n\n1. Tom has 5.\n2. He buys 3.\n3. So he has 8.", "8"),
        ("## Calculate the final answer\n5 apples and 3 more give 8.", "8"),
        ("\\boxed{2\\frac{1}{2}}", "2.5"),
        ("It takes 2\u00bd hours.", "2.5"),
        ("The answer is $2^{10} = 1024$", "1024"),
        ("The answer is $3\\sqrt{4}$.", "6"),
        ("The answer is 9... no wait, 8.", "8"),
        ("Answer: 9\n\nWait, let me recompute. 5 + 3 = 8.", "8"),
        ("Janet makes $18 a day.\n\nVerification: 16 - 3 - 4 = 9 eggs", "18"),
        ("So **he pays $64 for 16 glasses.**", "64"),
        ("Answer: 5 apples were there at first. He buys 3 more, so he has 8.", "8"),
        ("**Answer:** Kylar pays $64 for the 16 glasses.", "64"),
        ("8\n\nExplanation: he had 5 and got 3.", "8"),
        ('{"why": "5+3", "answer": 8, "confidence": 0.9}', "8"),
        ("\\boxed{5} or \\boxed{6}", None),
        ("The answer is 12 or 21.", None),
        ("I cannot tell.", None),
    ],
)
def test_numbers(reply, number):
    assert marked("number", number or "12", reply) is (True if number else None)
    assert not any(marked("number", other, reply) for other in ("1", "2", "3", "5", "9", "40", "50"))


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("C", "C"),
        ("c)", "C"),
        ("**C. Oslo**\n\nIt lies further north than B.", "C"),
        ("Oslo", "C"),
        ("The answer is $900.", "A"),
        ("<think>The answer is (B).</think>\nAnswer: **C**", "C"),
        ("So it is $\\boxed{\\text{(C)}}$.", "C"),
        ("The correct answer is:\n\n**C) Oslo**\n\nOption A is wrong, and so is B.", "C"),
        ("The correct option is C because A is a price.", "C"),
        ("A. No.\nB. No.\nC. Yes.\n\nOption C is correct.", "C"),
        ("It lies on the coast and is the seat of a king. The answer is (B). Wait, no: the answer is (C).", "C"),
        ("The answer is B. Actually, it is C.", "C"),
        ("It lies on the coast and is the seat of a king. The answer is (B).\n\nFinal answer: C", "C"),
        ("It lies on the coast and is the seat of a king. The answer is (C).\n\nThe answer is (F).", "C"),
        ("The answer is (A).\nThe answer is (D).\nThe answer is (C).", "C"),
        (
            "The answer is (C).\n\nQuestion: Which is south?\nIt is the one on the warm Tagus. The answer is (B).",
            "C",
        ),
        ("The answer is C, not B.", "C"),
        ("The answer is (C). A common wrong answer is (B).", "C"),
        ("The answer is I.", "I"),
        ("That city is known as C. Oslo, on its fjord.", "C"),
        ("It is best described by option C.", "C"),
        ("Let's go through the answers:\n\nA. No.\nB. No.\nC. Yes.\n\nThe best fit is **C**.", "C"),
        ("Answer: C\n\nIf the question had asked for the warmest of them, the answer would be B.", "C"),
        ("**C. Oslo**\n\nMany think the answer is B, but it lies south.", "C"),
        ("The answer is A. Wait, no. Oslo is colder. C.", "C"),
        ('{"answer": "C"}', "C"),
        ("The answer is C\r\n", "C"),
        ("The answer is Oslo, for its fjord.", "C"),
        ("The coldest is **Oslo**.", "C"),
        ("The answer is (B) Lisbon or (C) Oslo.", None),
        ("We can rule out option C.", None),
        ("Water boils at 100 C. It is hot.", None),
        ("The answer is A city that I do not know.", None),
        ("I think vitamin C helps.", None),
        ("The answer is not (B).", None),
        ("The answer is (B) or (C).", None),
        ("A. $900\nB. Lisbon\nC. Oslo", None),
    ],
)
def test_choices(reply, letter):
    found = [each for each in "ABCDEFGHIJ" if marked("choice", each, reply)]
    assert found == [letter] * bool(letter) and (marked("choice", "A", reply) is None) == (letter is None)


CALL = json.dumps({"name": "ship", "arguments": json.dumps({"id": "K-1", "fast": True})})


@pytest.mark.parametrize(
    ("match", "answer", "reply", "right"),
    [
        ("exact", "billing", "It is about an invoice.\n\n**Answer:** Billing.", True),
        ("exact", "billing", "**Billing**\n\nIt is about an invoice.", True),
        ("exact", "billing", "Billing or sales", False),
        ("exact", "a_b*c", "`a_b*c`", True),
        ("exact", "1.5", "15", False),
        ("contains", "\u5317\u4eac", "\u9996\u90fd\u662f\u5317\u4eac\u5e02", True),
        ("contains", "__init__", "Define `__init__` there.", True),
        ("contains", "can", "You can't.", False),
        ("contains", "7", "It fell to -7.", False),
        ("contains", "250", "It is 1,250.", False),
        ("contains", "4", "It is 4.00, in 2020.", True),
        ("contains", "Oslo", "<think>Oslo?</think>Lima.", False),
        ("exact", "billing", "Answer: billing. There is an invoice.", True),
        ("exact", "Paris", "The answer is Paris.\n\nWait, no, it's Lyon.", False),
        ("exact", "__init__", "init", False),
        ("contains", "refundable", "It is non-refundable.", False),
        ("contains", "4", "1/4", False),
        ("contains", "4.5", "It costs $4.50.", True),
        ("contains", "5", "It weighs 5kg.", True),
        ("math", "3/4", "**Answer: 3/4**", True),
        ("math", "1", "The answer is x^2 + 1.", False),
        ("math", "2", "The answer is 2\u221a2.", False),
        ("math", "3", r"The solutions are \boxed{2} and \boxed{3}.", False),
        ("math", "5", "\\boxed{4}\n\nWait, I made a mistake. The final answer is $5$.", True),
        ("json", '{"a": 1}', '{"x": oops, "inner": {"a": 1}}', None),
        ("json", '{"a": 1}', '{"a": 1, "b": NaN}', None),
        ("json", '{"a": 1}', '{"a": 1}\n\nI use {} for none.', True),
        ("regex", r"^K-\d{4}$", "K-1234\n", True),
        ("regex", r"^K-\d{4}$", "It is K-1234", False),
        ("math", r"\frac{\sqrt{2}}{2}", r"So it is \boxed{\frac{1}{\sqrt{2}}}, for all 3 cases.", True),
        ("math", "x^2 + 2x + 1", "The answer is $(x+1)^2$.", True),
        ("math", "x^2 + 1", r"\boxed{(x+1)^2}", False),
        ("math", "2", "No idea.", None),
        ("json", '{"a": 1}', 'Here:\n```json\n{"a": 1.0, "b": 2}\n```\nSee [1].', True),
        ("json", '{"a": 1}', 'Not {"a": 2} but {"a": 1}, see [1].', True),
        ("json", '{"a": 1}', '{"a": true}', False),
        ("json", '{"a": [1]}', '{"a": [1, 2]}', False),
        ("json", '{"a": 1}', '{"x": {"a": 1}, "cut', None),
        ("json", '{"a": 1}', "[" * 100_000, None),
        ("json", '{"name": "ship", "arguments": {"fast": true}}', CALL, True),
        ("json", '{"name": "ship"}', f"{CALL}\n{CALL}", False),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_the_other_matches(match, answer, reply, right):
    assert marked(match, answer, reply) is right


def test_a_schema_is_held_to_and_fetches_nothing():
    schema = json.dumps({"type": "object", "required": ["n"], "properties": {"n": {"type": "integer"}}})
    assert [marked("json", "", reply, schema) for reply in ('{"n": 1}', '{"n": "1"}', "n is 1")] == [True, False, None]
    with pytest.raises(InputError, match="does not hold"):
        marked("json", "", "{}", '{"$ref": "other.json"}')


def test_a_runaway_pattern_is_the_suites_fault_and_no_wrong_answer(monkeypatch):
    monkeypatch.setattr(matches, "PATTERN_LIMIT_S", 0.01)
    with pytest.raises(InputError, match="Simplify"):
        marked("regex", r"^(a|aa)+(\1|b)*$", "a" * 5000 + "!")


@pytest.mark.slow
def test_a_formula_that_never_ends_is_given_up_on():
    assert not marked("number", "1", r"\boxed{9^{9^{9^{9}}}}")
    assert marked("number", "8", r"\boxed{2^3}")


PIECES = [
    "The answer is ",
    "Answer:",
    "\\boxed{",
    "}",
    "{",
    "**",
    "\n",
    "1",
    "0",
    "/",
    ",",
    ".",
    "-",
    "(A)",
    "e9",
    " or ",
    "Wait",
    '"',
]


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=14).map("".join))
def test_no_reply_breaks_a_match(reply):
    for match, answer in (("exact", "x"), ("contains", "x"), ("number", "1"), ("choice", "A"), ("json", "{}")):
        assert marked(match, answer, reply) in (True, False, None)


@needs_replies
def test_the_shared_samples_are_graded_as_labelled():
    rows = map(json.loads, (SHARED / "replies/grading.jsonl").read_text().splitlines())
    assert [row for row in rows if bool(marked(row["match"], row["expected"], row["reply"])) != row["right"]] == []


@needs_replies
def test_real_replies_score_no_more_than_a_point_under_their_publishers_marks():
    ours, theirs = {}, {}
    with lzma.open(SHARED / "replies/mmlu-pro.jsonl.xz", "rt") as lines:
        for row in map(json.loads, lines):
            prompt = "\n".join(f"{letter}. {text}" for letter, text in zip("ABCDEFGHIJ", row["options"], strict=False))
            ours.setdefault(row["model"], []).append(
                bool(mark("choice", Question(prompt, (row["answer"],)), row["reply"]))
            )
            theirs.setdefault(row["model"], []).append(row["predicted"] == row["answer"] and not row["guessed"])
    assert len(ours) == 6 and min((sum(ours[model]) - sum(theirs[model])) / 6.02 for model in ours) >= -1


@pytest.mark.skipif(not (SHARED / "gsm8k").exists(), reason="../shared/gsm8k is absent")
def test_every_gsm8k_solution_is_read_as_its_own_answer():
    solutions = [json.loads(line)["answer"] for line in (SHARED / "gsm8k/test.jsonl").read_text().splitlines()]
    assert [matches.answer_in_target("number", text) for text in solutions] == [
        text.rpartition("#### ")[2].replace(",", "") for text in solutions
    ]


@pytest.mark.parametrize(
    ("answer", "reply"),
    [
        ("5", "It is not 5. It is 11."),
        ("5", "It isn\u2019t **5**; it's 11."),
        ("5", "I don't think it is 5."),
        ("5", "11, not 5."),
        ("5", "It is 11 rather than 5."),
        ("5", "5 is wrong. It is 11."),
        ("5", "5 is not the answer."),
        ("5", "Is it 5? No, it is 11."),
        ("5", "5 + 6 = 11"),
        ("5", "6 plus 5 is 11."),
        ("5", "First I had 5. The answer is 11."),
        ("5", "With 5 left over, we get \\boxed{11}."),
        ("5", "It is 5. Wait, no, it is 11."),
        ("5", "5... sorry, I meant 11."),
        ("5", "It is 5. Actually, 11."),
        ("5", "You might think 5, but it is 11."),
        ("5", "The answer is 5. Let me check: 5 + 6 = 11. Final answer: 11"),
        ("5", "It is 5 or 11."),
        ("5", "It could be 3, 4, 5, 6 or 7."),
        ("5", "Either 4 or 5."),
        ("5", "Neither 4 nor 5."),
        ("Sydney", "It is not Sydney but Canberra."),
        ("Sydney", "Sydney is not the capital. Canberra is."),
        ("Sydney", "Many people think it is Sydney, but it is Canberra."),
        ("Sydney", "Sydney is larger. The answer is Canberra."),
        ("Sydney", "Sydney. Actually, it's Canberra."),
        ("Sydney", "Sydney or Canberra."),
        ("Sydney", "It is either Canberra or Sydney."),
        ("refund", "There is no refund."),
        ("eligible", "You are not eligible."),
        ("no", "Yes, there is no problem."),
        ("yes", "Yes or no."),
        ("A", "That is a hard one: B."),
        ("A", "I have a feeling about it."),
    ],
)
def test_an_answer_that_is_only_mentioned_is_not_contained(answer, reply):
    assert mark("contains", Question("What is it?", (answer,)), reply) is False


@pytest.mark.parametrize(
    ("answer", "reply"),
    [
        ("11", "It is not 5. It is 11."),
        ("5", "It is 5, not 11."),
        ("5", "2 + 3 = 5"),
        ("5", "5 = 2 + 3"),
        ("5", "It is 11. Wait, no, it is 5."),
        ("5", "It is 5. Let me check: 5 + 6 = 11, as given."),
        ("5", "It is 5. Some say 11, but that is wrong."),
        ("5", "If I am not mistaken, 5."),
        ("5", "No, 5."),
        ("5", "You need 5 or more."),
        ("0.5", "It is 0.5 or 50%."),
        ("1125", "The answer is $1,125.00."),
        ("Oslo", "Not only Oslo has one."),
        ("Oslo", "It is Oslo, but it is small."),
        ("Oslo", "Oslo. I hope this answer is helpful."),
        ("Oslo", "Oslo. Actually, it is also the largest city in the country."),
        ("Oslo", "Oslo is not the oldest city, but it is the capital."),
        ("Oslo", "The capital is Oslo, or Christiania as it was once called."),
        ("Oslo", "The answer is simple: Oslo."),
        ("billing", "billing. Sorry to hear of the trouble."),
        ("billing", "Write to billing or call us."),
        ("refundable", "It is refundable. Shipping is not refundable."),
        ("not allowed", "That is not allowed."),
        ("no", "No, that is not so."),
        ("Marie Curie", "Marie\nCurie"),
        ("C", "Vitamin C helps."),
    ],
)
def test_one_that_is_given_is(answer, reply):
    assert mark("contains", Question("What is it?", (answer,)), reply) is True


def test_contains_reads_the_question_and_its_options():
    assert mark("contains", Question("Which of Paris and Bonn is not in Germany?", ("Paris",)), "Paris is not.")
    assert mark("contains", Question("Where?", ("Oslo", "Christiania")), "Oslo or Christiania.")
    for answer in ("C", "Oslo"):
        replies = ("C", "Oslo", "It lies in Oslo, I think.", "B", "It is Lisbon, a city far from Oslo.")
        assert [marked("contains", answer, reply) for reply in replies] == [True, True, True, False, False]


@pytest.mark.skipif(not (SHARED / "gsm8k").exists(), reason="../shared/gsm8k is absent")
def test_contains_takes_the_result_of_gsm8ks_own_solutions():
    rows = [json.loads(line) for line in (SHARED / "gsm8k/test.jsonl").read_text().splitlines()]
    solved = [(row["question"], *re.sub("<<.*?>>", "", row["answer"]).split("\n#### ")) for row in rows]
    right = [mark("contains", Question(asked, (answer.replace(",", ""),)), reply) for asked, reply, answer in solved]
    assert sum(right) >= 0.99 * len(rows)


def test_a_missing_call_or_format_is_wrong_and_not_unparsed():
    call = '{"name": "ship", "arguments": {"id": "K-1"}}'
    replies = (CALL, "I have shipped it.", f"<tool_call>{call}</tool_call>", call)
    assert [mark("json", Question("", (call,), demand="tools"), each) for each in replies] == [True] + [False] * 3
    for demand, without in (("tools", False), ("json", False), ("", None)):
        question = Question("", ('{"kg": 2}',), demand=demand)
        assert [mark("json", question, each) for each in ('So: {"kg": 2}', "Two kilos.")] == [True, without]


@pytest.mark.parametrize(
    ("prompt", "answer", "reply"),
    [
        ("Do not use a calculator, what is 2+3?", "5", "It is not 5. It is 11."),
        ("Do not use a calculator, what is 2+3?", "5", "5 is wrong. It is 11."),
        ("Which is not even?", "5", "5 is not the answer."),
        ("True or false: is the sky green?", "true", "That is not true."),
        ("Why isn't my login working?", "billing", "This is not billing. It is technical."),
        ("Which is not a mammal?", "shark", "It is not the shark."),
        ("Where?", "Paris", "The capital is either Paris or Lyon."),
        ("Where?", "Paris", "The capital is either Lyon or Paris, depending on the year."),
        ("Where?", "Paris", "The capital could be Paris or Lyon."),
        ("Where?", "Paris", "Paris, or maybe Lyon."),
        ("Where?", "Paris", "Paris, Lyon, or Nice."),
        ("Paris or Lyon?", "Paris", "Paris, or Lyon."),
        ("Where?", "Paris", "Paris is incorrect. It is Lyon."),
        ("Where?", "Paris", "The answer is Lyon. The largest city is Paris."),
        ("Which gas?", "oxygen", "The answer is nitrogen. Oxygen makes up a fifth."),
        ("Billing or technical?", "Billing", "Billing came to mind. The answer is technical."),
        ("Spam?", "spam", "This email is not considered spam."),
        ("Spam?", "spam", "It doesn't look like spam."),
        ("Spam?", "spam", "It would not be classified as spam."),
        ("Tone?", "positive", "The review is not very positive."),
        ("Tone?", "positive", "It is not at all positive."),
        ("Sum?", "5", "At first I got 5, but the correct result is 11."),
        ("Sum?", "5", "I get 5. However, the correct total is 11."),
        ("Is it?", "no", "No. Wait, yes."),
    ],
)
def test_no_prompt_makes_a_denial_or_a_hedge_right(prompt, answer, reply):
    assert mark("contains", Question(prompt, (answer,)), reply) is False


@pytest.mark.parametrize(
    ("prompt", "answer", "reply"),
    [
        ("Is it?", "no", "No, that is incorrect."),
        ("Is it?", "no", "No, sorry, that's wrong."),
        ("Is it Sydney?", "no", "No, actually it's Canberra."),
        ("Is it?", "false", "False. That is incorrect; the sky is blue."),
        ("Judge it.", "invalid", "Invalid. This is wrong because the date is past."),
        ("Where?", "Paris", "The answer is straightforward. The capital is Paris."),
        ("Where?", "Paris", "The answer is unambiguous. Paris has been the capital for centuries."),
        ("Which gas?", "oxygen", "The answer is elementary. It is oxygen."),
        ("Where?", "Paris", "The capital is Paris. I hope this answer is satisfactory."),
        ("Which gas?", "oxygen", "It is oxygen. I hope my answer is sufficient."),
        ("Where?", "Paris", "The answer is the following:\nParis"),
        ("Which of the following is NOT a mammal: shark, whale", "shark", "The shark is not a mammal."),
        ("Which is not the capital of a country?", "Sydney", "Sydney is not the capital of a country."),
        ("Which number is wrong: 2, 4, 5", "5", "5 is wrong."),
        ("Why does it fail?", "numpy", "numpy is not installed."),
        ("Why does it fail?", "password", "The password is incorrect."),
        ("Why does it fail?", "password", "Your database password is not correct."),
        ("Who?", "Shakespeare", "None other than Shakespeare!"),
        ("Salt?", "NaCl", "NaCl, or sodium chloride."),
        ("Salt?", "sodium chloride", "NaCl, or sodium chloride."),
        ("How many at first?", "5", "At first there were 5, but two left."),
    ],
)
def test_an_ordinary_right_reply_is_contained(prompt, answer, reply):
    assert mark("contains", Question(prompt, (answer,)), reply) is True
