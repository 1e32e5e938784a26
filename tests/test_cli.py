import shlex

import pytest
import typer

from dropgate.cli import app
from dropgate.cli.terminal import plain
from tests.support.command import run, run_json


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["./nowhere"], "There is no folder ./nowhere."),
        (["a/b", "--slot", "defualt"], "There is no slot 'defualt'. Did you mean default?"),
        (["a/b", "--suite", "smok"], "There is no suite 'smok'. Did you mean smoke?"),
        (["a/b", "--vllm-arg=--port=1"], "--port cannot be passed to vLLM."),
    ],
)
def test_bad_input_gets_one_message_and_exit_code_2(arguments, message, home):
    result = run("triage", *arguments, cold=True)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr
    assert not (home / "mlflow.db").exists()


def test_with_json_even_a_refusal_is_one_object(site):
    site("slots:\n  default:\n    suit: smoke\n")
    assert "line 3: slots.default: unknown key 'suit'" in run_json("triage", "a/b", code=2)["error"]


def test_strangers_text_cannot_drive_the_terminal():
    assert plain("[red]\x1b[2J\u202e").plain == r"[red]\x1b[2J\u202e"


def test_every_commands_example_is_one_that_it_takes():
    group = typer.main.get_command(app)
    for name, command in group.commands.items():
        words = shlex.split(command.epilog.removeprefix("Example: dropgate "))
        assert command.make_context(name, words[1:]).command.name == words[0]


def test_the_shell_completes_commands():
    asked = {"_DROPGATE_COMPLETE": "complete_bash", "COMP_WORDS": "dropgate re", "COMP_CWORD": 1}
    assert set(run(env=asked, cold=True).stdout.split()) == {"rehearse", "reject", "report"}
