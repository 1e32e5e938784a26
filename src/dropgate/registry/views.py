"""The saved views of MLflow's table of runs."""

import json

LEADERBOARD, WAITING = "leaderboard", "waiting"
VIEW_TAG = "mlflow.sharedViewState."


def leaderboard_tags() -> dict[str, str]:
    """For the experiment: shared views of the run table, which by itself would show no verdict."""
    columns = [f"tags.`{name}`" for name in ("verdict", "state", "stage", "slot", "reason", "scores")]
    scores = [f"metrics.`{name}`" for name in ("mean_score", "overall/difference", "worst_difference_in_margins")]
    views = {
        LEADERBOARD: {"selectedColumns": [*columns, *scores]},
        WAITING: {
            "selectedColumns": ["tags.`slot`", "tags.`decide`"],
            "searchFilter": "tags.state = 'waiting'",
        },
    }
    return {VIEW_TAG + name: json.dumps(view) for name, view in views.items()}
