"""Conversations, several answers and slices, from the file to the request and the score."""

import base64
import json
from collections import defaultdict

import pytest
from PIL import Image

from dropgate import InputError
from dropgate.config.site import Site, Slot
from dropgate.evaluation.dataset.workload import build_workload
from dropgate.evaluation.requests import Reply
from dropgate.evaluation.suite import Suite, load_suite
from dropgate.pipeline.criteria import criteria_of

JUDGE = "match: judge, judge: {url: 'http://127.0.0.1:9/v1', model: j, rubric: r}"
TOOLS = [{"type": "function", "function": {"name": "ship", "parameters": {"properties": {"kg": {"minimum": 0.5}}}}}]
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def task(tmp_path):
    def build(rows, keys="", chat=True):
        name = "ours.csv" if isinstance(rows, str) else "ours.jsonl"
        (tmp_path / name).write_text(rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows)))
        (tmp_path / "suite.yaml").write_text(f"tasks: [{{name: ours, file: {name}, {keys}}}]")
        return build_workload(load_suite(tmp_path / "suite.yaml"), chat=chat, context_tokens=512).tasks["ours"]

    return build


def scored(task, text, index=0):
    return task.score(index, defaultdict(lambda: Reply(text=text)))


def picture(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


def test_a_conversation_is_sent_as_it_was_written(task):
    turns = [{"role": "system", "content": " {{ Be brief }} "}, *HI, {"role": "assistant", "content": "Yes?"}, *HI]
    rows = [
        {"messages": turns, "tools": TOOLS, "answer": "a"},
        {"messages": HI, "answer": "a"},
        {"prompt": "Ho", "answer": 1},
    ]
    first, second, third = (item.requests[0] for item in task(rows).items)
    assert (list(first.messages), json.loads(json.dumps(first.options["tools"])), first.needs) == (
        turns,
        TOOLS,
        {"tools"},
    )
    assert (list(second.messages), second.needs, third.prompt) == (HI, set(), "Ho")
    assert task(rows, chat=False).items[1].requests[0].text == "User:\nHi\n\nAssistant:\n"


def test_an_image_file_is_put_in_and_is_part_of_the_terms(task, tmp_path):
    def built(colour):
        Image.new("RGB", (8, 8), colour).save(tmp_path / "a.jpg")
        item = task([{"messages": picture("a.jpg"), "answer": "red"}]).items[0]
        return item, criteria_of(Slot(suite=str(tmp_path / "suite.yaml")), Site())

    (red, terms), (blue, other_terms) = built("red"), built("blue")
    data = base64.b64encode((tmp_path / "a.jpg").read_bytes()).decode()
    assert list(blue.requests[0].messages) == picture(f"data:image/jpeg;base64,{data}")
    assert (blue.requests[0].needs, blue.requests[0].prompt) == ({"images"}, "[image]")
    assert (
        red.requests[0].key != blue.requests[0].key and red.document_hash != blue.document_hash and terms != other_terms
    )


@pytest.mark.parametrize(
    "rows",
    [
        [{"prompt": "Where?", "answer": ["Oslo", "Christiania"], "language": "no", "slice": {"Tier": 1}}],
        "prompt,answers,Language,tier\nWhere?,Oslo | Christiania, no ,1\n",
        'prompt,answers,language,tier\nWhere?,"[""Oslo"", ""Christiania""]",no,1\n',
    ],
)
def test_several_answers_and_slices(task, rows):
    ours = task(rows, "slices: [language, tier]")
    assert [scored(ours, reply).value for reply in ("Oslo", "Christiania", "Lima")] == [1, 1, 0]
    assert ours.items[0].slices == {"language": "no", "tier": "1"}


def test_json_by_fields_and_by_schema(task):
    rows = [{"prompt": "a", "answer": {"kg": 1.5}}, {"prompt": "b"}, {"prompt": "c", "schema": {"type": "array"}}]
    ours = task(rows, "match: json, json_schema: {required: [kg]}")
    assert [[scored(ours, reply, n).value for n in range(3)] for reply in ('{"kg": 1.50}', '{"kg": 2}')] == [
        [1, 1, 0],
        [0, 1, 0],
    ]
    assert (scored(ours, "Sorry.").in_doubt, scored(ours, "").in_doubt, scored(ours, "").unparsed) == (1, 0, 1)


@pytest.mark.parametrize(
    ("rows", "keys", "message"),
    [
        ([{"messages": "Hi", "answer": "a"}], "", "line 1: the cell messages is not JSON"),
        ([{"messages": [], "answer": "a"}], "", "line 1: messages must be a list"),
        ([{"messages": [{"role": "usr", "content": "Hi"}], "answer": "a"}], "", "Did you mean user"),
        ([{"messages": [*HI, {"role": "assistant", "content": "a"}], "answer": "a"}], "", "ends with the assistant"),
        ([{"messages": picture("gone.png"), "answer": "a"}], "", "gone.png cannot be read"),
        ([{"messages": picture("suite.yaml"), "answer": "a"}], "", "cannot be read as an image"),
        ([{"messages": HI, "tools": ["ship"], "answer": "a"}], "", "tools must be"),
        ([{"prompt": "a", "answer": []}], "", "the answer is empty"),
        ([{"prompt": "a", "answer": "K"}], "match: choice", "line 1: the answer 'K' is not a letter"),
        ([{"prompt": "a", "answer": "("}], "match: regex", "not a pattern"),
        ([{"prompt": "a", "answer": "few"}], "match: number", "not a number"),
        ([{"prompt": "a", "answer": "{"}], "match: json", "not JSON"),
        ([{"prompt": "a"}], "match: json", "the answer is empty"),
        ([{"prompt": "a"}], "match: json, json_schema: {type: word}", "not a JSON schema"),
        ([{"prompt": "a", "answer": "a"}], "slices: langauge", "no item has the slice"),
        ([{"prompt": "a"}], "match: judge", "go together"),
        ([{"prompt": "a"}], f"{JUDGE}, floor: 50%", "can have no floor"),
        ([{"prompt": "a"}, {"prompt": "b", "answer": "b"}], JUDGE, "only one has an answer"),
    ],
)
def test_what_cannot_be_marked_is_refused_with_its_cause(task, rows, keys, message):
    with pytest.raises(InputError, match=message):
        task(rows, keys)


def shipped(name, **keys):
    suite = Suite.model_validate({"tasks": [{"name": name, **keys}]})
    return build_workload(suite, chat=True, context_tokens=512).tasks[name]


def test_the_tool_chains_next_call_is_right_only_with_what_the_last_result_said():
    chains = shipped("tool_chains")
    for index, item in enumerate(chains.items[:12]):
        document, (*earlier, result) = item.instances[0].doc, item.requests[0].messages
        needed = next(iter(json.loads(document["arguments"]).values()))
        assert result["role"] == "tool" and needed in result["content"] and needed not in json.dumps(earlier)
        call = json.dumps({"name": document["tool"], "arguments": document["arguments"]})
        assert [scored(chains, said, index).value for said in (call, call.replace(needed, "K-1"), "Done.")] == [1, 0, 0]


def test_a_match_takes_the_place_of_an_lm_eval_tasks_own_scoring():
    own, matched = shipped("smoke_arithmetic"), shipped("smoke_arithmetic", match="number")
    reply = f"Not {own.items[0].target} but 77."
    assert (scored(own, reply).value, scored(matched, reply).value) == (1, 0)
    assert own.items[0].requests == matched.items[0].requests and own.rule.identity != matched.rule.identity
    with pytest.raises(InputError, match="takes no match"):
        shipped("smoke_likelihood", match="number")
