import json
import math

import datasets
import pytest

from dropgate import InputError
from dropgate.checkpoint.headers import Tensor
from dropgate.config.site import CalibrationChoice
from dropgate.conversion.calibration import FALLBACK, load_calibration
from dropgate.conversion.recipe import is_ignored, load_recipe
from dropgate.evaluation.drift.trace import passages, screen_passages
from dropgate.gate.drift import Trace, measure_drift

QUESTION = "Janet has sixteen eggs and sells all but three of them at the market"


def from_rows(tmp_path, rows, evaluated=(), **options):
    (tmp_path / "chats.jsonl").write_bytes("\r\n\r\n".join(map(json.dumps, rows)).encode("utf-8-sig"))
    return load_calibration(CalibrationChoice(file=tmp_path / "chats.jsonl", **options), evaluated)


def test_the_fallback_is_named_and_shares_nothing_with_the_drift_text():
    data = load_calibration(CalibrationChoice(), [*passages(), *screen_passages()])
    assert (data.name, data.dropped, len(data.conversations)) == (FALLBACK, 0, 12)


def test_conversations_come_in_the_usual_forms(tmp_path):
    rows = [
        {"messages": [{"role": "User", "content": "Hi"}]},
        {"Conversations": [{"from": "human", "value": "Hi"}]},
        {"text": "Hi"},
    ]
    assert from_rows(tmp_path, rows).conversations == [[{"role": "user", "content": "Hi"}]] * 3


def test_what_overlaps_the_suite_is_left_out(tmp_path):
    rows = [
        {"text": f"Please help. {QUESTION.upper()}!"},
        {"text": "What is 2 + 3?"},
        {"text": "Something else entirely, then"},
    ]
    data = from_rows(tmp_path, rows, [f"Question: {QUESTION}.", "Question: What is 2 + 3? Be brief."])
    assert (data.dropped, [turns[0]["content"] for turns in data.conversations]) == (2, [rows[2]["text"]])
    with pytest.raises(InputError, match="no conversation that is not also in the suite"):
        from_rows(tmp_path, rows[:1], [QUESTION])


@pytest.mark.parametrize(
    "row", [{"body": "Hi"}, {"messages": [{"role": "user", "content": None}]}, {"messages": ["Hi"]}]
)
def test_a_row_that_is_no_conversation_is_refused_with_its_line(tmp_path, row):
    with pytest.raises(InputError, match="line 3"):
        from_rows(tmp_path, [{"text": "Hi"}, row])


def test_a_data_set_is_streamed_through_the_datasets_library(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    (tmp_path / "set").mkdir()
    (tmp_path / "set/train.jsonl").write_text("\n".join(json.dumps({"said": f"Line {n}"}) for n in range(50)))
    choice = CalibrationChoice(dataset=str(tmp_path / "set"), column="said", samples=4)
    assert len(load_calibration(choice, ()).conversations) == 4


def test_the_ignore_list_follows_the_architecture():
    layer = "model.language_model.layers"
    kept = [
        "lm_head",
        "model.visual.blocks.0.attn.qkv",
        f"{layer}.0.mlp.gate",
        f"{layer}.0.linear_attn.out_proj",
        f"{layer}.2.eh_proj",
    ]
    converted = [f"{layer}.0.mlp.gate_proj", f"{layer}.1.mlp.experts.0.gate_proj", f"{layer}.1.self_attn.q_proj"]
    patterns = load_recipe("nvfp4").ignoring(
        {f"{name}.weight": Tensor("BF16", (16, 16)) for name in kept + converted}, 2
    )
    assert [name for name in kept + converted if is_ignored(name, patterns)] == kept
    assert not [pattern for pattern in patterns if "audio" in pattern]


def test_recipes_are_checked_when_they_are_named(home):
    assert [load_recipe(name).calibrated for name in ("nvfp4", "nvfp4-gptq", "nvfp4a16", "fp8")] == [
        True,
        True,
        False,
        False,
    ]
    (home / "recipes").mkdir()
    (home / "recipes/empty.yaml").write_text("stage: {}")
    for name, message in (("nvpf4", "Did you mean nvfp4"), ("empty", "not an llm-compressor recipe")):
        with pytest.raises(InputError, match=message):
            load_recipe(name)


def test_drift_is_exact_where_the_listed_tokens_hold_all_the_mass():
    def trace(*places):
        return Trace(tokens=(0, 0), logprobs=tuple({0: math.log(p), 1: math.log(1 - p)} for p in places))

    drift = measure_drift(trace(0.8, 0.6), trace(0.8, 0.4))
    assert (drift.top1_agreement, drift.likelihood_lost) == (0.5, pytest.approx(math.log(1.5) / 2))
    assert drift.kl == pytest.approx(0.2 * math.log(1.5) / 2)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.jsonl").open("wb") as file:
        file.truncate(2**33)
    with pytest.raises(InputError, match="limit of 4,096 MiB"):
        load_calibration(CalibrationChoice(file=tmp_path / "huge.jsonl"), ())


def test_a_role_is_read_loosely_and_an_unknown_one_is_refused(tmp_path):
    path = tmp_path / "chats.jsonl"
    path.write_text('{"messages": [{"role": " User ", "content": "Hi"}]}')
    assert load_calibration(CalibrationChoice(file=path), ()).conversations == [[{"role": "user", "content": "Hi"}]]
    path.write_text('{"messages": [{"role": "usr", "content": "Hi"}]}')
    with pytest.raises(InputError, match=r"line 1: 'usr' is not a role.*Did you mean user"):
        load_calibration(CalibrationChoice(file=path), ())


def test_an_empty_file_is_said_to_be_empty(tmp_path):
    with pytest.raises(InputError, match="holds no conversations"):
        from_rows(tmp_path, [])
