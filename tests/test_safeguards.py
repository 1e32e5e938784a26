"""The parts that the invariants rest on, one at a time. `test_invariants.py` has them together."""

import os
import shutil
import signal
import sqlite3
from contextlib import closing

import pytest

from dropgate import InfrastructureError
from dropgate.checkpoint.scan import holding, scan
from dropgate.engine.candidate import Conversion
from dropgate.engine.server.variables import shaping_variables
from dropgate.errors import FilesChangedError
from dropgate.evaluation.cache import ResponseCache
from dropgate.evaluation.requests import Reply
from dropgate.gate.record import against_items
from dropgate.gate.task import Rule, Score
from dropgate.registry.slots.history import Entry, History, Holder
from dropgate.registry.slots.version import Move, Version
from dropgate.runtime import cancellation
from dropgate.serving.presence import folder_of
from dropgate.serving.service import last_served
from tests.support.records import passed
from tests.support.tiny import Tiny
from tests.support.world import damage


def test_files_are_held_to_their_digest_before_and_during_the_work(tiny, tmp_path):
    checkpoint, other = tiny.read(), Tiny(tmp_path / "other", 1).folder
    digest, same = scan(checkpoint).value, shutil.copytree(tiny.folder, tmp_path / "same")

    def write(*sources):
        for source in sources:
            shutil.copytree(source, tiny.folder, dirs_exist_ok=True)

    write(same)
    with holding(checkpoint, digest):
        pass
    with pytest.raises(FilesChangedError), holding(checkpoint, digest):
        write(other, same)
        raise InfrastructureError("a boot that read half of each")
    for change in (lambda: write(other), lambda: tiny.remove("tokenizer.json")):
        change()
        with pytest.raises(FilesChangedError), holding(checkpoint, digest):
            pytest.fail("the work was begun")


def test_new_weights_are_not_scanned_by_the_old_headers(tiny):
    checkpoint = tiny.read()
    tiny.retensor({"lm_head.weight": None})
    with pytest.raises(FilesChangedError):
        scan(checkpoint)


@pytest.mark.parametrize(
    ("items", "margin", "then", "now", "agreement"),
    [
        (1319, 2, 0.85, 0.84, "agrees"),
        (1319, 2, 0.85, 0.95, "agrees"),
        (1319, 2, 0.85, 0.82, "contradicts"),
        (30, 0.5, 0.9, 0.8, "unclear"),
        (30, 10, 0.85, 0.12, "contradicts"),
        (4, 10, 1, 0, "contradicts"),
    ],
)
def test_a_baseline_contradicts_its_record_only_beyond_chance(items, margin, then, now, agreement):
    scores = ([Score(float(n < share * items)) for n in range(items)] for share in (then, now))
    assert against_items(Rule(name="t", items=items, margin=margin), *scores) == agreement


def test_a_rollback_covers_the_same_weights_until_a_version_of_them_is_back():
    plain = passed("s", "weights").candidate
    flagged = plain.model_copy(update={"chat": False})
    recipe = Conversion(recipe="r", key="k", source_digest="weights", calibration=None, converter="c")
    converted, other = (
        plain.model_copy(update={"digest": "small", "conversion": recipe}),
        passed("s", "other").candidate,
    )

    def waiting(pulled, restored):
        gone, held = (
            Version(version=1, model="", run_id="", engine="", candidate_id=c.id, digest=c.digest, digests=c.digests)
            for c in (pulled, restored)
        )
        move = Move(version=1, replaced=2, by="", at_s=1, why="", rollback=True)
        history = History(held, (Entry(move=move, holder=Holder.of(held), rolled_back=Holder.of(gone)),))
        return [each for each in (plain, flagged, converted, other) if history.pull_of(each)]

    assert waiting(plain, other) == waiting(converted, other) == [plain, flagged, converted]
    assert (waiting(flagged, plain), waiting(converted, plain)) == ([flagged], [converted])


def test_only_variables_that_may_shape_answers_count(monkeypatch):
    before = shaping_variables()
    for name in ("VLLM_LOGGING_LEVEL", "VLLM_API_KEY", "VLLM_ENGINE_READY_TIMEOUT_S", "VLLM_LOGITS_TRICK"):
        monkeypatch.setenv(name, "1")
    assert shaping_variables() == before | {"VLLM_LOGITS_TRICK": "1"}


@pytest.mark.parametrize("how", ["garbage", "cut", "flipped", "DROP TABLE replies", "UPDATE replies SET reply = '{'"])
def test_damaged_evidence_is_set_aside_and_named(home, how, caplog):
    def keep():
        with evidence.writer() as writer:
            writer.keep([("a", Reply(text="kept"))])

    evidence = ResponseCache("key")
    keep()
    if " " in how:
        with closing(sqlite3.connect(home / "evidence.db")) as database, database:
            database.execute(how)
    else:
        damage(home / "evidence.db", how)
    with caplog.at_level("INFO", "dropgate"):
        assert evidence.replies() == {}
    keep()
    (aside,) = home.glob("evidence.db.damaged-*[0-9]")
    assert (aside.name in caplog.text, evidence.replies()) == (True, {"a": Reply(text="kept")})


def test_so_is_any_other_file_of_ours(tiny, tmp_path):
    digest = scan(tiny.read()).value
    (memo,) = (tmp_path / "cache/scans").iterdir()
    for path in (memo, folder_of("chat") / "served.json"):
        path.write_bytes(b"\xff{")
    assert (scan(tiny.read()).value, last_served("chat")) == (digest, None)
    assert len(list(tmp_path.rglob("*.damaged-*"))) == 2


def test_a_lost_signal_is_remembered_and_a_forks_is_not_taken_for_ours():
    before = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        with cancellation.watching_signals():
            if (child := os.fork()) == 0:
                signal.raise_signal(signal.SIGTERM)
                os._exit(0)
            os.waitpid(child, 0)
            assert cancellation.signalled() is None
            signal.raise_signal(signal.SIGTERM)
            with pytest.raises(KeyboardInterrupt):
                cancellation.check_signal()
    finally:
        signal.signal(signal.SIGTERM, before)
