"""How fast a GPU got through a workload."""

from dropgate.runtime.values import Frozen

PROMPT_TOKENS_A_REPLY_TOKEN = 10
"""That take as long. An assumption, which matters only between suites of unlike shape."""
USED_SHARE = 0.25
"""Of a reply's limit, where no run has shown more."""


class Spent(Frozen):
    requests: int
    prompt_tokens: int
    reply_tokens: int

    @property
    def work(self) -> float:
        return self.reply_tokens + self.prompt_tokens / PROMPT_TOKENS_A_REPLY_TOKEN


class Pace(Frozen):
    """Of the requests that a run really sent."""

    seconds: float
    reasons: bool
    weights_gib: float
    tasks: dict[str, Spent]

    @property
    def work(self) -> float:
        return sum(spent.work for spent in self.tasks.values())
