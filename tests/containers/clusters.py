"""Two ways to run the services of docker/compose.cluster.yaml, with the same methods."""

import contextlib
import json
import secrets
import shutil
import signal
import subprocess

import psutil

import network
from harness import ROOT, run_program

FILE = ROOT / "docker/compose.cluster.yaml"
PIPES = {
    "stdin": subprocess.PIPE,
    "stdout": subprocess.PIPE,
    "stderr": subprocess.PIPE,
    "text": True,
}


def has_engine():
    probe = ["docker", "info"]
    return shutil.which("docker") and subprocess.run(probe, capture_output=True).returncode == 0


class Compose(contextlib.ExitStack):
    @staticmethod
    def build():
        words = ["docker-compose", f"--file={FILE}", "build", "server1", "client"]
        subprocess.run(words, check=True)

    def __init__(self):
        super().__init__()
        self.project = f"teletensor-test-{secrets.token_hex(4)}"
        self.compose = ["docker-compose", f"--file={FILE}", f"--project-name={self.project}"]
        self.compose += ["--progress=quiet", "--profile=client"]
        self.callback(run_program, *self.compose, "down", "--volumes", "--remove-orphans", "-t0")

    def run(self, service, *words, variables=None, read_only_volumes=False):
        """A container of its own, for that command."""
        flags = [f"--env={name}={value}" for name, value in (variables or {}).items()]
        if read_only_volumes:
            flags.append(f"--volume={self.project}_state{service[-1]}:/var/lib/teletensor:ro")
        command = [*self.compose, "run", "--rm", "--no-TTY", *flags, service, *words]
        process = self.enter_context(subprocess.Popen(command, **PIPES))
        self.callback(process.kill)
        return process

    def container(self, service):
        return run_program(*self.compose, "ps", "--all", "--quiet", service)

    def start(self, service):
        run_program(*self.compose, "up", "--detach", "--force-recreate", service)

    def is_healthy(self, service):
        field = "--format={{.State.Health.Status}}"
        return run_program("docker", "inspect", field, self.container(service)) == "healthy"

    def terminate(self, service):
        run_program(*self.compose, "kill", "--signal=TERM", service)

    def wait(self, service):
        """Its exit status, and what it has printed."""
        status = int(run_program("docker", "wait", self.container(service)))
        return status, run_program(*self.compose, "logs", service)

    def set_cut(self, service, cut):
        how = ["disconnect"] if cut else ["connect", f"--alias={service}"]
        run_program("docker", "network", *how, f"{self.project}_default", self.container(service))


class Bubblewrap(contextlib.ExitStack):
    """Each service has namespaces of its own. Compose itself reads the file."""

    def __init__(self, images, folder):
        super().__init__()
        self.images, self.folder, self.running = images, folder, {}
        words = ["docker-compose", f"--file={FILE}", "--profile=client", "config", "--format=json"]
        self.services = json.loads(run_program(*words))["services"]
        self.numbers = {name: i for i, name in enumerate(self.services)}
        self.network = self.enter_context(network.Network(hosts=len(self.services)))
        hosts = [f"{self.network.peer_address(i)} {name}" for name, i in self.numbers.items()]
        (folder / "hosts").write_text("\n".join(["127.0.0.1 localhost", *hosts, ""]))

    def image(self, service):
        return self.images[self.services[service]["build"]["target"]]

    def command(self, service, words, variables=None, read_only_volumes=False):
        image, settings = self.image(service), self.services[service]
        uid, gid = image.config["User"].split(":")
        flags = ["--unshare-user", "--uid", uid, "--gid", gid, "--unshare-pid", "--as-pid-1"]
        flags += ["--unshare-uts", "--hostname", service, "--die-with-parent", *image.mounts]
        flags += ["--proc", "/proc", "--dev", "/dev", "--clearenv"]
        flags += ["--ro-bind", self.folder / "hosts", "/etc/hosts"]
        flags += ["--chdir", image.config.get("WorkingDir") or "/"]
        for volume in settings.get("volumes", ()):
            (source := self.folder / volume["source"]).mkdir(exist_ok=True, mode=0o700)
            flags += ["--ro-bind" if read_only_volumes else "--bind", source, volume["target"]]
        merged = dict(each.split("=", 1) for each in image.config["Env"])
        for name, value in (merged | settings.get("environment", {}) | (variables or {})).items():
            flags += ["--setenv", name, value]
        return [*self.network.hosts[self.numbers[service]].enter, "bwrap", *flags, *words]

    def run(self, service, *words, **options):
        config = self.image(service).config
        words = [*(config.get("Entrypoint") or ()), *(words or config["Cmd"])]
        command = self.command(service, words, **options)
        process = self.enter_context(subprocess.Popen(command, **PIPES))
        self.callback(process.kill)
        return process

    def start(self, service):
        self.running[service] = self.run(service)

    def is_healthy(self, service):
        _, *words = self.image(service).config["Healthcheck"]["Test"]
        return subprocess.run(self.command(service, words), capture_output=True).returncode == 0

    def terminate(self, service):
        (first,) = psutil.Process(self.running[service].pid).children()
        first.send_signal(signal.SIGTERM)

    def wait(self, service):
        output = "".join(self.running[service].communicate(timeout=60))
        return self.running[service].returncode, output

    def set_cut(self, service, cut):
        self.network.set_cut(self.numbers[service], cut)
