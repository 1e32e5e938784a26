"""A stand-in for `vllm serve` that replays recorded marks and reply lengths at a GPU's pace, in simulated time.

The model's generation_config.json names a `replay` file, with each item's prompt tokens, reply tokens and mark. The
engine's own clock, which is its GPU time, is kept in a file beside that one.
"""

import asyncio
import json
import os
import re
import sys
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path

SPEEDUP = 40
BOOT_S = 180
PLACES = 128
WEIGHTS_S, TOKEN_S = 0.044, 0.00047
"""A step of a 70B model in FP8 on an RTX PRO 6000: reading 70 GB at 1.6 TB/s, and 140 GFLOP a token at 300 TFLOPS."""
PREFILL_TOKENS = 8192


@dataclass(eq=False)
class Sequence:
    prompt: int
    reply: int
    done: object = None


class Gpu:
    """Continuous batching: each step takes in what there is room for, and gives every sequence a token."""

    def __init__(self):
        self.waiting, self.running, self.clock_s = deque(), [], BOOT_S

    def step(self):
        """Gives the sequences that have ended."""
        prefill = 0
        while self.waiting and len(self.running) < PLACES and prefill < PREFILL_TOKENS:
            self.running.append(self.waiting.popleft())
            prefill += self.running[-1].prompt
        self.clock_s += WEIGHTS_S + TOKEN_S * (prefill + len(self.running))
        for sequence in self.running:
            sequence.reply -= 1
        ended = [sequence for sequence in self.running if sequence.reply <= 0]
        self.running = [sequence for sequence in self.running if sequence.reply > 0]
        return ended


def seconds_for(items):
    """With a boot, and a client that costs nothing and keeps the queue full."""
    gpu = Gpu()
    gpu.waiting.extend(Sequence(prompt, reply) for prompt, reply, _ in items)
    while gpu.waiting or gpu.running:
        gpu.step()
    return gpu.clock_s


async def _keep_stepping(gpu, counts, ledger):
    """Idle time is the client's, so it counts as it is on the wall clock."""
    last, due_s = time.monotonic(), gpu.clock_s
    while True:
        await asyncio.sleep(0.003)
        passed_s, last = (now := time.monotonic()) - last, now
        if not (gpu.waiting or gpu.running):
            due_s = gpu.clock_s = gpu.clock_s + passed_s
        else:
            due_s += min(passed_s, 0.01) * SPEEDUP  # A stall of this process is not the GPU's.
        while gpu.clock_s < due_s and (gpu.waiting or gpu.running):
            for sequence in gpu.step():
                sequence.done.set()
        if gpu.clock_s > counts["seconds"] + 0.2:
            counts["seconds"] = gpu.clock_s
            ledger.with_suffix(".new").write_text(json.dumps(counts))
            ledger.with_suffix(".new").replace(ledger)


async def serve(folder, port, name):
    import psutil
    from aiohttp import web

    from tests.support.fake_vllm import Engine

    settings = json.loads((folder / "generation_config.json").read_text())
    items, engine, gpu = json.loads(Path(settings["replay"]).read_text()), Engine(folder, {}), Gpu()
    counts = {"replay": settings["replay"], "seconds": 0, "sent": 0}

    async def post(request):
        body = await request.json()
        answer = engine.answer(request.path, body)
        if item := re.search(r"number (\d+)", json.dumps(body.get("messages"))):
            prompt, reply, right = items[int(item[1])]
            answer["choices"][0]["message"]["content"] = f"It is {4 if right else 5}."
            answer["usage"]["completion_tokens"], counts["sent"] = reply, counts["sent"] + 1
        elif "choices" in answer:  # A probe, or the reference.
            prompt, reply = len(answer["prompt_token_ids"]), min(body.get("max_tokens", 32), 32)
        if "choices" in answer:
            gpu.waiting.append(sequence := Sequence(prompt, reply, asyncio.Event()))
            try:
                await sequence.done.wait()
            finally:  # As vLLM does when a client hangs up.
                sequence.prompt = sequence.reply = 0
        text = json.dumps(answer)
        return web.Response(text=f"data: {text}\n\ndata: [DONE]\n\n" if body.get("stream") else text)

    async def get(_):
        return web.json_response({"data": [{"id": name}]})

    application = web.Application()
    application.add_routes([web.post("/{path:.*}", post), web.get("/{path:.*}", get)])
    await (runner := web.AppRunner(application, handler_cancellation=True, access_log=None)).setup()
    await asyncio.sleep(BOOT_S / SPEEDUP - (time.time() - psutil.Process().create_time()))
    await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()
    await _keep_stepping(gpu, counts, Path(settings["replay"]).with_name(f"{os.getpid()}.ledger"))


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[2]))
    port, name = (sys.argv[sys.argv.index(flag) + 1] for flag in ("--port", "--served-model-name"))
    asyncio.run(serve(Path(sys.argv[2]), int(port), name))
