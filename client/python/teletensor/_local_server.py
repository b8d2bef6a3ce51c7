"""A real server on this machine, for trying things and for tests."""

import contextlib
import re
import select
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from teletensor import _C
from teletensor.errors import Error

_START_SECONDS = 130
_FINISH_MS = 2000  # For the verdict on this process's last ops.
_STOP_SECONDS = 15


def _program() -> list[str]:
    package = Path(__file__).parent
    if (package / "bin").exists():
        return [sys.executable, str(package.with_name("_teletensor_command.py"))]
    if program := shutil.which("teletensor"):
        return [program]
    raise Error("the `teletensor` command is not on the PATH; in a checkout, use `./dev run`")


def _setting_names() -> list[str]:
    usage = subprocess.check_output(
        [*_program(), "serve", "--help"], text=True, timeout=_START_SECONDS
    )
    return [flag.replace("-", "_") for flag in re.findall(r"^ +--([\w-]+) [A-Z]", usage, re.M)]


class LocalServer:
    """A `teletensor serve` process. It stops on `close`, or else when this program does."""

    link: str
    pid: int
    state: Path
    """Its temporary state folder, for the operator's commands. Its log is `server.log` there."""

    def __init__(self, flags: list[str]) -> None:
        program = _program()
        self._folder = tempfile.TemporaryDirectory(prefix="teletensor-")
        self.state = Path(self._folder.name)
        log = self.state / "server.log"
        with log.open("wb") as errors:
            self._process = subprocess.Popen(
                [*program, "serve", "--stop-at-end-of-input", f"--state={self.state}", *flags],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,  # Ctrl-C is for the program, not for its server.
            )
        self.pid = self._process.pid
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self.link = self._read_link()
            if not self.link:
                raise Error(f"the server did not start: {log.read_text(errors='replace').strip()}")
            on_failure.pop_all()
        _running.add(self)

    def _read_link(self) -> str:
        output = self._process.stdout
        assert output is not None
        poller = select.poll()
        poller.register(output)
        return output.readline().decode().strip() if poller.poll(_START_SECONDS * 1000) else ""

    def close(self) -> None:
        """Stops the server, which ends its sessions."""
        if self in _running and (port := re.search(r":(\d+)#", self.link)):
            failures = _C.finish_sessions(int(port[1]), _FINISH_MS)
            print(failures.decode(errors="replace"), end="", file=sys.stderr)
        _running.discard(self)
        self._process.terminate()
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
        with self._process:  # Closes the pipes, and waits.
            self._folder.cleanup()

    def __enter__(self) -> "LocalServer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


# So that `connect(local_server().link)` doesn't lose its server to the garbage collector.
_running: set[LocalServer] = set()


def local_server(devices: int | str = 1, **config: str | int) -> LocalServer:
    """Starts a server on a free loopback port. Use it in a `with`, or call `close`.

    `devices` is a number of CPU devices, or a list such as "cuda:0,1". `config` takes the other
    flags of `teletensor serve`, as in `memory="2GiB"`. Without `peers` or `config`, its peers are
    this machine's loopback.
    """
    for name in ("memory", "host_memory", "cache", "store"):
        if isinstance(config.get(name), int):
            config[name] = f"{config[name]}B"
    settings = {
        "listen": "127.0.0.1:0",
        **({} if "config" in config else {"peers": "127.0.0.0/8,::1"}),
        "devices": f"cpu:{devices}" if isinstance(devices, int) else devices,
        **config,
    }
    flags = [(f"--{name.replace('_', '-')}", str(value)) for name, value in settings.items()]
    try:
        return LocalServer([word for flag in flags for word in flag])
    except Error:
        known = _setting_names()
        for name in config.keys() - known:
            message = f"local_server has no setting '{name}'; it has {', '.join(known)}"
            raise TypeError(message) from None
        raise
