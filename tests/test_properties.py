"""Seeded property tests: a parser gives a value or a clear refusal, and the gate keeps its promises."""

import csv
import html
import json
import random
import re
import shlex
from contextlib import suppress

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dropgate import InputError
from dropgate.checkpoint.headers import read_shard
from dropgate.checkpoint.source import stays_inside
from dropgate.config.files import load_yaml
from dropgate.config.flags import Flags
from dropgate.config.site import Site
from dropgate.config.units import parse_count, parse_seconds
from dropgate.config.window import Window
from dropgate.findings import as_plain_text
from dropgate.gate.suite import Gate
from dropgate.gate.task import Rule, Score, judge_task
from dropgate.reports.markdown import as_markdown_text
from tests.support.records import read_own_items

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
PAIRS = st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=120)


def json_like(keys, scalars=SCALARS):
    return st.recursive(scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3))


def sides(pairs):
    rule = Rule(name="t", items=len(pairs), margin=5)
    return rule, [Score(float(ours)) for ours, _ in pairs], [Score(float(theirs)) for _, theirs in pairs]


SITE_PATHS = [
    *(f"hosts.a.{key}" for key in ("role", "gpu", "cards", "window", "window.start", "vllm_args", "price_per_hour")),
    *(
        f"slots.a.{key}"
        for key in ("engine", "needs.context", "fallbacks", "vllm_args", "policy", "load.targets", "waive")
    ),
    *("watches", "notify", "notify.verdicts", "schedules.sweep", "gpus.a", "allow.remote_code", "calibration.file"),
]


@seeded
@given(st.sampled_from(SITE_PATHS), json_like(st.sampled_from(["models", "start", "end", "version", "min_context"])))
def test_any_value_in_a_site_file_is_taken_or_refused_with_its_line(tmp_path, where, value):
    for key in reversed(where.split(".")):
        value = {key: value}
    (tmp_path / "site.yaml").write_text(json.dumps(value))
    try:
        assert load_yaml(tmp_path / "site.yaml", Site).slots
    except InputError as error:
        assert re.search(r"site\.yaml(, line \d|: not valid YAML)", error.message)


@seeded
@given(json_like(st.sampled_from(["a", "dtype", "shape", "data_offsets", "__metadata__"]), SCALARS | st.just("F16")))
def test_any_header_gives_tensors_inside_the_file_or_a_problem(header):
    text = json.dumps(header).encode()
    data = len(text).to_bytes(8, "little") + text + bytes(16)
    shard = read_shard("a.safetensors", len(data), lambda start, length: data[start : start + length])
    assert shard.problem or all(each.start + each.size_bytes <= len(data) for each in shard.tensors.values())


@seeded
@given(
    st.lists(
        st.sampled_from(["--max-model-len", "-tp", "--dtype", "--x.y", "=", "4k", "'", "{", "a b", "-O3"]) | st.text()
    )
)
def test_flags_are_refused_or_survive_being_printed(words):
    with suppress(InputError):
        argv = Flags.parse(words).argv(None)
        assert shlex.split(shlex.join(argv)) == argv
        assert not {"--host", "--port", "--api-key", "--trust-remote-code"} & Flags.parse(words).given.keys()


@seeded
@given(st.integers(0, 10**6), st.integers(0, 59))
def test_numbers_and_durations_mean_what_they_say(number, minutes):
    assert (parse_count(f"{number:,}"), parse_count(f"{number}K")) == (number, 1024 * number)
    assert parse_seconds(f"{number % 1000}h {minutes}m") == number % 1000 * 3600 + minutes * 60


@seeded
@given(st.lists(st.integers(0, 23), min_size=2, max_size=2, unique=True), st.integers(10**9, 2 * 10**9))
def test_a_window_is_never_over_and_never_more_than_a_day_away(hours, now_s):
    opens_s, closes_s = Window(start=f"{hours[0]}:00", end=f"{hours[1]}:00", timezone="America/New_York").span(now_s)
    assert now_s < closes_s and opens_s <= closes_s and opens_s - now_s <= 25 * 3600


@seeded
@given(
    st.dictionaries(*[st.text('ab,;"\t\né ', max_size=9).map(lambda text: f"x{text}x")] * 2, min_size=1),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_items_come_back_from_any_spreadsheets_csv(tmp_path, items, delimiter, encoding):
    with (tmp_path / "items.csv").open("w", newline="", encoding=encoding) as file:
        csv.writer(file, delimiter=delimiter).writerows([("Our items",), ("Prompt", "ANSWER"), *items.items(), ()])
    try:
        assert {item["prompt"]: item["answer"] for item in read_own_items(tmp_path / "items.csv")} == items
    except InputError as error:  # Such a cell cannot be told from rows between two stray quotes.
        assert "look like rows" in error.message
        assert any(
            delimiter in text.partition("\n")[0] for pair in items.items() for text in pair if "\n" in text
        ) or any("\n" in answer and delimiter in answer for answer in items.values())


@seeded
@given(st.text("./\\a\0", max_size=8))
def test_no_file_name_leaves_its_folder(tmp_path, name):
    assert not stays_inside(name) or tmp_path in (tmp_path / name).resolve().parents


@seeded
@given(st.text("ab_*[]()<>`!|:/&#@\x1b\n "))
def test_text_stays_text_in_markdown(text):
    written = as_markdown_text(text)
    assert not re.search(r"[*\[\]<>`|\x1b\n]|:/", written)
    assert html.unescape(written) == " ".join(as_plain_text(text).split())


@seeded
@given(PAIRS)
def test_the_gate_is_symmetric_and_never_fails_an_equal_or_better_model(pairs):
    rule, ours, theirs = sides(pairs)
    result, mirrored = judge_task(rule, ours, theirs), judge_task(rule, theirs, ours)
    assert result.interval[0] <= result.difference == -mirrored.difference <= result.interval[1]
    assert result.verdict != "fail" or result.difference < -rule.margin
    assert result.verdict != "pass" or result.difference >= -rule.margin - 1e-9
    assert judge_task(rule, ours, theirs, "strict").verdict != "pass" or result.verdict == "pass"


@seeded
@given(PAIRS, st.integers(0, 99))
def test_the_order_in_which_answers_arrive_changes_nothing(pairs, seed):
    rule, ours, theirs = sides(pairs)
    results = []
    for order in (range(len(pairs)), random.Random(seed).sample(range(len(pairs)), len(pairs))):
        gate = Gate([rule], {"t": theirs}, seed=seed, stop_on="either")
        for index in order:
            gate.add("t", index, ours[index])
        results.append(gate.results())
    assert results[0] == results[1]
