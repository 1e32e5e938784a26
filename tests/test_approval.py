"""What passes and yet must not go live without a person, in the real flows on the stand-in for vLLM."""

import json
import shlex
from functools import partial

import pytest

from dropgate.gate.explain import explain_gate
from dropgate.gate.suite import Gate
from dropgate.gate.task import Rule, Score
from dropgate.pipeline.model_eval import OnBench
from dropgate.registry.runs.presentation import serve_command
from dropgate.reports.report import render
from tests.support.command import codes, wait_for
from tests.support.scripted import on_fake_engine
from tests.support.tiny import Tiny
from tests.support.world import SLOT, Stock, World


def gate_on(*lost, items=100, won=0, stop_on="nothing", score=1.0):
    rules = [Rule(name=f"t{n}", items=items, margin=10) for n in range(len(lost))]
    theirs = [Score(float(index >= won) * score) for index in range(items)]
    gate = Gate(rules, {rule.name: theirs for rule in rules}, stop_on=stop_on)
    for name, index in gate.order:
        gate.add(name, index, Score(float(index < items - lost[int(name[1:])]) * score))
    return gate


@pytest.mark.parametrize(
    ("lost", "won", "certain"),
    [((7,), 0, True), ((4,), 0, False), ((7,), 5, False), ((0, 8, 0), 0, True), ((3, 3, 3), 0, True), ((0,), 7, False)],
)
def test_a_loss_within_the_margins_is_named_if_it_is_certain(lost, won, certain):
    assert codes(list(explain_gate(gate_on(*lost, won=won)))) == ({"certain-loss"} if certain else set())


@pytest.mark.parametrize("stop_on", ["nothing", "either"])
def test_two_sides_with_nothing_right_do_not_pass(stop_on):
    gate = gate_on(0, items=2000, score=0, stop_on=stop_on)
    assert codes(list(explain_gate(gate)), "hold") == {"nothing-right"}


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        yield Stock(tmp_path_factory.mktemp("stock"), patch)


class Team:
    def __init__(self, stock):
        self.world, self.models = World(stock), 0
        self.describe()

    def describe(self, items=100, floor=0.5, **slot):
        home, task = self.world.home, {"name": "sums", "file": "items.csv", "margin_points": 10}
        (home / "items.csv").write_text("prompt,answer\n" + "".join(f"Sum number {n}?,4\n" for n in range(items)))
        (home / "suite.yaml").write_text(json.dumps({"tasks": [task | ({} if floor is None else {"floor": floor})]}))
        slot |= {"suite": "suite.yaml", **on_fake_engine(self.world.stock.folder)}
        (home / "site.yaml").write_text(json.dumps({"hosts": {"bench": {}}, "slots": {SLOT: slot}}))

    def model(self, longest=65536, **settings):
        self.models += 1
        model = Tiny(self.world.home / f"model-{self.models}", self.models)
        model.edit("generation_config.json", **settings)
        model.edit("config.json", max_position_embeddings=longest)
        return str(model.folder)

    def triage(self, model, *flags, **options):
        return self.run("triage", model, SLOT, vllm_args=list(flags), **options)

    def run(self, flow, *arguments, **options):
        return self.world.command(partial(self.world.stock.flows[flow], *arguments, **options))[0]

    def waits(self, outcome):
        """For what."""
        assert (outcome.verdict, outcome.promoted) == ("pass", False)
        assert self.world.registry.listing.get(outcome.run_id).state == "waiting"
        assert outcome.next_step.endswith(f"dropgate promote {outcome.run_id}")
        return {finding.code for finding in outcome.reservations}


@pytest.fixture
def team(stock):
    return Team(stock)


@pytest.mark.slow
def test_a_certain_loss_waits_and_an_approval_covers_only_what_was_seen(team):
    assert team.triage(team.model(right=90)).promoted
    worse, equal = team.triage(team.model(right=83)), team.triage(team.model(right=90), wait=True)
    assert (team.waits(worse), team.waits(equal)) == ({"certain-loss"}, set())
    assert "-7.0 points" in worse.next_step and "7 items lost, 0 won" in worse.next_step
    assert team.run("promote", worse.run_id).promoted
    assert team.triage(team.model(right=97)).promoted
    again = team.run("promote", equal.run_id)
    assert team.waits(again) == {"certain-loss"}
    assert team.run("promote", again.run_id).promoted


@pytest.mark.slow
@pytest.mark.parametrize("floor", [None, 0])
def test_a_first_candidate_needs_a_floor_or_a_person_and_something_right(team, floor):
    team.describe(floor=floor)
    for promote in (True, False):
        nothing = team.triage(team.model(right=0), promote=promote)
        assert (nothing.verdict, codes(nothing.findings, "hold")) == ("inconclusive", {"nothing-right"})
    assert team.waits(team.triage(some := team.model(right=3))) == {"no-floors"}
    assert team.triage(some, adopt=True).promoted
    assert team.triage(team.model(right=50)).promoted


@pytest.mark.slow
def test_the_incumbents_context_is_kept_or_the_candidate_waits(team):
    assert team.triage(team.model(), "--max-model-len=40000", "--seed=7", adopt=True).promoted
    kept = team.triage(team.model())
    assert (kept.promoted, kept.candidate.context_tokens) == (True, 40000)
    assert [str(each) for each in kept.differences] == ["--seed: not set (incumbent: 7)"]
    assert "--seed: not set (incumbent: 7)" in render(kept, [])
    assert team.waits(team.triage(short := team.model(32768))) == {"serves-less"}
    assert team.waits(team.triage(team.model(), "--max-model-len=4096")) == {"serves-less"}
    team.describe(needs={"context": 8192})
    assert team.triage(short).promoted


@pytest.mark.slow
def test_the_penalties_that_are_served_are_judged_and_a_slots_sampling_is_served(team):
    model = team.model(repetition_penalty=1.3, temperature=0.7)
    own = team.triage(model)
    assert (own.candidate.sampling.repetition_penalty, own.candidate.sampling.temperature) == (1.3, 0)
    assert own.settings_lines == [
        "Sampling: judged with temperature 0, repetition_penalty 1.3, seed 1234. "
        "A request that sets nothing is served with temperature 0.7, repetition_penalty 1.3."
    ]
    team.describe(sampling={"temperature": 0.2, "repetition_penalty": 1, "presence_penalty": 0.5, "seed": 5})
    stated = team.triage(model)
    words = shlex.split(serve_command(stated, stated.candidate, None))
    served = json.loads(words[words.index("--override-generation-config") + 1])
    assert served == {"temperature": 0.2, "repetition_penalty": 1, "presence_penalty": 0.5}
    assert stated.promoted and served.items() <= stated.sampling.items()


@pytest.mark.slow
def test_a_crash_after_the_gate_has_stopped_counts_and_is_remembered(team, monkeypatch):
    def until_it_crashes(server, *arguments):
        real(server, *arguments)
        wait_for(lambda: not server.bench.running)

    real, model = OnBench.answer, team.model(dies_after=3)
    team.describe(items=40)
    with monkeypatch.context() as patch:
        patch.setattr(OnBench, "answer", until_it_crashes)
        first = team.triage(model, wait=True)
    for outcome in (first, team.triage(model)):
        assert (outcome.verdict, codes(outcome.findings, "hold")) == ("inconclusive", {"engine-died"})


@pytest.mark.slow
def test_another_default_temperature_is_listed_though_both_are_judged_greedily(team):
    assert team.triage(team.model(temperature=0.6), adopt=True).promoted
    hotter = team.triage(team.model(temperature=0.9))
    assert [str(each) for each in hotter.differences] == ["served temperature: 0.9 (incumbent: 0.6)"]
