"""Nothing that a release offered to programs is gone. `tests/releases/pin.py` took the snapshots."""

import json

import pytest

from dropgate.findings import Part
from dropgate.outcome import parts
from dropgate.outcome.run import Outcome
from tests.releases import interface
from tests.support.command import ROOT
from tests.support.records import passed

RELEASES = sorted((ROOT / "tests/releases").glob("*/interface.json"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.parent.name)
def released(request):
    return json.loads(request.param.read_text())


def test_every_command_flag_and_config_key_is_there(released):
    today = interface.commands()
    assert not [
        (name, flag) for name, flags in released["commands"].items() for flag in flags if flag not in today[name]
    ]
    assert released["commands"].keys() <= today.keys()
    assert set(released["config_keys"]) <= set(interface.config_keys())


def test_every_flow_takes_its_parameters_in_their_order_and_with_their_defaults(released):
    for name, parameters in released["flows"].items():
        today = interface.flows()[name]
        assert today[: len(parameters)] == parameters and all("=" in added for added in today[len(parameters) :])


def test_each_field_of_the_outcome_stands_in_one_part_and_a_part_changes_only_what_it_was_given():
    kinds = [kind for kind in Outcome.__bases__ if issubclass(kind, Part)]
    fields = [name for kind in kinds for name in kind.model_fields]
    assert len(fields) == len(set(fields))
    assert set(kinds) == {kind for kind in vars(parts).values() if Part in getattr(kind, "__bases__", ())}
    outcome = passed("chat", "a/b").having(parts.Identity(commit="c", digest="d"), parts.Identity(digest=None))
    assert (outcome.commit, outcome.digest, outcome.candidate.model) == ("c", None, "a/b")
