"""What `make serve` and `make test` do on a machine that has nothing yet."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import redis

from tests.support.hosts import RedisServer

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize("targets", ["test", "serve test"])
def test_the_project_is_built_once_and_redis_comes_before_the_tests(tmp_path, targets):
    command = ["make", "--dry-run", f"VENV={tmp_path}", *targets.split()]
    environment = {"PATH": os.environ["PATH"]}  # not the flags of a `make` around us
    steps = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    assert steps.count(" -e ") == 1
    assert steps.index("install_redis.py") < steps.index("bin/pytest")


@pytest.mark.packaging
@pytest.mark.parametrize(
    ("client", "hidden"), [("apt-get", "micromamba"), ("micromamba", "apt-get")]
)
def test_either_source_gives_a_redis_that_speaks_tls(tmp_path, monkeypatch, client, hidden):
    if not shutil.which(client):
        pytest.skip(f"this machine has no {client}")
    (programs := tmp_path / "programs").mkdir()
    for folder in map(Path, os.get_exec_path()):
        for program in folder.glob("*"):
            link = programs / program.name
            if program.name not in ("redis-server", hidden) and not link.is_symlink():
                link.symlink_to(program)
    venv.create(prefix := tmp_path / "an environment")
    monkeypatch.setenv("PATH", str(programs))
    subprocess.run([prefix / "bin/python", ROOT / "scripts/install_redis.py"], check=True)

    monkeypatch.setattr(sys, "prefix", str(prefix))
    with RedisServer(tmp_path) as server, redis.Redis.from_url(server.url) as connection:
        assert connection.info()["executable"].startswith(str(prefix))
