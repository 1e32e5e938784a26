"""What a workload took, and so what another would take."""

import math
from collections.abc import Collection, Mapping, Sequence

from dropgate.evaluation.dataset.workload import Workload
from dropgate.evaluation.runner.loop import Tally
from dropgate.evaluation.runner.pace import PROMPT_TOKENS_A_REPLY_TOKEN, USED_SHARE, Pace, Spent


def spent_on(tally: Tally, stored: Collection[str]) -> dict[str, Spent]:
    spent = {}
    for name, task in tally.workload.tasks.items():
        keys = {request.key for item in task.items for request in item.requests}
        if asked := [tally.replies[key] for key in keys if key in tally.replies and key not in stored]:
            prompts = task.size.prompt_tokens * len(asked) // max(task.size.requests, 1)
            spent[name] = Spent(requests=len(asked), prompt_tokens=prompts, reply_tokens=sum(r.tokens for r in asked))
    return spent


def likeness(pace: Pace, *, reasons: bool, weights_gib: float) -> tuple[bool, int, float]:
    """The greatest is the best guide: one that reasons or not as this model does, of its size, and long."""
    return pace.reasons == reasons, -round(abs(math.log2(pace.weights_gib / weights_gib))), pace.work


def seconds_for(workload: Workload, thinking_tokens: int, weights_gib: float, paces: Sequence[Pace]) -> float:
    """At the first pace, scaled by the weights. A task's replies are as long as in the first run of its kind."""
    alike = [pace for pace in paces if pace.reasons == (thinking_tokens > 0)]
    seen: Mapping[str, Spent] = {name: spent for pace in reversed(alike) for name, spent in pace.tasks.items()}
    work = 0.0
    for name, task in workload.tasks.items():
        size = task.size
        limit = size.reply_tokens + size.requests * thinking_tokens * bool(size.reply_tokens)
        replies = seen[name].reply_tokens * size.requests / seen[name].requests if name in seen else USED_SHARE * limit
        work += min(replies, limit) + size.prompt_tokens / PROMPT_TOKENS_A_REPLY_TOKEN
    return work * paces[0].seconds / paces[0].work * weights_gib / paces[0].weights_gib
