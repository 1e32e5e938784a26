"""The order in which requests are sent: the gate's, but with those that begin alike brought together."""

from bisect import bisect
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

from dropgate.evaluation.requests import Request
from dropgate.evaluation.runner.pace import PROMPT_TOKENS_A_REPLY_TOKEN, USED_SHARE

OPENING_CHARACTERS = 2000
"""A shorter prefix is not worth a detour."""
CHARACTERS_A_TOKEN = 4
STAYS_CACHED = 16
"""A prefix that one request in so many has is never the one that vLLM evicts."""
AHEAD_SHARE = 0.25
"""Of the work done in the gate's order: the most that an early stop can find to have been done for nothing."""


def prefixes_together(requests: Sequence[Request]) -> Iterator[Request]:
    """A request is sent early, behind one with the same long prefix, while vLLM still has that in its cache."""
    groups: dict[int, deque[Request]] = defaultdict(deque)
    for request in requests:
        if len(request.prompt) > OPENING_CHARACTERS:
            groups[hash(request.prompt[:OPENING_CHARACTERS])].append(request)
    rare = [group for group in groups.values() if len(group) * STAYS_CACHED < len(requests)]
    group_of = {request.key: group for group in rare for request in group}
    ahead: dict[str, float] = {}
    credit = 0.0
    for request in requests:
        if request.key in ahead:
            credit += ahead.pop(request.key)
            continue
        yield request
        credit += AHEAD_SHARE * _work(request)
        if group := group_of.get(request.key):
            group.popleft()
        while group and (cost := _work(group[0], after=request)) <= credit:
            credit, ahead[group[0].key] = credit - cost, cost
            yield group.popleft()


def _work(request: Request, after: Request | None = None) -> float:
    """In characters of a prompt."""
    prompt, before = request.prompt, after.prompt if after else ""
    same = len(request.text) if after and after.text == request.text else 0
    cached = bisect(range(len(before)), False, same, key=lambda end: not prompt.startswith(before[: end + 1]))
    reply_tokens = USED_SHARE * int(request.options.get("max_gen_toks", 0))
    return len(prompt) - cached + reply_tokens * PROMPT_TOKENS_A_REPLY_TOKEN * CHARACTERS_A_TOKEN
