"""The checks that need no engine, with the template rendered in this process to keep them quick."""

from unittest import mock

from dropgate.checkpoint.scan import scan
from dropgate.checkpoint.source import parse_model_ref
from dropgate.checks.template import check_template
from dropgate.findings import apply_waivers
from dropgate.pipeline.settings import load_settings
from dropgate.pipeline.stages import inspection
from dropgate.template.facts import Facts
from dropgate.template.rendering import Order
from dropgate.template.worker import fulfil


def inspected(model, *flags, base=False):
    with mock.patch.object(inspection, "render", lambda order, _: fulfil(order)):
        source = inspection.resolve(parse_model_ref(str(model))).value
        return inspection.inspect(source, load_settings(vllm_args=flags, base=base))


def checked(model, *flags, **options):
    staged = inspected(model, *flags, **options)
    findings = apply_waivers(staged.findings, load_settings().slot.waive)
    return findings if any(f.ends_run for f in findings) else findings + scan(staged.value.checkpoint).findings


def checked_alone(template, tools=False):
    return check_template(Facts(fulfil(Order(template=template)), tools))


def serious(findings):
    """Each finding above a note, as `severity code`."""
    return {f"{finding.severity} {finding.code}" for finding in findings if finding.severity != "note"}
