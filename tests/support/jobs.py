from dropgate.evaluation.runner.loop import never
from dropgate.pipeline.request import TriageRequest, plan_job


def job_for(model, **options):
    return plan_job(TriageRequest(model=model, **options))


def to_the_end(*_):
    """How far a baseline is asked."""
    return never
