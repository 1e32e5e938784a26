"""A server with nothing but OpenAI's chat and completions, as a vendor's or a judge's, for injecting its faults."""

import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


@contextmanager
def endpoint(answer):
    """`answer(body)` gives the text, a whole message, a whole body as bytes, or a status with its words and headers. It
    can be replaced meanwhile."""
    served = SimpleNamespace(answer=answer, asked=[], keys=set())

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            said = (404, "no such path")
            if self.path in ("/api/v1/chat/completions", "/api/v1/completions"):
                served.asked.append(body), served.keys.add(self.headers["Authorization"])
                said = served.answer(body)
            message = said if isinstance(said, dict) else {"content": said}
            status, data = 200, {"choices": [{"message": message, "text": said, "finish_reason": message.get("ends")}]}
            if isinstance(said, tuple):
                status, data = said[0], {"error": {"message": said[1]}}
            with suppress(ConnectionError):
                self.send_response(status)
                for header in said[2:] if isinstance(said, tuple) else ():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(said if isinstance(said, bytes) else json.dumps(data).encode())

        def log_message(self, *_):
            pass

    ThreadingHTTPServer.request_queue_size = 256
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        served.url = f"http://127.0.0.1:{server.server_port}/api/v1"
        try:
            yield served
        finally:
            server.shutdown()


def judging(decide):
    """An `answer` that ends with the line which the judge was asked for. `decide(case)` gives its word."""

    def answer(body):
        brief, case = (message["content"] for message in body["messages"])
        return f"I have read it.\n{re.search(r'VERDICT-[0-9a-f]+', brief)[0]}: {decide(json.loads(case))}"

    return answer


def fairly(case):
    """A reply that holds an expected answer passes; of two, the one that says 4 wins."""
    if "reply" in case:
        return "PASS" if any(answer in case["reply"] for answer in case["expected_answers"]) else "FAIL"
    first, second = ("4" in case[name] for name in ("first_reply", "second_reply"))
    return "TIE" if first == second else "FIRST" if first else "SECOND"
