"""Helm, on Baton's chart."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

DEPLOY = Path(__file__).parents[2] / "deploy"
CHART = DEPLOY / "helm/baton"
EXAMPLES = {path.stem: path for path in sorted(CHART.glob("examples/*.yaml"))}


def program(name):
    found = shutil.which(name)
    if not found:
        pytest.fail(f"this test needs {name}: see docs/development.md", pytrace=False)
    return found


class RefusedError(Exception):
    pass


def run(name, *words, stdin=None, **variables):
    """Returns its output. No tool sees the developer's own cluster."""
    done = subprocess.run(
        [program(name), *map(str, words)],
        input=stdin,
        capture_output=True,
        text=True,
        env={**os.environ, "KUBECONFIG": os.devnull, **variables},
    )
    if done.returncode:
        raise RefusedError(done.stderr + done.stdout)
    return done.stdout


def helm(*words, example=None, values=None, **variables):
    files = ["-f", EXAMPLES[example]] if example else []
    return run("helm", *words, *files, "-f", "-", stdin=json.dumps(values or {}), **variables)


def render(example=None, *, release="baton", namespace="serving", **values):
    """The objects, by kind and name."""
    text = helm("template", release, CHART, "-n", namespace, example=example, values=values)
    found = filter(None, yaml.safe_load_all(text))
    return {(item["kind"], item["metadata"]["name"]): item for item in found}


def pods(objects):
    """Each pod template, by its owner's name. A LeaderWorkerSet also has `NAME-worker`."""
    found = {}
    for (kind, name), item in objects.items():
        if kind == "Deployment":
            found[name] = item["spec"]["template"]
        elif kind == "LeaderWorkerSet":
            group = item["spec"]["leaderWorkerTemplate"]
            found[name], found[f"{name}-worker"] = group["leaderTemplate"], group["workerTemplate"]
    return found


def container(pod):
    [only] = pod["spec"]["containers"]
    return only


def selected(objects, labels):
    def matches(pod):
        return labels.items() <= pod["metadata"]["labels"].items()

    return {name for name, pod in pods(objects).items() if matches(pod)}
