"""Hosts in network namespaces of their own, which go with the processes that hold them.

Clients run in a hub. Each host has one link to it for clients, and another to a bridge there, over
which the hosts reach each other. So their peer addresses differ from those in their links.
"""

import contextlib
import shutil
import subprocess


def available():
    programs = all(map(shutil.which, ["ip", "nsenter", "unshare"]))
    probe = ["unshare", "-Urn", "ip", "link", "add", "type", "veth"]
    return programs and subprocess.run(probe, capture_output=True).returncode == 0


class Namespace:
    def __init__(self, stack, unshare):
        pipe = subprocess.PIPE
        holder = subprocess.Popen([*unshare, "sh", "-c", "echo; exec cat"], stdin=pipe, stdout=pipe)
        stack.enter_context(holder).stdout.readline()
        self.pid = holder.pid
        self.enter = [
            "nsenter",
            f"--target={self.pid}",
            "--user",
            "--net",
            "--preserve-credentials",
        ]
        self.ip("link set lo up")

    def ip(self, *commands):
        script = "\n".join(commands)
        subprocess.run([*self.enter, "ip", "-batch", "-"], input=script, text=True, check=True)


class Network(contextlib.ExitStack):
    PEERS = "10.2.0.0/24"

    def __init__(self, hosts):
        super().__init__()
        self.hub = Namespace(self, ["unshare", "-Urn"])
        self.hub.ip("link add peers type bridge", "link set peers up")
        self.hosts = [Namespace(self, [*self.hub.enter, "unshare", "-n"]) for _ in range(hosts)]
        for i, host in enumerate(self.hosts):
            self.hub.ip(
                f"link add client{i} type veth peer name clients netns {host.pid}",
                f"link add peer{i} type veth peer name peers netns {host.pid}",
                f"address add 10.1.{i}.1/24 dev client{i}",
                f"link set client{i} up",
                f"link set peer{i} master peers up",
            )
            host.ip(
                f"address add {self.client_address(i)}/24 dev clients",
                f"address add {self.peer_address(i)}/24 dev peers",
                "link set clients up",
                "link set peers up",
            )

    def client_address(self, host):
        return f"10.1.{host}.2"

    def peer_address(self, host):
        return f"10.2.0.{host + 1}"

    def set_cut(self, host, cut):
        """Its packets to and from the other hosts vanish. Its clients still reach it."""
        self.hub.ip(f"link set peer{host} {'nomaster' if cut else 'master peers'}")
