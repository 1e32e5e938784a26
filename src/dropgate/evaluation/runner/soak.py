"""Mixed load for a soak. It measures no speed."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle

from dropgate.config.conversations import Conversation
from dropgate.engine.candidate import Candidate
from dropgate.engine.client.api import Client
from dropgate.errors import EngineHungError, EngineLostError, RequestRefusedError
from dropgate.evaluation.dataset.prompts import as_text
from dropgate.gate.soak import REFUSED, Round

KINDS = ("plain", "streamed", "cancelled", "plain", "streamed", "long")


async def load(
    client: Client, candidate: Candidate, prompts: Sequence[Conversation], *, users: int, tokens: int, seconds: float
) -> Round:
    """Each user asks at least once, and what is in flight when the time is up is waited for."""
    rng, kinds, deadline = random.Random(), cycle(KINDS), time.monotonic() + seconds
    counts: Counter[str] = Counter()
    errors: list[str] = []
    filler = await client.tokenize(as_text(rng.choice(prompts)), special=False)

    async def ask(kind: str) -> None:
        prompt, options = rng.choice(prompts), candidate.sampling.for_request() | {"max_tokens": tokens}
        if kind == "long":
            room = max(candidate.context_tokens - tokens - 1, 2)
            await client.complete(rng.choices(filler, k=rng.randint(room // 2, room)), **options)
        elif kind == "cancelled":
            with suppress(TimeoutError):
                endless = client.complete(filler[:8], max_tokens=candidate.context_tokens // 2, ignore_eos=True)
                await asyncio.wait_for(endless, rng.uniform(0.05, 1))
        elif not candidate.chat:
            await client.complete(as_text(prompt), **options)
        else:
            await (client.chat_streamed if kind == "streamed" else client.chat)(prompt, **options)

    async def user() -> None:
        while True:
            kind = next(kinds)
            try:
                await ask(kind)
            except EngineHungError:
                raise
            except (EngineLostError, RequestRefusedError) as error:
                if isinstance(error, RequestRefusedError) and error.status == 400:
                    kind = REFUSED  # The prompt's fault: too long, or in an order that the template forbids.
                else:
                    errors.append(error.message)
                if isinstance(error, EngineLostError):
                    return
                await asyncio.sleep(0.1)
            finally:
                counts[kind] += 1
            if time.monotonic() > deadline:
                return

    await asyncio.gather(*(user() for _ in range(users)))
    return Round(requests=counts, errors=len(errors), first_error=next(iter(errors), ""))
