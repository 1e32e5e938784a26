"""Documents that hosts share. Each is the artifact of a run of its own, apart from the verdicts."""

from dropgate.registry.connection import Connection, reaching

STATE = "dropgate-state"


class SharedState:
    def __init__(self, connection: Connection) -> None:
        self._mlflow = connection

    def read(self, name: str) -> str | None:
        if (run_id := self._state_run(name)) is None:
            return None
        with self._mlflow.artifact(run_id, "state.json") as path:
            return path.read_text(encoding="utf-8") if path else None

    def keep(self, name: str, text: str) -> None:
        with reaching():
            run_id = (
                self._state_run(name)
                or self._mlflow.client.create_run(self._mlflow.experiment_named(STATE), run_name=name).info.run_id
            )
            self._mlflow.client.log_text(run_id, text, "state.json")
            self._mlflow.client.set_terminated(run_id)

    def drop(self, name: str) -> None:
        with reaching():
            if run_id := self._state_run(name):
                self._mlflow.client.log_text(run_id, "", "state.json")
                self._mlflow.client.delete_run(run_id)

    def tags(self, name: str) -> dict[str, str]:
        """For a document with several writers, each of whom has a tag. Two that began at once have a run each."""
        with reaching():
            experiment = self._mlflow.client.get_experiment_by_name(STATE)
            runs = (
                self._mlflow.client.search_runs([experiment.experiment_id], f"run_name = '{name}'")
                if experiment
                else []
            )
        return {tag: text for run in runs[::-1] for tag, text in run.data.tags.items() if not tag.startswith("mlflow.")}

    def set_tag(self, name: str, tag: str, text: str) -> None:
        with reaching():
            if (run_id := self._state_run(name)) is None:
                run_id = self._mlflow.client.create_run(self._mlflow.experiment_named(STATE), run_name=name).info.run_id
                self._mlflow.client.set_terminated(run_id)
            self._mlflow.client.set_tag(run_id, tag, text)

    def _state_run(self, name: str) -> str | None:
        with reaching():
            found = self._mlflow.client.search_runs(
                [self._mlflow.experiment_named(STATE)], f"run_name = '{name}'", max_results=1
            )
        return found[0].info.run_id if found else None
