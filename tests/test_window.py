"""How far ahead of the gate the runner asks, against an engine that steps all of its requests together."""

import asyncio
import random
import zlib

import pytest

from dropgate.evaluation.cache import ResponseCache
from dropgate.evaluation.dataset.workload import build_workload
from dropgate.evaluation.requests import Reply
from dropgate.evaluation.runner import loop
from dropgate.evaluation.runner.loop import Tally
from dropgate.evaluation.runner.window import FIRST_ITEMS, GROWTH, NEVER_IDLE, reach
from dropgate.evaluation.suite import load_suite
from dropgate.gate.suite import Gate
from dropgate.gate.task import Score

ITEMS, PLACES = 1500, 256


@pytest.fixture(scope="module")
def workload(tmp_path_factory):
    folder = tmp_path_factory.mktemp("window")
    (folder / "items.csv").write_text("prompt,answer\n" + "".join(f"Say {n},{n}\n" for n in range(ITEMS)))
    (folder / "suite.yaml").write_text("tasks: [{name: own, file: items.csv}]")
    return build_workload(load_suite(folder / "suite.yaml"), chat=True, context_tokens=512)


class Engine:
    """A wrong reply takes three times the steps of a right one, as babble does."""

    def __init__(self, wrong_share, first_steps=0, tokens=0):
        self.wrong_share, self.first_steps, self.tokens = wrong_share, first_steps, tokens
        self.sent, self.running, self.batches = 0, {}, []

    async def ask(self, request):
        number = request.prompt.split()[-1]
        wrong = random.Random(zlib.crc32(number.encode())).random() < self.wrong_share
        self.running[done := asyncio.Event()] = (not self.sent and self.first_steps) or (6 if wrong else 2)
        self.sent += 1
        await done.wait()
        return Reply(text="no" if wrong else number, tokens=self.tokens)

    async def step_for(self, tally):
        while True:
            await asyncio.sleep(0.002)
            if len(tally.scores) + len(self.running) == self.sent:  # The runner has caught up.
                await asyncio.sleep(0.002)
                self.batches.append(len(self.running))
                self.running = {done: steps - 1 for done, steps in self.running.items()}
                for done in [done for done, steps in self.running.items() if not steps]:
                    del self.running[done]
                    done.set()


def judged(workload, engine, places=PLACES):
    tally = Tally(workload, Gate(workload.rules, {"own": [Score(1.0)] * ITEMS}, stop_on="fail"), {})

    async def main():
        stepping = asyncio.create_task(engine.step_for(tally))
        await loop.run(tally, engine.ask, ResponseCache("window"), places)
        stepping.cancel()

    asyncio.run(main())
    return tally.gate.results()[0]


def test_a_broken_model_is_sent_little_more_than_the_first_items(workload):
    assert judged(workload, engine := Engine(1)).verdict == "fail"
    assert engine.sent <= FIRST_ITEMS + PLACES / NEVER_IDLE


@pytest.mark.parametrize("wrong_share", [0.3, 0.15, 0.08])
def test_a_worse_one_is_not_sent_the_engines_fill(workload, wrong_share):
    result = judged(workload, engine := Engine(wrong_share), places=1024)
    assert result.verdict == "fail"
    assert engine.sent < 2 * result.items_used + 3 * 1024 / NEVER_IDLE
    assert judged(workload, Engine(wrong_share), places=8) == result


def test_a_good_one_fills_the_engine_after_its_first_items(workload):
    assert judged(workload, engine := Engine(0)).items_used == ITEMS
    assert max(engine.batches) == PLACES
    assert sum(0 < batch < PLACES for batch in engine.batches) <= 8


def test_a_model_that_reasons_fills_it_without_waiting_for_its_longest_thought(workload):
    judged(workload, engine := Engine(0, first_steps=30, tokens=3000))
    assert engine.batches[2:10] == [PLACES] * 8


def test_a_long_first_reply_is_not_waited_for_alone(workload):
    judged(workload, engine := Engine(0, first_steps=30))
    assert min(engine.batches[:30]) >= PLACES / NEVER_IDLE


@pytest.mark.parametrize(("stop_on", "last_lead"), [("either", 1.15), ("fail", GROWTH)])
def test_the_lead_shrinks_as_a_pass_comes_near(workload, stop_on, last_lead):
    gate, leads = Gate(workload.rules, {"own": [Score(1.0)] * ITEMS}, stop_on=stop_on), []
    for step in gate.order:
        gate.add(*step, Score(1.0))
        if not gate.settled:
            leads.append(reach(gate) / gate.items_counted)
    assert (leads[20] > 2, leads[-1]) == (True, pytest.approx(last_lead))
