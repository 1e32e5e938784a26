"""A stand-in for `vllm serve` that starts at once, for tests of what goes on around the engine.

It builds prompts with the model's own template and tokenizer, and answers "It is 4." to them all, unless the model's
generation_config.json says otherwise:

    boot_seconds, boot_error   it starts late, or dies at its start; BOOT_SECONDS and BOOT_ERROR are the host's
    right                      it answers "It is 5." to "number N" from this N on
    shows_variables            it logs its environment
    says                       its answer to all else; the variable VLLM_FAKE_SAYS is every model's to everything
    dies_at                    it exits at that N, if the file that FAKE_DEATH names is not there, and makes that file
    dies_after                 it exits that many seconds after "number 0", under the same condition
    item_seconds               each such item takes this long

The variable VLLM_FAKE_HARM=A:B makes a model whose `right` is A answer as if it were B, and so does FAKE_HARM, which no
key of dropgate's holds. A request with `sleep` waits.
"""

import json
import os
import re
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import jinja2
from tokenizers import Tokenizer

VERSION = "0.32.0"
REPLY = "It is 4."


def executable(folder, script=__file__):
    path = Path(folder, "fake/bin/vllm")
    if not path.exists():
        path.parent.mkdir(parents=True)
        version = f'[ "$1" = --version ] && exec echo {VERSION}'
        path.write_text(f'#!/bin/sh\n{version}\nexec "{sys.executable}" -P "{script}" "$@"\n')
        path.chmod(0o755)
    return str(path)


class Engine:
    def __init__(self, folder, settings):
        self.settings = settings
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.template = jinja2.Template(json.loads((folder / "tokenizer_config.json").read_text())["chat_template"])

    def ids(self, body):
        if "messages" in body:
            turns = [turn | {"content": _joined(turn["content"])} for turn in body["messages"]]
            return self.ids({"prompt": self.template.render(messages=turns, add_generation_prompt=True)})
        return self.tokenizer.encode(body["prompt"]).ids if isinstance(body["prompt"], str) else body["prompt"]

    def answer(self, path, body):
        if path == "/detokenize":
            return {"prompt": self.tokenizer.decode(body["tokens"], skip_special_tokens=False)}
        ids = self.ids(body)
        if path == "/tokenize":
            return {"tokens": ids}
        reply = self.reply_to(body)
        said = self.tokenizer.encode(reply).ids
        length = body.get("max_tokens", 1)
        choice = {
            "finish_reason": "stop",
            "text": reply,
            "message": {"role": "assistant", "content": reply},
            "delta": {"content": reply},
            "token_ids": said,
            "prompt_logprobs": [{token: {"logprob": -0.1, "rank": 1}} for token in ids],
            "logprobs": {"tokens": ["token_id:7"] * length, "top_logprobs": [{"token_id:7": -0.1}] * length},
        }
        return {"choices": [choice], "prompt_token_ids": ids, "usage": {"completion_tokens": len(said) or 1}}

    def reply_to(self, body):
        time.sleep(body.get("sleep", 0))
        if "VLLM_FAKE_SAYS" in os.environ:
            return os.environ["VLLM_FAKE_SAYS"]
        if not (item := re.search(r"number (\d+)", json.dumps(body.get("messages")))):
            return self.settings.get("says", REPLY)
        time.sleep(self.settings.get("item_seconds", 0))
        if int(item[1]) == self.settings.get("dies_at"):
            _die_once()
        if int(item[1]) == 0 and "dies_after" in self.settings:
            threading.Timer(self.settings["dies_after"], _die_once).start()
        right = self.settings.get("right", 10**9)
        harmed, _, left = os.environ.get("VLLM_FAKE_HARM", os.environ.get("FAKE_HARM", "")).partition(":")
        return REPLY if int(item[1]) < (int(left) if harmed == str(right) else right) else "It is 5."


def _die_once():
    if not (mark := Path(os.environ["FAKE_DEATH"])).exists():
        mark.touch()
        print("RuntimeError: CUDA error: an illegal memory access was encountered", flush=True)
        os._exit(1)


def _joined(content):
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def serve(folder, port, name):
    if known_good := not (folder / "generation_config.json").exists():
        engine, settings = None, {}
    else:
        settings = json.loads((folder / "generation_config.json").read_text())
        engine = Engine(folder, settings)
    print("known good" if known_good else f"model {folder}", *sys.argv, flush=True)
    if settings.get("shows_variables"):
        print("variables", *os.environ.items(), flush=True)
    if "nvfp4" in (Path(folder) / "config.json").read_text():
        print("Using CpuNvFp4LinearKernel for NVFP4 GEMM", flush=True)
    if error := os.environ.get("BOOT_ERROR") or settings.get("boot_error"):
        sys.exit(error)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(json.dumps({"data": [{"id": name}]}))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            text = json.dumps(engine.answer(self.path, body))
            self.reply(f"data: {text}\n\ndata: [DONE]\n\n" if body.get("stream") else text)

        def reply(self, text):
            self.send_response(200), self.send_header("Content-Type", "application/json"), self.end_headers()
            self.wfile.write(text.encode())

    Path("/proc/self/comm").write_text("VLLM::Fake")
    time.sleep(float(os.environ.get("BOOT_SECONDS", settings.get("boot_seconds", 0))))
    ThreadingHTTPServer.request_queue_size = 4096
    ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()


if __name__ == "__main__":
    port, name = (sys.argv[sys.argv.index(flag) + 1] for flag in ("--port", "--served-model-name"))
    serve(Path(sys.argv[2]), int(port), name)
