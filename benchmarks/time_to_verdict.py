"""GPU time for a week of ten drops at the size of `standard`: dropgate against `vllm serve`, then `lm_eval`.

Real marks and reply lengths are replayed through `dropgate triage` by a stand-in engine, which batches as a GPU does
and takes three minutes to boot. The script gets the same engine, and a client that costs nothing. Both begin with the
incumbent's results. Each of three real pairs has two weeks, with its healthy drops in either order.

Run: python -m benchmarks.time_to_verdict [weeks, by default 6]. A week takes about six minutes.
"""

import json
import sys
import tempfile
from collections import Counter, defaultdict
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.support import fake_vllm, paced_vllm
from tests.support.command import run
from tests.support.results import EQUALS, column, weights
from tests.support.simulation import STANDARD
from tests.support.tiny import CHATML, Tiny

WEAKER = (
    ("Meta-Llama-3_1-8B-Instruct", "Mixtral-8x7B-Instruct-v0.1", "Qwen1.5-72B-Chat"),
    ("Meta-Llama-3_1-8B", "Mixtral-8x7B-v0.1", "gemma-7b"),
    ("Yi-6B", "Mistral-7B-Instruct-v0.2", "Llama-2-13b-hf"),
)
CHARACTERS_A_TOKEN, MOST_TOKENS = 4, 2048
QUANTISED_FLIPS = 0.07
"""The middle of the 4 to 10% that real quantised copies flip."""
HEALTHY = ("A quantised copy", "An equal model of another family")


class Drop(NamedTuple):
    kind: str
    model: Tiny
    expected: str


class Week:
    def __init__(self, folder: Path, number: int) -> None:
        self.folder, self.rng, self.made = folder, np.random.default_rng(number), 0
        self.pair, self.weaker = EQUALS[number // 2 % 3], WEAKER[number // 2 % 3]
        chances = weights(*(column("correct", name) for name in self.pair))
        self.items = self.rng.choice(len(chances), sum(STANDARD), p=chances)
        tasks, starts = [], np.cumsum([0, *STANDARD])
        for task, (start, end) in enumerate(pairwise(starts)):
            rows = "".join(f"Sum number {n}?,4\n" for n in range(start, end))
            (folder / f"{task}.csv").write_text(f"prompt,answer\n{rows}")
            tasks.append({"name": f"task{task}", "file": f"{task}.csv", "floor": "12%"})
        (folder / "suite.yaml").write_text(json.dumps({"tasks": tasks}))
        engine = {"executable": fake_vllm.executable(folder, paced_vllm.__file__)}
        slot = {"suite": "suite.yaml", "engine": engine, "vllm_args": f"--max-num-seqs {paced_vllm.PLACES}"}
        (folder / "site.yaml").write_text(json.dumps({"slots": {"default": slot}}))

    def model(self, name: str, flips: float = 0, drop: float = 0) -> Tiny:
        """With `flips`, a copy that marks that share of the items otherwise."""
        self.made += 1
        right = column("correct", name)[self.items]
        chances = np.where(right, (flips + drop) / 2 / right.mean(), (flips - drop) / 2 / (1 - right.mean()))
        right = right ^ (self.rng.random(len(right)) < chances)
        prompts = column("question_chars")[self.items] // CHARACTERS_A_TOKEN  # The examples before it are cached.
        replies = (column("reply_chars", name)[self.items] // CHARACTERS_A_TOKEN).clip(1, MOST_TOKENS)
        replay, model = self.folder / f"{self.made}.json", Tiny(self.folder / f"model-{self.made}", self.made)
        replay.write_text(json.dumps(np.column_stack([prompts, replies, right]).tolist()))
        model.edit("generation_config.json", replay=str(replay))
        return model

    def drops(self, *, copy_first: bool) -> list[Drop]:
        incumbent, other = self.pair
        dead = [self.model(incumbent) for _ in range(3)]
        dead[0].edit("tokenizer_config.json", chat_template=CHATML.replace("in messages", "in messages[-1:]"))
        dead[1].edit("tokenizer_config.json", chat_template=CHATML.replace("if add_generation_prompt", "if false"))
        dead[2].save({name: value * np.nan if "down" in name else value for name, value in dead[2].tensors().items()})
        copy = Drop(HEALTHY[0], self.model(incumbent if copy_first else other, QUANTISED_FLIPS), "pass")
        healthy = [copy, Drop(HEALTHY[1], self.model(other), "pass")][:: 1 if copy_first else -1]
        return [
            *(Drop("Dead on arrival", model, "fail") for model in dead),
            *(Drop("Badly degraded", self.model(name), "fail") for name in self.weaker),
            Drop("3 points worse", self.model(incumbent, 0.1, 0.03), "fail"),
            *healthy,
            healthy[-1]._replace(kind="Unchanged repeat"),
        ]

    def triage(self, model: Tiny) -> tuple[dict, Counter]:
        outcome = json.loads(run("triage", model, "--json", env={"DROPGATE_HOME": self.folder}).stdout)
        spent = Counter(used=sum(task["items_used"] for task in outcome["tasks"]))
        for path in self.folder.glob("*.ledger"):
            ledger = json.loads(path.read_text())
            whose = "sent" if ledger["replay"] == replay_of(model) else "incumbent"
            spent.update({"dropgate": ledger["seconds"], "boots": 1, whose: ledger["sent"]})
            path.unlink()
        return outcome, spent


def replay_of(model: Tiny) -> str:
    return json.loads((model.folder / "generation_config.json").read_text())["replay"]


def by_script(model: Tiny) -> float:
    return paced_vllm.seconds_for(json.loads(Path(replay_of(model)).read_text()))


def main(weeks: int) -> None:
    totals: dict[str, Counter] = defaultdict(Counter)
    for number in range(weeks):
        with tempfile.TemporaryDirectory() as folder:
            week, copy_first = Week(Path(folder), number), bool(number % 2)
            week.triage(week.model(week.pair[0]))
            for drop in week.drops(copy_first=copy_first):
                outcome, spent = week.triage(drop.model)
                spent.update(script=by_script(drop.model), drops=1, expected=outcome["verdict"] == drop.expected)
                print(number, drop.kind, outcome["verdict"], {name: round(n) for name, n in spent.items()}, flush=True)
                order = f"Both healthy drops, the {'copy' if copy_first else 'other family'} first"
                for row in (drop.kind, *["Both healthy drops", order] * (drop.kind in HEALTHY), "The week"):
                    totals[row].update(spent)
    print(
        "| Drops | Right | Script | dropgate | Times less | Without boots | Boots | Items used | Sent | To incumbent |"
    )
    for row, spent in totals.items():
        script, ours, *counts = (
            spent[name] / spent["drops"] for name in ("script", "dropgate", "boots", "used", "sent", "incumbent")
        )
        cells = [f"{spent['expected']} of {spent['drops']}", f"{script / 60:.0f} min", f"{ours / 60:.1f} min"]
        ratios = (script, ours), (script - paced_vllm.BOOT_S, ours - counts[0] * paced_vllm.BOOT_S)
        cells += [f"{theirs / mine:.1f}" if ours else "" for theirs, mine in ratios]
        cells += [f"{counts[0]:.1f}", *(f"{n:,.0f}" for n in counts[1:])]
        print(f"| {row} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 6)
