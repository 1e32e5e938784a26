"""A slot's registered model as its home page, in Markdown."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath

from dropgate.outcome.run import Outcome
from dropgate.outcome.standing import Standing, in_utc
from dropgate.registry.runs.listing import RunSummary
from dropgate.registry.runs.presentation import serve_commands
from dropgate.registry.runs.records import Runs
from dropgate.registry.slots.history import History
from dropgate.registry.slots.version import Version
from dropgate.registry.views import WAITING
from dropgate.reports.markdown import MOST_CHARACTERS, as_code
from dropgate.reports.markdown import as_markdown_text as text

ROWS = (8, 5, 3, 1)
"""Of each list: the most that MLflow's limit on a description leaves room for."""
TASKS = 8


def home_page(
    slot: str,
    history: History,
    versions: Sequence[Version],
    standings: Mapping[int, Standing],
    waiting: Sequence[RunSummary],
    judged: Outcome | None,
    runs: Runs,
) -> str:
    """`judged` is the incumbent's record. MLflow folds all but the first lines, so those say the most."""

    def link(number: int) -> str:
        return f"[version {number}](#/models/{slot}/versions/{number})"

    if held := history.incumbent:
        now = standings.get(held.version)
        since = f", since {in_utc(now.at_s)}, by {text(now.by)}" if now and now.at_s else ""
        head = f"**In production:** {link(held.version)}, {text(judged.title if judged else held.model)}{since}."
        head += f" {text(now.why[:300])}" if now else ""
    else:
        head = "**Nothing is in production.** `dropgate status` says why."
    count = f"{len(waiting)} {'waits' if len(waiting) == 1 else 'wait'}" if waiting else "Nothing waits"
    head += f"  \n[{count} for a decision]({_within(runs.table(WAITING))})."
    serving = (
        ["**To serve it**", as_code(serve_commands(judged, judged.candidate))] if judged and judged.candidate else []
    )
    for rows in ROWS:
        parts = [head, "\n".join(_waiting(waiting[:rows], runs))]
        parts += ["**Moves**", "\n".join(_moves(history, rows)), "**Scores**", _scores(versions, standings, rows)]
        if len(page := "\n\n".join(filter(None, [*parts, *serving]))) <= MOST_CHARACTERS:
            break
    return page[:MOST_CHARACTERS]


def _within(address: str) -> str:
    """Every host writes this page, and each may know the server by another name."""
    return address[address.index("#") :]


def _waiting(waiting: Sequence[RunSummary], runs: Runs) -> Iterator[str]:
    for run in waiting:
        yield f"- [{text(run.name)}]({_within(runs.url(run.run_id))}): `{run.standing.command if run.standing else ''}`"


def _moves(history: History, rows: int) -> Iterator[str]:
    moves = [entry for entry in reversed(history.entries) if entry.done]
    for entry in moves[:rows]:
        move = entry.move
        to = f"version {move.version} ({text(PurePosixPath(entry.holder.model).name)})"
        yield f"- {in_utc(move.at_s)}: to {to}{f', by {text(move.by)}' if move.by else ''}. {text(move.why[:200])}"
    if len(moves) > rows:
        yield f"- {len(moves) - rows} earlier moves are on their versions' pages."


def _scores(versions: Sequence[Version], standings: Mapping[int, Standing], rows: int) -> str:
    """A task that was graded in another way, or on other items, has a column of its own."""
    shown = sorted(versions, key=lambda version: -version.version)[:rows]
    tasks = list(dict.fromkeys(task for version in shown for task in version.scores))[:TASKS]
    lines = [["Version", "State", *(text(task.rsplit("/", 3)[0]) for task in tasks)]]
    for version in shown:
        scores = (_score(version, task) for task in tasks)
        lines.append([str(version.version), standings[version.version].state.value, *scores])
    # MLflow draws no space between cells, or after a table.
    drawn = [f"| {' | '.join(f'{cell}&emsp;' for cell in cells)} |" for cells in (*lines, [""] * len(lines[0]))]
    return "\n".join([drawn[0], "|:---" * len(lines[0]) + "|", *drawn[1:]])


def _score(version: Version, task: str) -> str:
    part = f" (partial: {version.items_used[task]:,} items)" if task in version.items_used else ""
    return f"{version.scores[task]:.3f}{part}" if task in version.scores else ""
