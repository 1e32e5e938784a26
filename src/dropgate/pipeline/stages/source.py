"""A conversion's source, as this bench can run it."""

from dropgate.config.flags import Flags
from dropgate.engine.server.process import Launch
from dropgate.evaluation.dataset.workload import Workload
from dropgate.pipeline.request import Job
from dropgate.pipeline.stages.placement import launch_of

KERNEL_FLAGS = ("--linear-backend", "--moe-backend")
SOURCE_LOG = "source_engine.log"


def launch_of_source(job: Job, source: Launch, workload: Workload) -> Launch | None:
    """As it is if the bench holds that, and otherwise in FP8. None if neither fits."""
    plain = source.candidate.flags.without(*(flag for flag in KERNEL_FLAGS if flag not in job.settings.flags))
    for flags in (plain, plain | Flags.of(quantization="fp8")):
        candidate = source.candidate.model_copy(update={"flags": flags})
        launch = launch_of(candidate, source.checkpoint, job.settings, workload)
        if launch.plan is None or launch.plan.fits:
            return launch
    return None
