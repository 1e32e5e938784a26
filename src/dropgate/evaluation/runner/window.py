"""How far ahead of the gate the engine is asked.

What is sent past an early stop is not only lost: its prompts hold up the replies that the gate is waiting for.
"""

from collections import deque
from collections.abc import Mapping

from dropgate.evaluation.requests import Reply, Request
from dropgate.evaluation.runner.ordering import prefixes_together
from dropgate.gate.suite import Gate

FIRST_ITEMS = 32
"""A badly broken model shows in fewer."""
GROWTH = 8
BEYOND_FORECAST = 1.25
NEAR_A_PASS, WANTED_SHARE = 0.15, 0.5
"""One long reply holds up the count while the engine answers hundreds of later items, and it ends several times sooner
in a small batch. So near a pass, the lead is cut to half of the items still wanted, or this share of those counted."""
NEVER_IDLE = 16
"""One in so many of the engine's places is kept filled, so that a long reply is not waited for alone."""
LONG_REPLY_TOKENS = 2048
"""The longer the replies, the less a prompt delays them and the longer a wait is. At this mean, all are filled."""


def reach(gate: Gate) -> float:
    """How many items are worth asking: a multiple of those counted, or as many as a verdict will take at this rate."""
    ahead = min(GROWTH, BEYOND_FORECAST / gate.progress_to_fail) if gate.progress_to_fail > 0 else GROWTH
    if gate.items_counted and not gate.lacking:
        ahead = min(ahead, 1 + max(NEAR_A_PASS, WANTED_SHARE * gate.items_wanted / gate.items_counted))
    return max(FIRST_ITEMS, ahead * gate.items_counted)


class Window:
    def __init__(self, requests: Mapping[str, tuple[int, Request]], concurrency: int) -> None:
        """`requests` are by key and in the gate's order, each with its item's place in that."""
        self._concurrency = concurrency
        self._sending = prefixes_together([request for _, request in requests.values()])
        self._in_turn = deque((place, key) for key, (place, _) in requests.items())
        self._sent: set[str] = set()
        self._replies = self._reply_tokens = 0

    def heard(self, reply: Reply) -> None:
        self._replies += 1
        self._reply_tokens += reply.tokens

    def take(self, in_flight: int, items: float) -> Request | None:
        """The next request, if it is time for one while so many items are within reach."""
        while self._in_turn and self._in_turn[0][1] in self._sent:
            self._sent.remove(self._in_turn.popleft()[1])
        if not self._in_turn or in_flight >= self._concurrency:
            return None
        kept_filled = max(1 / NEVER_IDLE, self._reply_tokens / max(self._replies, 1) / LONG_REPLY_TOKENS)
        if self._in_turn[0][0] >= items and in_flight >= kept_filled * self._concurrency:
            return None
        self._sent.add((request := next(self._sending)).key)
        return request
