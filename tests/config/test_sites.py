"""Site profiles, and the YAML and units beneath them."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcdl.base.documents import parse_yaml
from hpcdl.base.errors import InputError
from hpcdl.base.units import format_clock, format_mib, parse_mib, parse_seconds
from hpcdl.sites.files import configured_site, load_site, named_sites, user_config_folder

PROFILE = "scheduler: sge\ntime: 1:30:00\n\ngpus:\n  scope: job  # é\n  cores_per_gpu: 4\n"


def test_the_flag_beats_the_environment_the_project_the_user_and_the_system(monkeypatch):
    monkeypatch.delenv("HPCDL_SITE")
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(Path("system").absolute()))
    folders = [Path("system/hpcdl").absolute(), user_config_folder(), Path(".hpcdl").absolute()]
    Path("below").mkdir()
    monkeypatch.chdir("below")
    for folder in folders:
        folder.mkdir(parents=True)
        (folder / "site.yaml").write_text(PROFILE)
        assert configured_site() == folder / "site.yaml"
    monkeypatch.setenv("HPCDL_SITE", "lsf")
    assert configured_site().stem == "lsf"
    assert configured_site("sharc").stem == "sharc"


def test_every_shipped_profile_loads():
    assert {load_site(path).name for path in named_sites().values()} >= {
        *("sge", "slurm", "lsf", "pbs", "local", "sharc")
    }


@pytest.mark.parametrize(
    "saved",
    [
        PROFILE.replace("\n", "\r\n").encode("utf-8-sig"),
        PROFILE.replace("  ", "\t").replace(": ", ":\t").encode(),
        PROFILE.replace(": ", ":\u00a0").encode(),
        PROFILE.encode("utf-16"),
        PROFILE.encode("cp1252"),
    ],
)
def test_a_profile_reads_alike_however_it_is_saved(saved):
    Path("é").mkdir()
    Path("site.yaml").write_text(PROFILE)
    Path("é/site.yaml").write_bytes(saved)
    site = load_site(Path("é/site.yaml"))
    assert site == load_site(Path("site.yaml"))
    assert (site.time, site.gpus.scope, site.gpus.request) == ("1:30:00", "job", "-l gpu={count}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gpus:\n  scop: job", r"site.yaml:3: unknown key 'gpus.scop'. Did you mean 'scope'"),
        ("gpus:\n  scope: slots", r"site.yaml:3: .* Did you mean 'slot'"),
        ("nodes:\n  cores: many", r"site.yaml:3: nodes.cores: expected"),
        ("gpus:\n  request: -l gpu={n}", r"site.yaml:2: gpus: request cannot use \{n\}"),
        ("time: soon", "not a length of time"),
        ("queue: a\nqueue: b", "site.yaml:3: 'queue' is given twice"),
        ("setup: [a", "site.yaml:2: not valid YAML"),
        ("setup: " + "[" * 5000, "nested"),
        ("setup: &a [*a]", "nested"),
        ("#" * (2 << 20), "over 1 MiB"),
    ],
    ids=range(10),
)
def test_a_bad_profile_is_refused_with_its_line(text, message):
    Path("site.yaml").write_text(f"scheduler: sge\n{text}")
    with pytest.raises(InputError, match=message):
        load_site(Path("site.yaml"))


@given(st.text("a1:-[]{}&*!|>'\"%@#?, \t\n.e<", max_size=30))
def test_any_text_is_yaml_or_one_clear_error(text):
    try:
        assert parse_yaml(text, "file") == parse_yaml(text, "file")
    except InputError as error:
        assert str(error).startswith("file")


@given(st.integers(1, 10**7))
def test_units_round_trip(number):
    assert parse_seconds(format_clock(number), "") == parse_mib(format_mib(number), "") == number


def test_units_as_people_write_them():
    assert {parse_seconds(text, "") for text in ("1:30:00", "90m", "1.5h", "1h 30min")} == {5400}
    assert {parse_mib(text, "") for text in ("1.5G", "1536m", "1.5 GiB", "1.5GB")} == {1536}
    assert parse_yaml("[1e-3, 010x, 1_000, '2']", "") == [0.001, "010x", 1000, "2"]
