"""Any variable or argument may be a secret."""

import os
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcdl import api
from hpcdl.base import files, secrets
from hpcdl.base.errors import HpcdlError, InputError
from hpcdl.dashboard.page import offline_page
from hpcdl.launch.starters.spark_application import Application
from hpcdl.queueing.training import _credentials
from hpcdl.runs.directory import RunDir
from hpcdl.runs.record import read_job
from hpcdl.runs.request import parse_assignments
from tests.jobs.helpers import ECHO, echoed
from tests.support import HPCDL, ROOT, eventually, hpcdl

SECRET = "s3cr3t"
ENV = {"plain": f"{SECRET}-value", "URI": f"postgresql://me:{SECRET}@db.invalid/runs"}
ENV_FLAGS = [word for name, value in ENV.items() for word in ("--env", f"{name}={value}")]
URL = f"https://me:{SECRET}@example.invalid/a"


@pytest.fixture(autouse=True)
def generous_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def exposed(folder="."):
    shared = (path for path in Path(folder).rglob("*") if path.stat().st_mode & 0o077)
    return [str(path) for path in shared if path.is_file() and SECRET.encode() in path.read_bytes()]


def test_a_resumed_run_has_its_secrets_and_nothing_shows_them():
    Path("a.sh").write_text(f'{" ".join(ECHO)} "$@"; chmod 600 run/rank*; [ $HPCDL_ATTEMPT = 2 ]')
    command = ["bash", "a.sh", "--token", f"{SECRET}-argument"]
    done = [hpcdl("submit", "--run-dir", "run", *ENV_FLAGS, "--wait", "--", *command, status=1)]
    done += [hpcdl("resume", "run", "--wait"), hpcdl("status", "run", "--json")]
    [rank] = echoed()
    assert rank["arguments"] == command[2:]
    assert ENV.items() <= rank["environment"].items()
    done += [hpcdl("report", "run", "--output", name) for name in ("report.html", "all.csv")]
    assert "bash a.sh ..." in Path("report.html").read_text()
    assert exposed() == []
    assert SECRET not in "".join(one.stdout + one.stderr for one in done)
    assert SECRET not in Path("run/job.sh").read_text()  # a scheduler may show it to anyone


def test_what_a_failing_job_repeats_stays_in_its_logs():
    Path("a.sh").write_text('echo "error: unrecognized arguments: $* $plain" >&2; exit 2')
    command = ["bash", "a.sh", f"--token={SECRET}-argument", "data/missing.csv"]
    hpcdl("run", "--run-dir", "run", *ENV_FLAGS, "--", *command, status=1)
    assert "arguments: --token=*** data/missing.csv ***" in str(api.why("run"))
    assert SECRET not in offline_page([RunDir(Path("run").absolute())])
    assert sorted(exposed()) == ["run/logs/job.log", "run/logs/rank0.log"]


def test_one_submission_s_variables_do_not_reach_the_next():
    request = api.Request(command=ECHO, env={"HF_TOKEN": SECRET})
    api.dry_run(request)
    with _credentials(request):
        assert os.environ["HF_TOKEN"] == SECRET
    jobs = [api.submit(request), api.submit(api.Request(command=ECHO))]
    seen = [echoed(api.wait(job).run.path)[0]["environment"].get("HF_TOKEN") for job in jobs]
    assert seen == [SECRET, None]


def test_a_user_s_template_puts_none_on_hpcdl_s_command_lines():
    Path("a.sh").write_text('echo "$plain $1" >seen; until [ -e done ]; do sleep 0.05; done')
    template = ["--template", ROOT / "tests/released/copied_template.j2"]
    hpcdl("submit", "--run-dir", "run", *template, *ENV_FLAGS, "--", "bash", "a.sh", SECRET)
    try:
        eventually(lambda: Path("seen").exists() and Path("seen").read_text())
        script = psutil.Process(int(api.status("run").job_id))
        lines = [one.cmdline() for one in script.children(recursive=True) if one.name() != "sleep"]
    finally:
        Path("done").touch()
    assert Path("seen").read_text() == f"{ENV['plain']} {SECRET}\n"
    assert {line[1] for line in lines if SECRET in " ".join(line)} == {"a.sh"}
    assert api.wait("run").state == "completed"


def test_a_dry_run_s_file_is_private_and_takes_likely_secrets_from_the_shell():
    flags = ["--run-dir", "run", "--env", f"wandb_key={SECRET}", "--env", "A=b", "--dry-run"]
    with open("mine.sh", "w") as script:
        subprocess.run([*HPCDL, "submit", *flags, "--", *ECHO], stdout=script, check=True)
    assert stat.S_IMODE(Path("mine.sh").stat().st_mode) == 0o600
    assert SECRET not in Path("mine.sh").read_text()
    assert subprocess.run(["bash", "mine.sh"]).returncode == 1
    assert "leaves out wandb_key" in Path("run/logs/job.log").read_text()
    subprocess.run(["bash", "mine.sh"], env=os.environ | {"wandb_key": SECRET}, check=True)
    assert read_job(RunDir(Path("run"))).request.env == {"A": "b", "wandb_key": SECRET}
    assert exposed() == ["run/rank0.json"]  # the job's own


def test_a_sweep_s_values_label_its_runs_unless_they_look_secret():
    sweep = ["max_tokens=1,2", f"api_key={SECRET}"]
    request = api.Request(command=["true", "{max_tokens}", "{api_key}"], sweep=sweep, run_dir="s")
    names = [api.wait(job).name for job in api.submit_sweep(request)]
    assert names == ["true max_tokens=1 api_key=***", "true max_tokens=2 api_key=***"]
    assert exposed() == []


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be another user")
def test_another_user_sees_the_run_but_not_its_record():
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o755)
    run = RunDir(folder / "run")
    try:
        hpcdl("run", "--run-dir", run.path, "--name", "mine", "--", "true", SECRET)
        own = offline_page([run]).count("true ...")
        os.seteuid(65534)
        status, page = api.status(run), offline_page([run])
        with pytest.raises(HpcdlError, match="Permission denied"):
            read_job(run)
    finally:
        os.seteuid(0)
        shutil.rmtree(folder)
    assert (status.name, status.state) == ("mine", "completed")
    assert page.count("true ...") == own == 1


def test_a_private_file_is_private_while_it_is_written():
    with files.replacing(Path("a"), private=True) as aside:
        assert stat.S_IMODE(aside.stat().st_mode) == 0o600


@pytest.mark.parametrize(
    "fields",
    [
        *({name: URL} for name in ("name", "weights", "archive", "queue", "mem", "run_dir")),
        *({name: [f"a={URL}"]} for name in ("sweep", "directives", "stage", "after", "exclude")),
        {"command": [f"TOKEN={SECRET}", "true"], "modules": ["a"]},
        {"command": [f"./train --token {SECRET}"], "modules": ["a"]},
        {"env": {f"{SECRET}+": ""}},
        {"sweep": [f"token={SECRET}"] * 2},
    ],
)
def test_a_refusal_does_not_repeat_it(fields, capsys):
    with pytest.raises(InputError) as error:
        api.dry_run(api.Request(**{"command": ["true"], **fields}))
    assert SECRET not in repr(error.value) + capsys.readouterr().err


def test_a_value_given_without_its_name_is_not_repeated():
    with pytest.raises(InputError, match=r"^--env number 2 has no value\. Write NAME=VALUE\.$"):
        parse_assignments(["A=b", SECRET])


def test_spark_s_settings_stay_off_its_command_line():
    conf = [f"spark.executorEnv.plain={SECRET}", "spark.driver.memory=1g", "spark.a.secret.key=b"]
    spark = Application(master="yarn", name="a", num_executors=1, executor_cores=1, conf=conf)
    assert [word for word in conf if word in spark.submit_options()] == ["spark.driver.memory=1g"]
    assert spark.private_settings()["spark.executorEnv.plain"] == SECRET
    assert "spark.a.secret.key=***" in spark.options()


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ([sys.executable, "-u", "a.py", "b"], f"{sys.executable} -u a.py ..."),
        (["python", "-m", "a.b"], "python -m a.b"),
        (["python", "-c", "login('b')"], "python ..."),
        (["env", "A=b", "true"], "env ..."),
        (["a --token b", "c"], "..."),
    ],
)
def test_a_command_is_shown_without_its_arguments(command, shown):
    assert " ".join(secrets.shown_command(command)) == shown
    assert secrets.shown_command(shown.split()) == shown.split()


@given(
    st.sampled_from(["https://me:{}@h/a", "s3://id:{}@b/c", "http://h/a?b=1&sig={}&c=2"]),
    st.from_regex(r"[\w%+=:@.-]{1,20}", fullmatch=True),
)
def test_only_the_password_of_a_url_is_hidden(url, password):
    text = "cannot use {}: see http://h:80/a?b=c and me@h"
    hidden = secrets.without_passwords(text.format(repr(url.format(password))))
    assert hidden == text.format(repr(url.format("***")))
    assert secrets.without_passwords(f"s3://id:a/{password}@b/c") == "s3://id:***@b/c"
