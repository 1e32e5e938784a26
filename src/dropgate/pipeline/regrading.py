"""Whether a pass that an earlier grader marked would be marked the same today."""

from dropgate.config.site import site_path
from dropgate.evaluation import items
from dropgate.evaluation.scorers.matches import VERSION
from dropgate.evaluation.suite import find_suite, load_suite
from dropgate.outcome.run import Outcome
from dropgate.pipeline.shared_replies import BASELINE_FILE
from dropgate.registry.store import Registry


def graded_as_today(outcome: Outcome, registry: Registry) -> bool:
    """For a run on the slot's present suite. Format 1 began with no word of its grader, and its items have one answer
    each, so both sides' stored replies are marked again here. Any later grader's are left to a new triage."""
    suite = load_suite(find_suite(registry.site.slots[outcome.slot].suite, site_path().parent))
    matches, graders = {t.name: t.match for t in suite.tasks if t.graded}, {t.name: t.grader for t in outcome.tasks}
    older = {n: match for n, match in matches.items() if n in graders and graders[n].split("-")[1:2] != [str(VERSION)]}
    if not older or any(graders[name] for name in older):
        return not older
    files = [(str(outcome.run_id), name) for name in (items.FILE_NAME, BASELINE_FILE, "source_items.jsonl")]
    files += [(each.run_id, items.FILE_NAME) for each in filter(None, [registry.models.incumbent(outcome.slot)])]
    for run_id, name in files:
        with registry.runs.artifact(run_id, name) as path:
            for item in (item for item in (items.read_items(path) if path else ()) if item.task in older):
                if item.graded_again(older[item.task], item.question).value != item.score.value:
                    return False
    return True
