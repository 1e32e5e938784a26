"""Approval, rollback and published weights, on real MLflow."""

import shlex

import pytest

from dropgate import InputError, TransientError, Verdict
from dropgate.checkpoint.scan import scan
from dropgate.config.flags import Flags
from dropgate.engine.diagnosis.root_cause import RootCause
from dropgate.evaluation.cache import ResponseCache
from dropgate.evaluation.dataset.workload import build_workload
from dropgate.evaluation.requests import Reply
from dropgate.evaluation.runner.loop import Tally
from dropgate.gate.suite import Gate
from dropgate.outcome.parts import Identity, Incumbent
from dropgate.pipeline import shared_replies
from dropgate.pipeline.approval import approvable, approve
from dropgate.pipeline.settings import load_settings
from dropgate.registry.promotion import weights
from dropgate.registry.promotion.alias import promote, roll_back
from dropgate.registry.runs.presentation import serve_command
from dropgate.registry.runs.records import Runs
from dropgate.registry.slots.ledger import Ledger
from dropgate.registry.store import Registry
from dropgate.storage.gc import collect
from tests.support.command import wait_for
from tests.support.jobs import job_for
from tests.support.records import delivered, passed
from tests.support.tiny import Tiny

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_database")]


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    def describe(text, host=""):
        (tmp_path / "site.yaml").write_text(text)
        monkeypatch.setenv("DROPGATE_SITE", str(tmp_path / "site.yaml"))
        monkeypatch.setenv("DROPGATE_HOST", host)

    return describe


def from_folder(slot, model):
    outcome = passed(slot, str(model))
    own = {"commit": None, "digest": scan(model.read()).value}
    return delivered(outcome.having(Identity(candidate=outcome.candidate.model_copy(update=own))))


@pytest.mark.parametrize(
    ("changes", "accept", "message"),
    [
        ({"verdict": Verdict.FAIL}, "please", "never promoted"),
        ({"verdict": Verdict.ERROR}, "please", "never promoted"),
        ({"verdict": Verdict.INCONCLUSIVE}, " ", "pass --accept"),
        ({"verdict": Verdict.INCONCLUSIVE, "tasks": ()}, "please", "before it was evaluated"),
        ({"barred": "Only the slot's own suite promotes."}, None, "own suite"),
    ],
)
def test_what_promote_refuses(changes, accept, message):
    with pytest.raises(InputError, match=message):
        approvable(Registry(), delivered(passed("refusing", "a/b", **changes)).run_id, accept)


def test_an_acceptance_goes_on_the_record():
    registry, run = Registry(), delivered(passed("accepting", "a/b", verdict=Verdict.INCONCLUSIVE))
    assert approve(registry, approvable(registry, run.run_id, "two bad labels"), "two bad labels", "someone").promoted
    (move,) = registry.models.held("accepting").moves
    assert (move.by, move.why.endswith("accepted: two bad labels")) == ("someone", True)
    assert (registry.runs.outcome(run.run_id).verdict, registry.runs.outcome(run.run_id).accepted) == (
        "inconclusive",
        "two bad labels",
    )


def test_a_sandboxs_run_is_apart_and_cannot_be_passed_off_as_a_benchs(elsewhere):
    elsewhere("hosts: {lent: {role: sandbox}, bench: {}}", "lent")
    forged = delivered(passed("lent", "a/b"))
    with pytest.raises(InputError, match="sandbox"):
        roll_back(Registry(), "lent", "")
    elsewhere("hosts: {lent: {role: sandbox}, bench: {}}", "bench")
    assert not Registry().runs.recent(5, slot="lent")
    with pytest.raises(InputError, match="own experiment"):
        approvable(Registry(), forged.run_id, None)


def test_rollbacks_walk_back_and_take_the_slots_engine_with_them(elsewhere):
    elsewhere("slots: {walk: {}}")
    registry, settings = Registry(), load_settings()
    for number, version in enumerate(("0.30.0", "0.31.0", "0.32.0")):
        outcome = passed("walk", "a/b", incumbent_version=number or None, site_engine=settings.site_engine)
        candidate = outcome.candidate.model_copy(update={"engine": settings.on_version(version).engine})
        promote(registry, delivered(outcome.having(Identity(candidate=candidate))))
    assert [roll_back(registry, "walk", "")[0].version for _ in range(2)] == [2, 1]
    assert settings.following(registry.models.held("walk")).engine.version == "0.30.0"
    with pytest.raises(InputError, match=r"no version before 1.*2, 3"):
        roll_back(registry, "walk", "")
    assert roll_back(registry, "walk", "", to=3)[1].version == registry.models.held("walk").version == 3
    elsewhere("slots: {walk: {engine: 0.33.0}}")
    assert load_settings().following(registry.models.held("walk")).engine.version == "0.33.0"


def test_local_weights_are_published_first_and_checked_on_arrival(tiny):
    registry, outcome = Registry(), from_folder("weights", tiny)
    promote(registry, outcome)
    tiny.remove("model.safetensors")
    folder = weights.fetch(registry, registry.models.held("weights"), outcome.candidate).folder
    data = (folder / "model.safetensors").read_bytes()
    (folder / "model.safetensors").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(TransientError, match="digest"):
        weights.fetch(registry, registry.models.held("weights"), outcome.candidate)


def test_weights_that_changed_after_the_verdict_move_nothing(tiny):
    outcome = from_folder("changed", tiny)
    tiny.edit("config.json", rope_theta=5)
    with pytest.raises(InputError, match="no longer at"):
        promote(Registry(), outcome)
    assert Registry().models.incumbent("changed") is None


def test_the_printed_command_has_the_evaluated_flags_and_productions_placement():
    outcome = passed("chat", "a/b", serving_flags=Flags.of(tensor_parallel_size=2))
    template = "{{ '$(reboot)' }}"
    candidate = outcome.candidate.model_copy(update={"flags": Flags.of(chat_template=template)})
    assert shlex.split(serve_command(outcome, candidate, None)) == [
        *("vllm", "serve", "a/b", "--chat-template", template, "--revision", "c" * 40),
        *("--served-model-name", "chat", "--tensor-parallel-size", "2"),
    ]


def test_replies_of_a_lost_host_reach_the_next(elsewhere, monkeypatch):
    elsewhere("hosts: {one: {}, two: {}}", "one")
    monkeypatch.setattr(shared_replies, "EVERY_S", 0.1)
    job, registry, evidence = job_for("a/b"), Registry(), ResponseCache("shared")
    workload = build_workload(job.suite, chat=True, context_tokens=2048)
    lost, following = (Tally(workload, Gate(workload.rules), {}) for _ in range(2))
    key = next(lost.missing()).key
    with evidence.writer() as writer:
        writer.keep([(key, Reply(text="kept"))])
    evidence.keep_crash(death := RootCause(fault="unknown", text="it died"))
    with pytest.raises(KeyboardInterrupt), shared_replies.sharing(job, registry, lost, evidence):
        wait_for(lambda: registry.shared.read("progress-shared"))
        raise KeyboardInterrupt
    evidence.forget()
    with shared_replies.sharing(job, registry, following, evidence):
        assert following.replies == evidence.replies() == {key: Reply(text="kept")}
        assert list(evidence.crashes().causes.values()) == [death]
    assert registry.shared.read("progress-shared") is None


def test_a_run_in_flight_does_not_undo_a_rollback():
    registry = Registry()
    for number, model in enumerate(("a/good", "a/bad")):
        promote(registry, delivered(passed("undo", model, incumbent_version=number or None)))
    in_flight = delivered(passed("undo", "a/bad", incumbent_version=2))
    roll_back(registry, "undo", "it misbehaves")
    assert in_flight.having(*promote(registry, in_flight).parts).again()["wait"]


def promoted(registry, slot, model, **options):
    held = registry.history.of(slot)
    outcome = passed(slot, model, incumbent_version=held.incumbent and held.incumbent.version)
    return outcome.having(*promote(registry, delivered(outcome), **options).parts)


def test_an_unlisted_machine_can_neither_move_the_alias_nor_have_its_run_approved(elsewhere):
    elsewhere("slots: {unlisted: {}}")
    run = delivered(passed("unlisted", "a/b"))
    elsewhere("hosts: {bench: {}}", "bench")
    with pytest.raises(InputError, match="ran on h, which is not among"):
        approvable(Registry(), run.run_id, None)
    elsewhere("hosts: {h: {}}")
    for move in (lambda: promote(Registry(), run), lambda: roll_back(Registry(), "unlisted", "")):
        with pytest.raises(InputError, match="not among the site's hosts"):
            move()


def test_a_rollbacks_reason_outlives_the_version_and_only_a_person_undoes_it():
    registry = Registry()
    promoted(registry, "pulled", "a/good"), promoted(registry, "pulled", "a/bad")
    roll_back(registry, "pulled", "it swears")
    registry.connection.client.delete_model_version("pulled", "2")
    for options in ({}, {"by": "someone", "asked_s": 0}):
        again = promoted(registry, "pulled", "a/bad", **options)
        assert (again.promoted, "it swears. It waits for approval" in again.next_step) == (False, True)
    queued = delivered(
        passed("pulled", "a/bad", incumbent_version=1, last_move_s=registry.history.of("pulled").last_move_s)
    )
    assert promote(registry, queued, by="someone", asked_s=0).summary == "it waits for approval (rolled-back)"
    assert promoted(registry, "pulled", "a/bad", by="someone").promoted
    assert promoted(registry, "pulled", "a/next").promoted and promoted(registry, "pulled", "a/bad").promoted


def test_a_rollback_restores_a_slot_whose_version_was_deleted():
    registry = Registry()
    promoted(registry, "deleted", "a/one"), promoted(registry, "deleted", "a/two")
    registry.connection.client.delete_model_version("deleted", "2")
    assert (registry.history.of("deleted").lost().model, promoted(registry, "deleted", "a/c").overtaken) == (
        "a/two",
        True,
    )
    assert roll_back(registry, "deleted", "")[1].model == registry.models.held("deleted").model == "a/one"
    assert not promoted(registry, "deleted", "a/two").promoted


def test_a_pass_against_version_1_does_not_hold_against_another_version_1():
    registry = Registry()
    promoted(registry, "reborn", "a/weak")
    waiting = delivered(
        passed("reborn", "a/b", incumbent_version=1, incumbent_id=registry.models.held("reborn").candidate_id)
    )
    registry.connection.client.delete_registered_model("reborn")
    seen = registry.history.of("reborn").last_move_s
    promote(registry, delivered(passed("reborn", "a/strong", parameters={"adopt": True}, last_move_s=seen)))
    assert (registry.models.held("reborn").version, promote(registry, waiting).summary) == (1, "not promoted")


def test_a_move_whose_writer_was_lost_still_shows_a_later_move_by_hand(monkeypatch):
    registry, write = Registry(), Ledger._write
    promoted(registry, "healed", "a/one")
    with monkeypatch.context() as patch:
        patch.setattr(Ledger, "_write", lambda ledger, slot, entry: entry.done or write(ledger, slot, entry))
        promoted(registry, "healed", "a/two")
    registry.history.of("healed")
    registry.connection.client.set_registered_model_alias("healed", "production", "1")
    assert "taken out in MLflow" in promoted(registry, "healed", "a/two").next_step


def test_gc_frees_the_weights_of_old_versions_and_nothing_rolls_back_to_them(tmp_path, monkeypatch):
    monkeypatch.setenv("DROPGATE_CACHE", str(tmp_path / "cache"))
    registry, models = Registry(), [Tiny(tmp_path / str(seed), 100 + seed) for seed in range(5)]

    def put_in(model):
        incumbent = registry.models.incumbent("aging")
        outcome = from_folder("aging", model).having(Incumbent(incumbent_version=incumbent and incumbent.version))
        promote(registry, outcome)
        return registry.models.held("aging")

    def freed(**options):
        holdings = collect(registry, 0, **options)
        return [(h.kind, h.name) for h in holdings if h.freed and (h.name.startswith("aging") or h.kind == "copy")]

    versions = list(map(put_in, models))
    with monkeypatch.context() as another_host:
        another_host.setattr(Runs, "local_weights", lambda *_: None)
        copies = [weights.fetch(registry, v, registry.models.candidate(v)).folder for v in (versions[0], versions[4])]
    registry.models.note_serving("aging", 2, "a host whose swap failed", "serving")
    assert freed(dry_run=True) == [("published", "aging version 1"), ("copy", copies[0].name)]
    assert freed(dry_run=False, keep=1) == [("published", f"aging version {n}") for n in (1, 3)] + [
        ("copy", copies[0].name)
    ]
    assert [registry.runs.weights_bytes(v.weights_run) > 0 for v in versions] == [False, True, False, True, True]
    assert [copy.exists() for copy in copies] == [False, True]
    with pytest.raises(InputError, match="has freed the weights of version 3"):
        roll_back(registry, "aging", "", 3)
    assert roll_back(registry, "aging", "")[1].version == 4
    again = put_in(models[2])
    assert (again.version, again.weights_freed) == (3, False)
    assert weights.fetch(registry, again, registry.models.candidate(again)).whole
