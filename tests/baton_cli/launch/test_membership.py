"""The checks that `baton router` and `baton node` make before they join a cluster."""

import pytest
from typer.testing import CliRunner

from baton.core.errors import BatonError
from baton_cli.main import app


@pytest.mark.parametrize("verb", ["router", "node"])
@pytest.mark.parametrize(
    ("flags", "token", "words"),
    [
        ("", "secret", "give --redis"),
        ("--redis unix:///none --host 0.0.0.0", None, "needs BATON_CLUSTER_TOKEN"),
        ("--redis unix:///none --host ::", "", "needs BATON_CLUSTER_TOKEN"),
        ("--redis unix:///none --advertise-host 192.0.2.1", "secret", "could not reach"),
        ("--redis unix:///none --host :: --advertise-host ::", "secret", "could not reach"),
    ],
)
def test_a_member_that_would_be_open_or_out_of_reach_does_not_start(verb, flags, token, words):
    arguments, variables = [verb, "./absent", *flags.split()], {"BATON_CLUSTER_TOKEN": token}
    with pytest.raises(BatonError, match=words):
        CliRunner().invoke(app, arguments, env=variables, catch_exceptions=False)
