"""A laptop, and a login node with a real sshd that it knows as `cluster`. They share no home.

The laptop's is a tmpfs in a mount namespace of its own. The login node is a test cluster's head,
or else a host with no scheduler. Its start-up files are noisy, and only a login shell has a PATH.
"""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from tests.support import eventually, require

HERE, BIN = Path(__file__).parent, Path(sys.executable).parent
NOISE = "echo 'Welcome! Your quota is 93% full.'; echo 'Maintenance on Friday.' >&2\n"


@dataclass
class Laptop:
    folder: Path
    holder: int  # the process that keeps its mount namespace

    @property
    def home_there(self):
        return self.folder / "cluster"

    @property
    def home(self):
        """As the laptop names it. To everyone else, that folder is empty."""
        return self.folder / "laptop"

    @property
    def project(self):
        """The laptop's working folder, as the test reaches it."""
        return self.reach(self.home / "my project")

    @property
    def project_there(self):
        [folder] = (self.home_there / "hpcdl-projects").glob("[!.]*")
        return folder

    @property
    def authentications(self):
        return (self.folder / "sshd.log").read_text().count("Accepted publickey")

    def reach(self, path):
        return Path(f"/proc/{self.holder}/root{path}")

    def write(self, files):
        for name, content in files.items():
            (self.project / name).parent.mkdir(parents=True, exist_ok=True)
            (self.project / name).write_bytes(os.fsencode(content))

    def words(self, *command, cwd=".", env=None):
        here = os.path.normpath(self.home / "my project" / cwd)
        variables = {"HOME": self.home, "PWD": here, "PATH": f"{BIN}:/usr/bin", "LANG": "C.UTF-8"}
        variables |= {"PYTHONPATH": HERE / "not_linux", **(env or {})}
        settings = [f"{name}={text}" for name, text in variables.items()]
        inside = ["nsenter", "-m", "-t", self.holder, "env", "-i", "-C", here]
        return list(map(str, [*inside, *settings, *command]))

    def run(self, *command, status=0, input="", **how):
        done = subprocess.run(
            self.words(*command, **how),
            capture_output=True,
            input=input,
            errors="surrogateescape",
            start_new_session=True,
        )
        assert status in (None, done.returncode), f"{done.returncode}\n{done.stdout}{done.stderr}"
        return done

    def hpcdl(self, *arguments, **how):
        return self.run("hpcdl", "--remote", "cluster", *arguments, **how)

    def json(self, command, *arguments, **how):
        return json.loads(self.hpcdl(command, "--json", *arguments, **how).stdout)

    @contextmanager
    def starting(self, *arguments, **how):
        words = self.words("hpcdl", "--remote", "cluster", *arguments, **how)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with subprocess.Popen(words, text=True, start_new_session=True, **streams) as process:
            try:
                yield process
            finally:
                process.kill()

    def add_to_profile(self, text):
        with (self.home_there / ".bash_profile").open("a") as file:
            file.write(f"{text}\n")

    def cut(self, *, stay_down=False):
        if stay_down:
            (self.folder / "down").touch()
        os.kill(int((self.folder / "relay.pid").read_text()), signal.SIGKILL)

    def cut_after(self, size):
        (self.folder / "cut-after").write_text(str(size))

    def mend(self):
        (self.folder / "down").unlink()

    def processes_there(self, text):
        found = psutil.Process(int((self.folder / "sshd.pid").read_text())).children(recursive=True)
        lines = {
            one: one.as_dict(["cmdline"])["cmdline"] or [] for one in found if one.is_running()
        }
        return [one for one, line in lines.items() if text in " ".join(line)]


@contextmanager
def laptop_and_login_node(cluster=None, *, shell="/bin/bash"):
    require(os.geteuid() == 0, "a test laptop needs root")
    require(os.path.exists("/usr/sbin/sshd"), "openssh-server is not installed")
    require(os.path.exists(shell), f"{shell} is not installed (see .ci/run)")
    with ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="laptop-", dir="/tmp"))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        subprocess.run(["ssh-keygen", "-qted25519", "-N", "", "-f", folder / "key"], check=True)
        network = _start_login_node(stack, folder, cluster, shell)
        mounts = "mount -t tmpfs none laptop; mount --bind laptop.passwd /etc/passwd"
        _make_home(folder, "laptop", "/bin/bash")
        script = f"{mounts}; mkdir 'laptop/my project' laptop/.ssh; : >ready; exec sleep infinity"
        holder = _start(stack, ["unshare", "--mount", "sh", "-ec", script], folder)
        eventually((folder / "ready").exists)
        laptop = Laptop(folder, holder.pid)
        relay = ["nsenter", "-n", "-t", network, sys.executable, "-IS", HERE / "relay.py", folder]
        laptop.reach(laptop.home / ".ssh/config").write_text(
            f"Host cluster\n  HostName head\n  ProxyCommand {shlex.join(map(str, relay))}\n"
            f"  IdentityFile {folder}/key\n"
            "  RemoteCommand tmux\n  RequestTTY force\n"  # for the user's own logins
        )
        known = f"head {(folder / 'key.pub').read_text()}"
        laptop.reach(laptop.home / ".ssh/known_hosts").write_text(known)
        yield laptop


def _start_login_node(stack, folder, cluster, shell):
    """Returns a process in its network."""
    home = _make_home(folder, "cluster", shell)
    settings = (cluster.folder / "etc/env").read_text() if cluster else "export HPCDL_SITE=local\n"
    clients = f"{cluster.folder}/bin:" if cluster else ""
    settings += f"export PATH={home}/bin:{clients}{BIN}:/usr/bin OMP_WAIT_POLICY=PASSIVE\n"
    (home / ".bashrc").write_text(NOISE)
    (home / ".bash_profile").write_text(f"{NOISE}{settings}")
    (home / "bin").mkdir()
    shutil.copy(folder / "key", folder / "host_key")
    (folder / "sshd_config").write_text(
        f"HostKey {folder}/host_key\nAuthorizedKeysFile {folder}/key.pub\nStrictModes no\n"
        "PidFile none\nListenAddress 127.0.0.1\n"
    )
    os.makedirs("/run/sshd", exist_ok=True)
    script = "mount --bind cluster.passwd /etc/passwd; ip link set lo up; "
    script += f"/usr/sbin/sshd -D -f {folder}/sshd_config -E {folder}/sshd.log & wait"
    place = [cluster.folder / "bin/on", "head", "unshare"] if cluster else ["unshare", "--net"]
    words = [*place, "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-ec", script]
    started = _start(stack, words, folder)
    log = folder / "sshd.log"
    eventually(lambda: log.exists() and "Server listening" in log.read_text())
    (folder / "sshd.pid").write_text(str(started.pid))
    return psutil.Process(started.pid).children(recursive=True)[-1].pid


def _make_home(folder, name, shell):
    others = [line for line in Path("/etc/passwd").read_text().splitlines() if line[:5] != "root:"]
    lines = [f"root:x:0:0::{folder / name}:{shell}", *others, ""]
    (folder / f"{name}.passwd").write_text("\n".join(lines))
    (folder / name).mkdir()
    return folder / name


def _start(stack, words, folder):
    def stop():
        for one in [process, *psutil.Process(process.pid).children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                one.kill()
        process.wait()

    environment = {"PATH": "/usr/sbin:/usr/bin"}
    process = subprocess.Popen(words, cwd=folder, env=environment, stdin=subprocess.DEVNULL)
    stack.callback(stop)
    return process


@pytest.fixture
def laptops():
    """`laptops(cluster)`, or `laptops(shell="/bin/tcsh")`."""
    with ExitStack() as stack:
        yield lambda *where, **how: stack.enter_context(laptop_and_login_node(*where, **how))


@pytest.fixture
def laptop(laptops):
    """Its login node has no scheduler, and so runs jobs itself."""
    return laptops()
