"""Each way to install Baton gives one that serves from outside the checkout."""

import subprocess
import sys

import pytest

from tests.support.server import Server, tokens

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(1800)]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_baton_serves(pytestconfig, tmp_path, tiny_model, tiny_reference, source):
    root, venv = pytestconfig.rootpath, tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    pip, package = venv / "bin/pip", f"git+file://{root}"
    if source == "wheel":
        subprocess.run([pip, "wheel", "--no-deps", "-w", tmp_path, root], check=True)
        [package] = tmp_path.glob("baton_serve-*.whl")
    subprocess.run([pip, "install", "-c", root / "constraints.txt", package], check=True)

    with Server(tiny_model, command=[venv / "bin/baton"], cwd=tmp_path) as server:
        tiny_reference.assert_greedy([1, 2, 3], tokens(server.complete([1, 2, 3])))
        assert server.call("/")[0] == server.call("/console/main.js")[0] == 200
        assert all(child.cmdline()[0].startswith(str(venv)) for child in server.descendants())
