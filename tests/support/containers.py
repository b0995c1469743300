"""Runs what a chart or a Compose file describes as local processes.

Each container gets a loopback address of its own, so that all keep the ports that they were given.
"""

import base64
import json
import os
import re
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from http.client import HTTPConnection

import psutil

from tests.support import charts
from tests.support.server import BATON, environment, eventually


def address(index):
    return f"127.{1 + os.getpid() % 250}.{os.getpid() // 250 % 250}.{2 + index}"


class Container:
    def __init__(self, command, variables, host):
        self.host = host
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115 (closed on exit)
        self.process = subprocess.Popen(
            command, env=environment(**variables), stdout=self._log, stderr=self._log
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            family = psutil.Process(self.process.pid).children(recursive=True)
            for process in [self.process, *family]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()
        print(self.log)
        self._log.close()

    @property
    def log(self):
        self._log.seek(0)
        return self._log.read()

    def send(self, port, path, body=None, key=None):
        connection = HTTPConnection(self.host, port, timeout=300)
        headers = {"connection": "close"} | ({"authorization": f"Bearer {key}"} if key else {})
        data = None if body is None else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection.getresponse()

    def call(self, port, path, body=None, key=None):
        with self.send(port, path, body, key) as response:
            return response.status, json.load(response)


class Pod(Container):
    """Does a kubelet's part: references, $(NAME), and probes."""

    def __init__(self, name, template, objects, hosts):
        self.spec = charts.container(template)
        command, variables = resolve(name, template, objects, hosts)
        super().__init__(command, variables, hosts[name])

    def passes(self, probe):
        assert self.process.poll() is None, self.log
        get = self.spec[probe]["httpGet"]
        [port] = (
            port["containerPort"] for port in self.spec["ports"] if port["name"] == get["port"]
        )
        with suppress(ConnectionError):
            return self.call(port, get["path"])[0] == 200
        return False


def secret(objects, name, key):
    return base64.b64decode(objects["Secret", name]["data"][key]).decode()


def resolve(name, template, objects, hosts):
    """A pod's command and variables. A Service's name stands for its pod's address."""
    spec, first = charts.container(template), name.removesuffix("-worker")
    # LeaderWorkerSet adds these to the pods of a node that spans several.
    variables = {"LWS_WORKER_INDEX": str(int(name != first)), "LWS_LEADER_ADDRESS": hosts[first]}
    leader = "metadata.annotations['leaderworkerset.sigs.k8s.io/leader-name']"
    fields = {
        "status.podIP": hosts[name],
        "metadata.name": name,
        leader: first,
    }

    def expand(text):
        return re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], text)

    for variable in spec["env"]:
        match variable:
            case {"value": text}:
                value = re.sub(r"(?<=@)[\w-]+", lambda found: hosts[found[0]], expand(text))
            case {"valueFrom": {"fieldRef": field}}:
                value = fields[field["fieldPath"]]
            case {"valueFrom": {"secretKeyRef": reference}}:
                value = secret(objects, **reference)
        variables[variable["name"]] = value
    return [*spec.get("command", BATON), *map(expand, spec["args"])], variables


class Release(ExitStack):
    """One pod of each template. It is entered once all are ready."""

    def __init__(self, objects):
        super().__init__()
        self.objects, self.pods = objects, {}
        self._templates = charts.pods(objects)
        self._hosts = {name: address(index) for index, name in enumerate(self._templates)}

    def __enter__(self):
        try:
            self.start(*self._templates)
        except BaseException:
            self.close()
            raise
        return self

    def start(self, *names):
        for name in names:
            pod = self.enter_context(Pod(name, self._templates[name], self.objects, self._hosts))
            if "startupProbe" in pod.spec:  # Redis has none, and no router is ready without it
                self.pods[name] = pod
        eventually(lambda: self.all_pass("startupProbe", "readinessProbe"), timeout_s=300)

    def all_pass(self, *probes):
        return all(pod.passes(probe) for pod in self.pods.values() for probe in probes)

    @property
    def keys(self):
        return [secret(self.objects, "baton", name) for name in ("api-key", "admin-key")]
