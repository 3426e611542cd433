"""The connection, the two shells, and what the cluster's hpcdl must be."""

import json
import os
import pty
import select
import signal
import subprocess
import urllib.request
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcdl.remote.call import shell_line
from tests.clusters.laptop import BIN, NOISE
from tests.jobs.helpers import AWKWARD
from tests.support import eventually, require

JOB = ["submit", "--engine", "torch"]
FOR_EVER = [*JOB, "--name", "long", "--", "sh", "-c", "echo began; sleep 600"]


@pytest.mark.parametrize("shell", ["/bin/bash", "/bin/dash", "/bin/tcsh"])
@settings(max_examples=15)
@given(st.lists(st.sampled_from([*AWKWARD, "!!", "\\c", "\\", "%s", "-v"]) | st.text(), max_size=6))
def test_words_stay_words_whichever_shell_reads_the_line(shell, words):
    require(os.path.exists(shell), f"{shell} is not installed (see .ci/run)")
    words = ["first", *(word.replace("\0", "") for word in words), "\udcff"]
    line = shell_line('printf "%s\\0" "$@"', words)
    printed = subprocess.run([shell, "-fc", line], capture_output=True, check=True).stdout
    assert os.fsdecode(printed).split("\0")[:-1] == words


@pytest.mark.parametrize("shell", ["/bin/bash", "/bin/tcsh"])
def test_a_job_has_its_words_and_the_login_environment_but_not_the_laptops(laptops, shell):
    laptop = laptops(shell=shell)
    laptop.add_to_profile("export FROM_PROFILE='a b'; umask 027")
    (laptop.home_there / ".cshrc").write_text("echo Welcome\n")
    (laptop.home_there / ".login").write_text(
        f"setenv PATH {BIN}:/usr/bin\nsetenv HPCDL_SITE local\n"
        "setenv FROM_PROFILE 'a b'\numask 027\n"
    )
    script = (
        "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ), os.umask(0)]))"
    )
    words = [*AWKWARD, "wow!", "--remote", "--debug"]
    laptop.hpcdl(*JOB, "--wait", "--", "python", "-c", script, *words, env={"LAPTOP_KEY": "k"})
    done = laptop.hpcdl("logs", "--rank", 0)
    given, environment, umask = json.loads(done.stdout)
    assert (given, environment["FROM_PROFILE"], umask) == (words, "a b", 0o27)
    assert "LAPTOP_KEY" not in environment and "not_linux" not in str(environment)
    assert done.stderr.startswith("The newest run here") and done.stderr.count("\n") == 1
    assert repr(AWKWARD[2]) in laptop.hpcdl("why", AWKWARD[2], status=2).stderr
    assert not list(laptop.folder.rglob("pwned"))


def test_module_comes_from_the_profile_which_polling_reads_once(laptop):
    modules, reads = laptop.home_there / "modules", laptop.home_there / "reads"
    modules.mkdir()
    (modules / "course").write_text("#%Module\nsetenv COURSE loaded\n")
    require(os.path.exists("/etc/profile.d/modules.sh"), "environment-modules is not installed")
    laptop.add_to_profile(f"module use {modules}; echo >>{reads}")
    assert (
        "missing"
        in laptop.run(
            "ssh", "-ToRemoteCommand=none", "cluster", "type module || echo missing"
        ).stdout
    )
    laptop.hpcdl(*JOB, "--module", "course", "--wait", "--", "printenv", "COURSE")
    assert "loaded" in laptop.hpcdl("logs").stdout
    laptop.hpcdl("status")
    assert reads.read_text() == "\n"
    assert "Closed" in laptop.hpcdl("disconnect").stderr
    laptop.hpcdl("status")
    assert reads.read_text() == "\n\n"


def test_a_profile_that_starts_another_shell_or_a_daemon_is_still_read(laptop):
    laptop.add_to_profile("sleep 600 &\ncd /\n[[ $- == *i* ]] && exec dash")
    assert laptop.json("status") == []
    (laptop.home_there / ".bashrc").write_text(f"{NOISE}exit 0\n")
    assert "ends before it runs a command" in laptop.hpcdl("status", status=1).stderr


def in_terminal(words, replies):
    """Types each reply at its prompt. Returns the exit code and all that was shown."""
    master, slave = pty.openpty()
    shown, streams = b"", dict.fromkeys(("stdin", "stdout", "stderr"), slave)
    with subprocess.Popen(["setsid", "--ctty", "--wait", *words], **streams) as process:
        while process.poll() is None or select.select([master], [], [], 0)[0]:
            if select.select([master], [], [], 0.1)[0]:
                shown += os.read(master, 4096)
            for prompt in [prompt for prompt in replies if prompt.encode() in shown]:
                os.write(master, replies.pop(prompt).encode())
    os.close(master)
    os.close(slave)
    return process.returncode, shown.decode()


def test_only_a_terminal_is_asked_for_a_secret_and_only_once(laptop):
    subprocess.run(["ssh-keygen", "-qpN", "sesame", "-f", laptop.folder / "key"], check=True)
    asked = laptop.folder / "asked"
    (asker := laptop.folder / "askpass").write_text(f"#!/bin/sh\ntouch {asked}; echo sesame\n")
    asker.chmod(0o755)
    refused = laptop.hpcdl("status", status=255, env={"SSH_ASKPASS": asker, "DISPLAY": ":99"})
    assert "asks for no password or code" in refused.stderr and not asked.exists()
    command = laptop.words("hpcdl", "--remote", "cluster", "status")
    status, shown = in_terminal(command, {"passphrase": "sesame\n"})
    assert status == 0 and "no runs yet" in shown
    assert laptop.json("status") == [] and laptop.authentications == 1


def test_commands_that_start_together_share_one_authentication(laptop):
    laptop.run(
        "sh", "-c", "seq 4 | xargs -P4 -I{} hpcdl status --json", env={"HPCDL_REMOTE": "cluster"}
    )
    assert laptop.authentications == 1


def test_the_users_own_shared_connection_is_used(laptop):
    with laptop.reach(laptop.home / ".ssh/config").open("a") as config:
        config.write("  ControlMaster auto\n  ControlPath ~/.ssh/%C\n  ControlPersist 5m\n")
    laptop.run("ssh", "-ToRemoteCommand=none", "cluster", "true")
    assert laptop.json("status") == [] and laptop.authentications == 1


def test_a_jump_host_is_used_and_outlives_ctrl_c(laptop):
    with laptop.reach(laptop.home / ".ssh/config").open("a") as config:
        config.write("Host inner\n  HostName 127.0.0.1\n  HostKeyAlias head\n  ProxyJump cluster\n")
        config.write(f"  IdentityFile {laptop.folder}/key\n")
    laptop.hpcdl(*FOR_EVER)
    follow = laptop.words("hpcdl", "--remote", "inner", "logs", "-f")
    assert in_terminal(follow, {"began": "\x03"})[0] == 130
    laptop.run("hpcdl", "cancel", "long", "--remote=inner")
    assert laptop.authentications == 1 + 2


def test_a_live_job_is_looked_into_and_only_shell_takes_stdin(laptop):
    laptop.hpcdl(*JOB, "--", "python", "-uc", "import time; print('began'); time.sleep(600)")
    eventually(lambda: "began" in laptop.hpcdl("logs").stdout)
    assert laptop.json("stacks")["groups"][0]["ranks"] == [0]
    assert "elapsed_seconds" in laptop.json("usage")
    loop = "while read word; do hpcdl --remote cluster status >&2; echo $word; done"
    assert laptop.run("sh", "-c", loop, input="a\nb\n").stdout == "a\nb\n"
    piped = laptop.hpcdl(
        "shell", "python", "--", "sh", "-c", "cat; exit 255", input="c", status=255
    )
    assert (piped.stdout, piped.stderr) == ("c", "")
    typed = {"Friday": "test -t 0 && echo rank $RANK of $((2 + 2)); exit 7\n"}
    status, shown = in_terminal(
        laptop.words("hpcdl", "--remote", "cluster", "shell", "python"), typed
    )
    assert status == 7 and "rank 0 of 4" in shown and "\x1e" not in shown


@pytest.mark.parametrize(("ending", "status"), [("Ctrl-C", 130), ("kill", -9), ("cut", 255)])
def test_following_ends_there_when_it_ends_here_and_the_job_goes_on(laptop, ending, status):
    laptop.hpcdl(*FOR_EVER)
    with laptop.starting("logs", "-f") as following:
        assert any("began" in line for line in following.stdout)
        if ending == "cut":
            laptop.cut()
        else:
            following.send_signal(signal.SIGINT if ending == "Ctrl-C" else signal.SIGKILL)
        assert following.wait() == status
        assert ("was cut" in following.stderr.read()) == (ending == "cut")
    eventually(lambda: not laptop.processes_there("--remote-call"))
    assert laptop.json("status", "long")["state"] == "running"


def test_the_dashboard_has_a_local_address_until_it_is_stopped(laptop):
    laptop.hpcdl(*JOB, "--name", "shown", "--wait", "--", "true")
    browser = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with laptop.starting("dashboard", "--port", 0) as dashboard:
        address = dashboard.stdout.readline().strip()
        with browser.open(address.replace("/?", "/api/runs?"), timeout=120) as reply:
            assert b"shown" in reply.read()
        port = address.split(":")[2].partition("/")[0]
        assert "cannot be used" in laptop.hpcdl("dashboard", "--port", port, status=2).stderr
        dashboard.terminate()
        assert dashboard.wait() == 130
    with pytest.raises(OSError, match="refused"):
        browser.open(address, timeout=120)
    eventually(lambda: not laptop.processes_there("--remote-call"))


def test_a_projects_host_is_announced_and_only_job_commands_go_there(laptop):
    laptop.write({"hpcdl.yaml": "\ufeffremote: cluster\r\nengine: torch\r\n", "src/a.py": ""})
    laptop.run("hpcdl", "init", "../tutorial")
    laptop.run("hpcdl", "status", "--help")
    assert laptop.run("hpcdl", "status", env={"HPCDL_REMOTE": ""}).stderr.startswith("There are no")
    assert laptop.authentications == 0
    inner = ["sh", "-c", "hpcdl status --json"]  # the job has the file too
    done = laptop.run("hpcdl", "submit", "--wait", "--", *inner, cwd="src")
    assert done.stderr.startswith(
        "On cluster, as ../hpcdl.yaml says.\nFrom ../hpcdl.yaml: --engine"
    )
    assert '"running"' in laptop.run("hpcdl", "logs", cwd="src").stdout
    laptop.write({"hpcdl.yaml": "remote: -oProxyCommand=touch${IFS}pwned\n"})
    assert "hpcdl.yaml:1: remote cannot be" in laptop.run("hpcdl", "status", status=2).stderr
    assert laptop.authentications == 1


OTHER_VERSION = f"""#!{BIN}/python
import hpcdl.base.version, hpcdl.__main__
hpcdl.base.version.__version__ = "9.9"
hpcdl.__main__.main()
"""
RELEASED = "#!/bin/sh\necho 'Error: No such option: --remote-call' >&2; exit 2\n"


def test_an_hpcdl_that_does_not_match_is_named_with_the_command_that_mends_it(laptop):
    program = Path(laptop.home_there, "bin/hpcdl")
    for text, words in {
        OTHER_VERSION: "cluster has 9.9, which does not match",
        RELEASED: "bin/hpcdl, is too old for --remote",
        "#!/gone/python\n": "bin/hpcdl, does not start",
    }.items():
        program.write_text(text)
        program.chmod(0o755)
        message = laptop.hpcdl("status", status=2).stderr
        assert words in message and message.endswith("  hpcdl --remote cluster setup core\n")
