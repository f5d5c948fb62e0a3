"""Two machines on this one: network namespaces with their own host names, joined by a veth pair."""

import contextlib
import os
import shutil
import subprocess
import sys
import time

import psutil
import pytest

from tests.support.launching import ROOT

HOSTS, ADDRESSES = ("alpha", "beta"), ("10.0.0.1", "10.0.0.2")


class Process:
    """Its output goes to a file, which can be read while it runs."""

    def __init__(self, command, log, **environment):
        self._log, self._family = log, []
        environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"} | environment
        with log.open("w") as file:
            self.popen = subprocess.Popen(command, cwd=log.parent, env=environment, stdout=file, stderr=file)

    @property
    def output(self):
        return self._log.read_text()

    def ranks(self):
        """An agent's processes, by rank."""
        self._family = psutil.Process(self.popen.pid).children()
        return {int(child.environ()["RANK"]): child for child in self._family}

    def kill(self):
        if self.popen.poll() is None:
            self._family += psutil.Process(self.popen.pid).children(recursive=True)
        self.popen.kill()
        self.popen.wait()
        for child in self._family:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"it did not happen in {seconds} s"
        time.sleep(0.05)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Machines:
    def __init__(self, stack, folder):
        """`stack` ends all that is started."""
        self._stack, self._folder, self._holders = stack, folder, []
        if missing := [tool for tool in ("unshare", "nsenter", "ip", "hostname") if not shutil.which(tool)]:
            pytest.skip(f"needs {', '.join(missing)}")
        probe = "unshare -rnu ip link add name one type veth peer name other"
        if refusal := subprocess.run(probe.split(), capture_output=True, text=True).stderr:
            pytest.skip(f"cannot make network namespaces: {refusal.strip()}")
        self._hold(["unshare", "-rnu"], HOSTS[0])
        self._hold([*self._enter(0), "unshare", "-nu"], HOSTS[1])
        self._run(0, f"ip link add name wire type veth peer name wire netns {self._holders[1].pid}")
        for machine, address in enumerate(ADDRESSES):
            for command in (f"ip address add {address}/24 dev wire", "ip link set wire up", "ip link set lo up"):
                self._run(machine, command)

    def torchrun(self, words, ranks=1, rendezvous="static"):
        """An agent on each machine, with `ranks` ranks. The first has the store."""
        agents = []
        for machine, address in enumerate(ADDRESSES):
            meeting = {
                "static": f"--node-rank {machine} --master-addr {ADDRESSES[0]} --master-port 29500",
                "c10d": f"--rdzv-backend c10d --rdzv-endpoint {ADDRESSES[0]}:29400 --rdzv-conf is_host={1 - machine}",
            }[rendezvous]
            options = f"-m torch.distributed.run --nnodes 2 --nproc-per-node {ranks} --local-addr {address} {meeting}"
            command = [*self._enter(machine), sys.executable, *options.split(), *words]
            agents.append(Process(command, self._folder / f"{HOSTS[machine]}.log", GLOO_SOCKET_IFNAME="wire"))
            self._stack.callback(agents[-1].kill)
        return agents

    def cut(self):
        self._run(1, "ip link set wire down")

    def _hold(self, unshare, host):
        """The namespaces last until this process's input is closed."""
        command = [*unshare, "sh", "-c", f"hostname {host} && echo ready && exec cat"]
        holder = self._stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert holder.stdout.readline() == b"ready\n"
        self._holders.append(holder)

    def _enter(self, machine):
        return f"nsenter --target {self._holders[machine].pid} --user --net --uts --preserve-credentials".split()

    def _run(self, machine, command):
        subprocess.run([*self._enter(machine), *command.split()], check=True)
