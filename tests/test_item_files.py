"""Files of items as people write them: each is read rightly, or refused with its cause."""

import json
import os

import pandas as pd
import pytest

from dropgate import InputError
from dropgate.engine.client.responses import Completion, ToolCall
from dropgate.evaluation.dataset.own_task import items_of, question_of
from dropgate.evaluation.runner.sender import reply_from
from dropgate.evaluation.scorers.matches import mark
from dropgate.evaluation.suite import SuiteTask
from tests.support.command import DROPGATE, run

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def read(tmp_path):
    def read(rows, name=None, **keys):
        path = tmp_path / (name or ("ours.csv" if isinstance(rows, str) else "ours.jsonl"))
        path.write_text(rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows)))
        read.spec = SuiteTask.model_validate({"name": "ours", "file": path, **keys})
        return items_of(read.spec, path)

    return read


@pytest.fixture
def marks(read):
    def marks(rows, replies, **keys):
        items = read(rows, **keys).items
        return [mark(read.spec.match, question_of(read.spec, i), r) for i, r in zip(items, replies, strict=True)]

    return marks


@pytest.mark.parametrize(
    ("row", "keys", "prompt"),
    [
        ({"prompt": "Route it.", "input": "My bill"}, {}, "Route it.\n\nMy bill"),
        ({"input": "My bill", "instruction": "Route it."}, {}, "Route it.\n\nMy bill"),
        ({"instruction": "Say hi.", "input": ""}, {}, "Say hi."),
        ({"question": "Who?", "context": ["Ann ran.", "Bo sat."]}, {}, "Ann ran.\n\nBo sat.\n\nWho?"),
        ({"prompt": "Ann ran.\nQ: Who?", "question": "Who?", "context": "Ann ran."}, {}, "Ann ran.\nQ: Who?"),
        ({"ask": "Who?", "context": "Ann ran.", "input": "x"}, {"prompt": "Ask"}, "Ann ran.\n\nWho?"),
        ({"text": "My bill", "prompt": "Route it."}, {"prompt": ["prompt", "text"]}, "Route it.\n\nMy bill"),
        ({"prompt": "Who?", "context": "ticket 12"}, {"ignore": "context"}, "Who?"),
        ({"prompt": "Who?", "system": "crm"}, {"slices": "system"}, "Who?"),
    ],
)
def test_every_part_of_the_prompt_is_sent_once(read, row, keys, prompt):
    (item,) = read([row | {"answer": "a"}], **keys).items
    assert (item.prompt, item.messages) == (prompt, [])


def test_one_instruction_with_many_cases_is_many_items_and_the_summary_says_how_it_was_read(read):
    rows = "".join(f"{n},Is it one of 0 1 2 3?,{n % 4},yes\n" for n in range(6))
    file = read(f"id,prompt,input,answer\n{rows}")
    assert file.summary == (
        "ours.csv: 6 rows gave 4 items; 2 repeats were merged. Columns used: prompt, input, answer. Ignored: id."
    )


def test_a_system_prompt_and_a_history_become_turns(read):
    system, history = {"role": "system", "content": "Be brief."}, [*HI, {"role": "assistant", "content": "Yes?"}]
    rows = [{"prompt": "Hi"}, {"messages": history, "prompt": "Well?"}]
    items = read([row | {"system": "Be brief.", "answer": "a"} for row in rows]).items
    assert [item.messages for item in items] == [
        [system, *HI],
        [system, *history, {"role": "user", "content": "Well?"}],
    ]


@pytest.mark.parametrize("match", ["contains", "choice"])
@pytest.mark.parametrize("answers", [("B", "A"), ("Oslo", "Lima"), (1, 0), (2, 1), ("1.0", "0.0"), ("b)", "(A)")])
@pytest.mark.parametrize(
    "choices",
    [
        ["Lima", "Oslo"],
        "Lima|Oslo",
        "A. Lima\nB. Oslo",
        "['Lima' 'Oslo']",
        {"label": [*"AB"], "text": ["Lima", "Oslo"]},
    ],
)
def test_choices_are_listed_and_the_answer_may_name_one_in_any_way(read, choices, answers, match):
    rows = [{"question": f"Q{n}?", "choices": choices, "answer": answer} for n, answer in enumerate(answers)]
    items = read(rows, match=match).items
    assert [(item.prompt, item.answers) for item in items] == [
        ("Q0?\nA. Lima\nB. Oslo", ("B",)),
        ("Q1?\nA. Lima\nB. Oslo", ("A",)),
    ]


def test_a_column_for_each_choice_but_not_one_for_each_operand(read):
    assert read("question,A,B,answer\nWhere?,Lima,Oslo,B\n").items[0].prompt == "Where?\nA. Lima\nB. Oslo"
    assert read("question,a,b,answer\nThe sum?,1,2,3\n").items[0].prompt == "The sum?"


@pytest.mark.parametrize("match", ["contains", "exact", "number"])
@pytest.mark.parametrize(
    ("delimiter", "written", "said"),
    [
        (",", ["2.0", "2.5", "1e-05", "0.30000000000000004"], ["2", "2.5", "0.00001", "0.3"]),
        (";", ["3,5", "1,125", "2.000,25", "7"], ["3.5", "1.125", "2000.25", "7"]),
        (",", ['"3,5"', '"1,125"', "2.125"], ["3.5", "1.125", "2125"]),
        (",", ['"1,125"', '"$2,500.00"', "1.125"], ["1125", "2500", "1.125"]),
        (";", ["1,125", "3.5"], ["1125", "3.5"]),
    ],
)
def test_numbers_as_pandas_and_spreadsheets_write_them(marks, match, delimiter, written, said):
    rows = "".join(f"Q{n}{delimiter}{cell}\n" for n, cell in enumerate(written))
    assert marks(f"prompt{delimiter}answer\n{rows}", said, match=match) == [True] * len(said)
    wrong = ["1125" if each == "1.125" else "1.125" for each in said]
    assert not any(marks(f"prompt{delimiter}answer\n{rows}", wrong, match=match))


def test_whatever_pandas_writes_gives_the_same_items(read):
    rows = [
        {"messages": HI, "answers": ["it's", "b"], "max_tokens": 9, "response_format": {"type": "json_object"}},
        {"messages": [{"role": "user", "content": "Ho"}], "answers": ["c"]},
    ]
    frame = pd.DataFrame(rows)
    forms = {
        "a.csv": frame.to_csv(),
        "a.json": frame.to_json(orient="records", indent=2),
        "a.jsonl": frame.to_json(orient="records", lines=True),
        "b.jsonl": "\n".join(map(json.dumps, frame.to_dict("records"))),
        "a.txt": frame.to_json(orient="records"),
    }

    def seen(file):
        return [(item.messages, item.answers, json.dumps(item.fields, sort_keys=True)) for item in file.items]

    assert [seen(read(text, name)) for name, text in forms.items()] == [seen(read(rows))] * len(forms)


def test_cells_of_several_lines_are_not_taken_for_stray_quotes(read):
    cells = ("Dear Sir,\nwhere is it?", "Hello, you\nWhat is 2?", "Add 1,000 and 2.\nBe brief.", "Sum:\na,1\nb,2")
    rows = "".join(f'"{cell}",4\n' for cell in cells)
    assert [item.prompt for item in read(f"prompt,answer\n{rows}Plain,5\n").items] == [*cells, "Plain"]


def test_two_columns_of_answers_that_agree_or_are_told_apart(read):
    assert read("prompt,answer,expected\na,1,1\nb,,2\n").items[1].answers == ("2",)
    assert read("prompt,answer,expected\na,1,2\n", answer="expected").items[0].answers == ("2",)


@pytest.mark.parametrize(
    ("rows", "name", "message"),
    [
        ("prompt,answer,expected\na,1,2\n", None, "line 2: the columns answer and expected give different answers"),
        ("prompt,answer,Answer\na,1,2\n", None, "line 2: two columns are named answer"),
        ('prompt,answer\nQ1,1\n"Q2,2\nQ3,3\nA 4",4\nQ5,5\n', None, "line 3: a quote opens here, and takes in 3 lines"),
        ('prompt,answer\nQ1,1\n"Q2,2\nA 3",3\n', None, "line 3: a quote opens here"),
        ('prompt\tanswer\nQ1\t"1\nQ2\t2\nQ3\t3"\n', "a.tsv", "line 2: a quote opens here"),
        ("prompt,text,answer\n" + "".join(f"Rude?,t{n},no\n" for n in range(9)), None, r"`prompt: \[prompt, text\]`"),
        ("prompt,text,answer\nRude?,a,no\nRude?,b,yes\n", None, r"another answer.*`prompt: \[prompt, text\]`"),
        ("prompt;answer\na;1,125\n", None, "line 2: the answer 1,125 may mean 1125 or 1.125"),
        ('prompt,answer\na,"1,125"\nb,2.5\nc,"2,5"\n', None, "The column has both 2.5 and 2,5"),
        ("prompt,answer\na,#DIV/0!\n", None, "mark for no value"),
        ("prompt,answer\na,1.23457E+11\n", None, "a spreadsheet has rounded"),
        ("prompt,answer\na,\"['x', 'y']\"\n", None, "name the column answers"),
        ([{"prompt": "a", "answer": float("nan")}], None, "line 1: the answer is empty"),
        ([{"prompt": "a", "choices": [*"xyz"], "answer": 1}], None, "from 0 or from 1"),
        ([{"prompt": "a", "choices": [*"xyz"], "answer": "w"}], None, "'w' is not the letter or text of one"),
        ([{"messages": HI}], None, "no column named answer/.*Its columns are: 'messages'.*match: judge"),
        ([{"messages": HI, "context": "c", "answer": "a"}], None, "the row has context as well"),
        ([{"prompt": "a", "answer": "a", "temperature": 21}], None, r"temperature is 21.*ignore: \[temperature\]"),
        ([{"prompt": "a", "answer": "a", "tool_choice": "required"}], None, "the item has no tools"),
        ('{"prompt": {"0": "a"}, "answer": {"0": "b"}}', "a.json", 'orient="records"'),
        ('{\n "data": [{"prompt": "a", "answer": "b"}]\n}', "a.json", "If the rows are under 'data'"),
        ('[\n{"prompt": "a", "answer": "b"},\n{"prompt": "c"}\n]', "a.json", "item 2: the answer is empty"),
        ('[\n{"prompt": "a", "answer": "b"},\n{"prompt": }\n]', "a.json", "line 3: not JSON"),
        ("PK\x03\x04", "a.xlsx", "is an Excel workbook.*Save the sheet as CSV"),
        ("PAR1", "a.parquet", "Export it as JSONL or CSV"),
        ("", "a.csv", "holds no items"),
    ],
)
def test_what_is_unclear_is_refused_with_its_cause(read, rows, name, message):
    with pytest.raises(InputError, match=message):
        read(rows, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["huge.jsonl", "huge.csv"])
def test_a_huge_file_is_refused_unread(home, site, tiny, name):
    (home / name).touch()
    os.truncate(home / name, 2**40)  # To read or hash this much would outlast the test.
    (home / "suite.yaml").write_text(f"tasks: [{{name: ours, file: {name}}}]")
    site("slots: {default: {suite: suite.yaml}}")
    for words in (f"triage {tiny}", "evaluate --url http://127.0.0.1:9/v1 --model m"):
        result = run("-c", f"ulimit -t 120 -d 2000000; exec {DROPGATE} {words}", program="bash")
        assert (result.returncode, "larger than the limit of 1,024 MiB" in result.stderr) == (2, True), result.stderr


def rows_between_quotes(row):
    rows = [row.format(n=n) for n in range(152)]
    rows[0], rows[150] = f'"{rows[0]}', rows[150].replace(",", '",', 1)
    return "\n".join(rows)


@pytest.mark.parametrize(
    "text",
    [
        "prompt,answer,notes\n" + rows_between_quotes("q{n},a"),
        "prompt,answer\n" + rows_between_quotes("q{n}, a"),
        "prompt,answer\n" + rows_between_quotes("Add {n},500"),
        "prompt,answer,notes\nq,a,checked\n" + "".join(f'q{n},a,"\n' for n in range(100)),
        'prompt,answer,notes\n"a,b",x,"\nq2,y,"\n',
        'prompt,answer\nq1,"a\nq2,5"\n',
        'prompt,answer,notes\nq1,"a\nq2,b\nq3,5"\nq4,c\n',
    ],
    ids=lambda text: ascii(text[:40]),
)
def test_stray_quotes_lose_no_row(read, text):
    with pytest.raises(InputError, match="a quote opens here"):
        read(text)


@pytest.mark.parametrize(
    "row",
    [
        '"Price: $1,200\nWhat is half?",600',
        '"SELECT a,b\nFROM t\nGROUP BY a,b\nWhat does it do?",groups',
        '"name,age\nAnn,3\nBo,4\nWho is older?",Bo',
        '"x = max(1,2)\nprint(x)",2',
        'Write it.,"x = 1\nprint(x,y)"',
        'List them.,"Rent\n$1,200"',
    ],
)
def test_a_quoted_cell_with_commas_and_lines_is_one_cell(read, row):
    assert len(read(f"prompt,answer\n{row}\nq,2\n").items) == 2


def choice_rows(choices, *answers):
    return [{"question": f"Q{n}?", "choices": choices, "answer": answer} for n, answer in enumerate(answers)]


@pytest.mark.parametrize(
    ("rows", "letters"),
    [
        (choice_rows([*"4210"], 0, 1), "AB"),
        (choice_rows([*"4210"], "0", "1"), "DC"),
        (choice_rows(["O", "AB", "A", "B"], "C. A"), "C"),
        (choice_rows(["O", "AB", "A", "B"], "A", "O"), "CA"),
        ("question,choice1,choice2,choice3,answer\nQ,x,y,z,2\n", "B"),
        ("question,choice1,choice2,choice3,answer\nQ,x,y,z,B\n", "B"),
        ("question,Option 1,Option 2,answer\nQ,x,y,y\nR,x,y,x\n", "BA"),
        ("question,Option 1,Option 2,answer\nQ,x,y,Option 2\n", "B"),
        ("question,A,B,C,D,answer\nQ,w,x,y,z,y\n", "C"),
        ("question,A,B,C,D,answer\nQ,w,x,y,z,0\nR,w,x,y,z,3\n", "AD"),
        ("question,A,B,C,D,answer\nQ,w,,y,z,C\n", "B"),
    ],
)
def test_the_key_is_the_option_that_the_file_means(read, rows, letters):
    items = read(rows).items
    assert "".join(item.answers[0] for item in items) == letters and all("\nB. " in item.prompt for item in items)


@pytest.mark.parametrize(
    ("rows", "name", "message"),
    [
        (choice_rows([4, 2, 1, 0], 0), None, "may mean '0' or '4'"),
        (choice_rows([*"4210"], 4), None, "by text or from 1"),
        ("question,choices,answer\nQ,4|2|1|0,0\n", None, "by text or from 0"),
        (choice_rows(["O", "AB", "A", "B"], "A"), None, "may mean 'O' or 'A'.*as in 'A. O'"),
        ("prompt;answer\na;1.000\nb;12.500\nc;7\n", None, "may mean 1 or 1000.*by commas"),
        ('prompt,answer\na,"2,3"\nb,"12,500"\n', None, "may mean 12500 or 12.5. The column has 2,3"),
        ("prompt,answer\na,nan\n", None, "save the file as JSONL"),
        ('{"prompt": ["2+2?", "3+3?"], "answer": ["4", "6"]}', "a.json", "one object for each item"),
        ('{"instruction": "Add.", "input": ["2+2", "3+3"], "answer": [4, 6]}', "a.json", "one object for each item"),
    ],
)
def test_two_readings_are_refused_with_a_way_out(read, rows, name, message):
    with pytest.raises(InputError, match=f"(?i){message}"):
        read(rows, name)


@pytest.mark.parametrize(
    ("rows", "match", "right", "wrong"),
    [
        ("prompt;answer\na;1,125\nb;2,5\n", "number", ["Das Ergebnis ist 1,125.", "1.125"], ["1125", "1,25"]),
        ("prompt;answer\na;12.500\nb;2,5\n", "number", ["Es sind 12.500 Euro.", "12500"], ["12,5"]),
        ('prompt,answer\na,12500\nb,"2, 3"\n', "contains", ["12,500"], ["12.5"]),
        ("prompt,answer\na,3.10\n", "contains", ["Python 3.10"], ["Python 3.1"]),
        ("prompt,answer\na,$5.00\n", "contains", ["It costs $5", "5 dollars", "5"], ["It costs €5", "5 euros"]),
        ("prompt,answer\na,6.02214E+23\n", "number", ["6.02214e23"], ["6"]),
        ("prompt,answer,expected\na,2,2.0\n", "exact", ["2"], ["20"]),
        ([{"prompt": "a", "answer": "#DIV/0!"}, {"prompt": "b", "answer": "nan"}], "exact", ["#DIV/0!"], ["0"]),
        ([{"prompt": "a", "choices": [], "answer": "x"}, *choice_rows([*"pq"], "q")], "contains", ["x"], ["B"]),
        (choice_rows(["bill", "tech"], "tech"), "exact", ["B. tech", "B", "tech", "(B)"], ["A", "A. tech", "bill"]),
        (choice_rows(["bill", "tech"], "B"), "exact", ["B) tech", "B", "tech"], ["A", "B. bill"]),
    ],
)
def test_the_first_rows_replies(read, rows, match, right, wrong):
    item = read(rows, match=match).items[0]
    assert [reply for reply in right + wrong if mark(match, question_of(read.spec, item), reply)] == right


SHIP = {"name": "ship", "arguments": '{"n": 1}'}


@pytest.mark.parametrize(
    ("answer", "is_call"),
    [
        (SHIP, True),
        ({"name": "ship"}, True),
        ({"id": "call_1", "type": "function", "function": SHIP}, True),
        ({"name": "Bob"}, False),
    ],
)
def test_a_call_is_what_the_server_gave_as_one(read, answer, is_call):
    tools = [{"type": "function", "function": {"name": "ship", "parameters": {}}}]
    (item,) = read([{"prompt": "a", "tools": tools, "answer": answer}], match="json").items
    completions = (
        Completion(text="", finish_reason="tool_calls", tool_calls=(ToolCall(id="1", **SHIP),)),
        Completion(text=json.dumps(SHIP, separators=",:"), finish_reason="stop"),
        Completion(text='{"name": "Bob"}', finish_reason="stop"),
    )
    replies = [reply_from(each, [], reasons=False) for each in completions]
    marks = [mark("json", question_of(read.spec, item), r.text, imitates_call=r.imitates_call) for r in replies]
    assert marks == [is_call, False, not is_call]


def test_answers_may_name_their_options_by_letter_in_one_row_and_by_text_in_the_next(marks):
    rows = "prompt,choices,answer\na,red|blue|green,B\nb,red|blue|green,green\n"
    assert marks(rows, ["B", "C"], match="choice") != marks(rows, ["C", "B"], match="choice")
    assert marks(rows, ["B", "C"], match="choice") == marks(
        rows.replace(",green\n", ",C\n"), ["B", "C"], match="choice"
    )
