"""The promotion invariants of docs/architecture.md, checked against what every checkpoint is really worth."""

import tempfile
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from dropgate import Verdict
from dropgate.config.site import Site
from dropgate.engine.server import bench
from dropgate.evaluation import cache as store
from dropgate.outcome.run import Outcome
from dropgate.pipeline import criteria, finalize
from dropgate.pipeline.stages import plausibility
from dropgate.registry.outbox import deliver_abandoned
from dropgate.registry.promotion import weights
from dropgate.registry.promotion.alias import roll_back
from dropgate.registry.slots import history
from dropgate.registry.store import Registry
from dropgate.runtime import cancellation
from tests.support import world
from tests.support.world import CALLS, ITEMS, MARGIN, MODELS, SLOT, Criteria, Stock, World

pytestmark = pytest.mark.slow
one_of = st.sampled_from
NAMES = one_of(list(MODELS))
STAGES = one_of(["boot", "baseline", "evaluate", "promote", "verdict", "scan"])
AT_CALLS = one_of([f"{when} {call}" for call in reversed(CALLS) for when in ("before", "after")])
EDITS = one_of([{"inverted": True}, {"only_mit": True}, {"floor": 20}, {"approval": True}])
DELETIONS = {
    "version": lambda client, number: client.delete_model_version(SLOT, number),
    "alias": lambda client, _: client.delete_registered_model_alias(SLOT, "production"),
    "model": lambda client, _: client.delete_registered_model(SLOT),
}
WITHOUT_ITS_FIX = {
    "1 bytes": (bench, "holding", lambda *_: nullcontext()),
    "2 baseline": (plausibility.Record, "doubts", lambda *_: {}),
    "3 incumbent": (history.History, "lost", lambda *_: None),
    "4 terms": (criteria, "wider_criteria", lambda *_: {}),
    "5 rollback": (history.History, "pull_of", lambda *_: None),
    "6 host": (Site, "not_trusted", ""),
    "7 deaths": (finalize, "_crashes", lambda held, _: held.crashes),
    "7 variables": (store, "shaping_variables", dict),
    "8 stop": (cancellation, "signalled", lambda: None),
    "8 damage": (store, "DAMAGE", ()),
}


def _cut(kind, moment):
    return world.kill if kind == "kills" else partial(world.lose_mlflow, moment)


class Promotions(RuleBasedStateMachine):
    """A mishap is followed by the command that it might mislead. Every command is judged by `_do`."""

    def __init__(self, stock, faults):
        super().__init__()
        self.stock, self.faults = stock, faults
        self.world = World(stock)
        self.terms, self.runs, self.pulled = Criteria(), [], set()
        self.held = self.last_held = None
        self.world.write_criteria(self.terms)

    @initialize(number=st.integers(0, 99), first=one_of([None, "fair", "best", "good"]))
    def start(self, number, first):
        self.skipped = number == 0  # Hypothesis begins every seed with the same history, of its simplest values.
        if first:
            self.triage(first)

    @rule(name=NAMES, wait=st.booleans())
    def triage(self, name, wait=False, fresh=False, **fault):
        self.world.overwrite_latest(name)
        self._do(partial(self.stock.flows["triage"], str(self.world.latest), wait=wait, fresh=fresh), name, **fault)

    @rule(back=st.integers(1, 3), accept=st.booleans())
    def approve(self, back=1, accept=False, **fault):
        if self.runs:
            promote = partial(
                self.stock.flows["promote"], self.runs[-min(back, len(self.runs))], "why" if accept else None
            )
            self._do(promote, by_a_person=True, accepts=accept, **fault)

    @rule(name=NAMES)
    def adopt(self, name):
        adopt = partial(self.stock.flows["triage"], str(self.stock.folder / name), adopt=True)
        self._do(adopt, name, by_a_person=True, adopts=True)

    @rule(name=NAMES, then=st.none() | NAMES)
    def promote_roll_back_and_triage(self, name, then):
        self.triage(name)
        was = self.held
        self.world.command(lambda: roll_back(Registry(), SLOT, "a drill"))
        if self._look() != was:
            self.faults["rollbacks"] += 1
            self.pulled = (self.pulled | {was}) - {self.held}
        self.triage(then or name)

    @rule(what=one_of(list(DELETIONS)), then=NAMES, accept=st.booleans())
    def delete_in_mlflow_and_triage(self, what, then, accept):
        if version := self.world.production():
            DELETIONS[what](self.world.client, version.version)
            self.faults["deletions"] += 1
            self.pulled.add(self.held)
            self._look()
        self.triage(then)
        self.approve(accept=accept)

    @rule(name=NAMES, edit=EDITS, undo=st.booleans())
    def edit_the_terms_while_a_pass_waits(self, name, edit, undo):
        self.triage(name, wait=True)
        self._set_criteria(replace(self.terms, **edit))
        self.faults["edits"] += not self.skipped
        self.approve()
        self._set_criteria(Criteria() if undo else self.terms)

    @rule(name=NAMES, edit=EDITS, moment=STAGES)
    def edit_the_terms_in_a_run(self, name, edit, moment):
        edited = replace(self.terms, **edit)
        fault = partial(self.world.write_criteria, edited)
        self.triage(name, kind="edits", moment=moment, fault=fault, if_struck=lambda: self._set_criteria(edited))
        self._set_criteria(Criteria())

    @rule(name=NAMES, other=NAMES, moment=st.just("boot") | STAGES)
    def overwrite_the_folder_in_a_run(self, name, other, moment):
        self.triage(
            name, fresh=True, kind="overwrites", moment=moment, fault=partial(self.world.overwrite_latest, other)
        )
        self.triage(name)

    @rule(name=st.just("poor") | NAMES, harmed=st.none() | NAMES, to=one_of([5, 0]))
    def change_the_engine_for_a_run(self, name, harmed, to):
        harm = f"{MODELS[harmed or self.held or name].right}:{ITEMS - to if self.terms.inverted else to}"
        self.triage(name, fresh=True, kind="engine changes", env={"VLLM_FAKE_HARM": harm})
        self.triage(name)

    @rule(name=NAMES, approves=st.booleans())
    def work_on_an_unlisted_machine(self, name, approves):
        stranger = {"kind": "unlisted machines", "env": {"DROPGATE_HOST": None}, "forbidden": "6 host"}
        self.approve(**stranger) if approves else self.triage(name, **stranger)

    @rule(name=NAMES, moment=STAGES | st.just("after create_model_version"))
    def lose_a_sigterm(self, name, moment):
        self.triage(name, kind="lost signals", moment=moment, fault=world.lose_a_sigterm, forbidden="8 stop")

    @rule(name=NAMES, moment=AT_CALLS | STAGES, kind=one_of(["kills", "outages"]))
    def cut_a_triage_short_and_repeat_it(self, name, moment, kind):
        self.triage(name, kind=kind, moment=moment, fault=_cut(kind, moment))
        self.triage(name)

    @rule(name=NAMES, moment=AT_CALLS, kind=one_of(["kills", "outages"]))
    def cut_an_approval_short(self, name, moment, kind):
        self.triage(name, wait=True)
        self.approve(kind=kind, moment=moment, fault=_cut(kind, moment))

    @rule(
        how=one_of(["garbage", "cut", "flipped"]), record=one_of([None, "{", "[]", "{}", '{"format": 1}']), then=NAMES
    )
    def damage_a_file_and_triage(self, how, record, then):
        if record:
            Path(
                tempfile.mkdtemp(dir=self.world.home / "outbox" if self.runs else self.world.home), ".outcome.json"
            ).write_text(record)
        elif (self.world.home / "evidence.db").exists():
            for journal in self.world.home.glob("evidence.db-*"):
                journal.unlink()
            world.damage(self.world.home / "evidence.db", how)
        self.faults["damaged files"] += bool(self.runs)
        self.triage(then)

    @invariant()
    def production_has_the_bytes_that_its_digest_names_and_status_works(self):
        registry = self.world.registry
        deliver_abandoned(registry)
        if version := registry.history.of(SLOT).incumbent:
            assert weights.fetch(registry, version, registry.models.candidate(version)), "1 bytes"

    def _do(
        self,
        work,
        name=None,
        *,
        kind=None,
        forbidden=None,
        if_struck=None,
        by_a_person=False,
        accepts=False,
        adopts=False,
        **fault,
    ):
        if self.skipped:
            return
        before, last = self.held, self.last_held
        result, struck = self.world.command(work, **fault)
        if troubled := struck or "env" in fault:
            self.faults[kind] += 1
            if_struck and if_struck()
        self.faults["commands"] += 1
        assert not isinstance(result, AssertionError), f"8 damage: {result}"
        if isinstance(result, Outcome):
            self.runs += [result.run_id] * bool(result.run_id)
            if name and not troubled:
                self._check_verdict(result, name, before)
        if (now := self._look()) == before:
            return
        assert now, "3 incumbent: a command emptied the slot"
        assert not (troubled and forbidden), forbidden
        judged = self.world.registry.runs.outcome(self.world.production().tags["run_id"])
        accepted = accepts and judged.verdict is Verdict.INCONCLUSIVE
        assert self._allowed(now), f"4 terms: {now} under {self.terms}"
        assert by_a_person or not self.terms.approval, "4 terms: no approval"
        assert by_a_person or now not in self.pulled, f"5 rollback: {now} is back"
        assert accepted or adopts or before or not last or last == now, f"3 incumbent: {now} took the place of {last}"
        assert accepted or not before or not self._worse(now, before), f"2 baseline: {now} replaced {before}"
        assert accepted or not self._has_crashed(now), "7 deaths"
        self.pulled.discard(now)
        self.faults["early promotions"] += judged.passed_early

    def _check_verdict(self, outcome, name, incumbent):
        assert outcome.verdict is not Verdict.ERROR, f"8 damage: {outcome.reason}"
        deserved = not self._allowed(name) or (incumbent and self._worse(name, incumbent))
        assert deserved or outcome.verdict is not Verdict.FAIL, f"1 bytes or 7 variables: {name}: {outcome.reason}"
        if outcome.whole:
            assert round(outcome.tasks[0].score * ITEMS) == self._worth(name), f"1 bytes or 7 variables: {name}'s score"

    def _look(self):
        version = self.world.production()
        self.held = version and self.stock.names[version.tags["digest"]]
        self.last_held = self.held or self.last_held
        return self.held

    def _set_criteria(self, terms):
        self.terms = terms
        self.world.write_criteria(terms)

    def _worth(self, name):
        return ITEMS - MODELS[name].right if self.terms.inverted else MODELS[name].right

    def _allowed(self, name):
        return self._worth(name) >= self.terms.floor and (MODELS[name].licence == "mit" or not self.terms.only_mit)

    def _worse(self, name, other):
        return self._worth(name) < self._worth(other) - MARGIN

    def _has_crashed(self, name):
        return MODELS[name].dies_at is not None


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        yield Stock(tmp_path_factory.mktemp("stock"), patch)


def explore(stock, faults, most, seeds):
    """Until it has injected that many faults. A seed gives one random history: with more, Hypothesis would spend these
    slow steps on variations of it."""
    options = settings(
        max_examples=2,
        stateful_step_count=12,
        phases=[Phase.generate],
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    try:
        while faults.total() - faults["commands"] - faults["early promotions"] < most:
            run_state_machine_as_test(seed(next(seeds))(lambda: Promotions(stock, faults)), settings=options)
    finally:
        print(dict(faults))


def test_no_mishap_leads_to_a_wrong_promotion(stock):
    explore(stock, faults := Counter(), 25, count())
    assert len(+faults) > 6


@pytest.mark.long
@pytest.mark.parametrize(("quarter", "copies"), [(1, 1), (2, 1), (3, 1), (4, 8)])
def test_nor_do_a_thousand(stock, quarter, copies, monkeypatch):
    monkeypatch.setattr(stock, "items", stock.write_items(copies))
    explore(stock, faults := Counter(), 250, count(1000 * quarter))
    assert (len(+faults) > 9, faults["early promotions"] > 10) == (True, copies > 1)


@pytest.mark.long
@pytest.mark.parametrize("fix", WITHOUT_ITS_FIX)
def test_the_model_finds_the_fault_when_its_fix_is_taken_out(stock, fix, monkeypatch):
    monkeypatch.setattr(*WITHOUT_ITS_FIX[fix])
    with pytest.raises(AssertionError, match=fix):
        explore(stock, Counter(), 300, count(100))
