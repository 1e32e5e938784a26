"""What the runner can send and score in a second of its own CPU time, against an engine that answers at once.

Run: python -m benchmarks.runner
"""

import functools
import json
import multiprocessing
import os
import random
import tempfile
import time
import zlib
from pathlib import Path

import msgspec
from aiohttp import web

from dropgate.config.flags import Flags
from dropgate.engine.candidate import Candidate
from dropgate.engine.client.api import Client, Endpoint
from dropgate.engine.install.environment import Engine
from dropgate.evaluation.cache import ResponseCache
from dropgate.evaluation.dataset.workload import build_workload
from dropgate.evaluation.runner import loop
from dropgate.evaluation.runner.sender import Sender
from dropgate.evaluation.suite import Suite
from dropgate.gate.suite import Gate
from dropgate.runtime.processes import collect_rarely, free_port

ITEMS, IN_FLIGHT = 1000, 256
CANDIDATE = Candidate(
    model="m", digest="d", engine=Engine(package="vllm", version="0.35.0"), flags=Flags.of(max_model_len=4096)
)
CHOOSING = {"output_type": "multiple_choice", "doc_to_target": 0, "metric_list": [{"metric": "acc"}]}
WRITING = {"output_type": "generate_until", "doc_to_target": "A", "generation_kwargs": {"until": []}}
CASES = {
    "A written answer": (100, WRITING | {"metric_list": [{"metric": "exact_match"}]}),
    "Four letters after 700 tokens, as in MMLU": (700, CHOOSING | {"doc_to_choice": list("ABCD")}),
    "Four endings after 100 tokens, as in HellaSwag": (100, CHOOSING | {"doc_to_choice": "endings"}),
    "Four endings after 700 tokens": (700, CHOOSING | {"doc_to_choice": "endings"}),
}


@functools.cache
def id_of(word: str) -> int:
    return zlib.crc32(word.encode()) % 100_000


@functools.cache
def place_of(token: int) -> msgspec.Raw:
    entry = {"logprob": -1.2345678901234567, "rank": 3, "decoded_token": " word"}
    return msgspec.Raw(msgspec.json.encode({token: entry}))


def ids_of(text: str) -> list[int]:
    return list(map(id_of, text.split()))


def serve(port: int) -> None:
    """Its replies have the fields and the size of vLLM's."""
    likeliest = {f"token_id:{token}": -1.2345678901234567 for token in (*ids_of("A B C D"), *range(16))}

    def reply(**fields: object) -> web.Response:
        return web.Response(body=msgspec.json.encode(fields), content_type="application/json")

    def scored(ids: list[int], body: dict) -> dict:
        places = [None, *map(place_of, ids[1:])]
        return {"prompt_logprobs": places, "prompt_token_ids": ids if body.get("return_token_ids") else None}

    async def answer(request: web.Request) -> web.Response:
        body = await request.json()
        if request.path == "/tokenize":
            return reply(tokens=ids_of(body["prompt"]))
        choices = [choice := {"finish_reason": "stop", "message": {"content": "A"}, "text": "A"}]
        if "prompt_logprobs" in body:
            prompts = map(ids_of, body["prompt"]) if isinstance(body["prompt"][0], str) else [body["prompt"]]
            choices = [choice | scored(ids, body) | {"index": index} for index, ids in enumerate(prompts)]
        if "logprobs" in body:
            choice["logprobs"] = {"tokens": [next(iter(likeliest))], "top_logprobs": [likeliest]}
        return reply(choices=choices, usage={"completion_tokens": 1})

    app = web.Application()
    app.router.add_post("/{path:.*}", answer)
    web.run_app(app, host="127.0.0.1", port=port, print=None, backlog=4096)


def items_a_second(folder: Path, port: int, tokens: int, task: dict) -> float:
    rng = random.Random(0)

    def words(count: int) -> str:
        return " ".join(f"w{rng.randrange(9999)}" for _ in range(count))

    rows = ({"text": f"{words(tokens)} The answer is", "endings": [words(20) for _ in range(4)]} for _ in range(ITEMS))
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}}}
    (folder / "task.yaml").write_text(
        json.dumps({"task": "t", "test_split": "test", "doc_to_text": "text"} | data | task)
    )
    suite = Suite.model_validate({"include": [folder], "tasks": [{"name": "t"}]})
    workload = build_workload(suite, chat=True, context_tokens=4096)
    tally, began = loop.Tally(workload, Gate(workload.rules), {}), time.process_time()
    Client(Endpoint(f"http://127.0.0.1:{port}", "")).run(
        lambda client: loop.run(tally, Sender(client, CANDIDATE, 0).ask, ResponseCache(folder.name), IN_FLIGHT)
    )
    return len(tally.scores) / (time.process_time() - began)


def main() -> None:
    engine = multiprocessing.Process(target=serve, args=(port := free_port(),), daemon=True)
    engine.start()
    collect_rarely()  # As the command does.
    rates = {}
    for case, (tokens, task) in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["DROPGATE_HOME"] = scratch
            rates[case] = rate = items_a_second(Path(scratch), port, tokens, task)
        print(
            f"{case}: {rate:,.0f} items a CPU-second, {rate / next(iter(rates.values())):.2f} of the first", flush=True
        )
    engine.terminate()


if __name__ == "__main__":
    main()
