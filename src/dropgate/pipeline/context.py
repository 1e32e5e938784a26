"""What the stages that need the GPUs are given."""

from dataclasses import dataclass

from dropgate.engine.server.bench import Bench
from dropgate.pipeline.request import Job
from dropgate.registry.store import Registry


@dataclass(frozen=True)
class Context:
    job: Job
    registry: Registry
    bench: Bench
