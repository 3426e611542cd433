"""Which tests are slow, and how `make test` spreads them over its workers."""

import re

import pytest

from tests.clusters.fixtures import DAEMONS

SLOW_MARKS = {*DAEMONS, "clocked", "horovod"}
SLOW_FIXTURES = {*DAEMONS, "cluster", "fake", "lab", "laptops", "spark", "browser", "core", "wheel"}
# Helpers that start ranks of the trainer, each of which must import torch.
SLOW_HELPERS = {"launch", "started", "forked", "tiny_solver"}
# A worker keeps these once it has made them, so each one's tests go to the same worker.
KEPT_FIXTURES = {*DAEMONS, "browser", "core", "wheel"}
# Long variants whose twins CI runs on the other scheduler or engine. `make test-stacks` runs these.
THOROUGH = re.compile(
    r"test_a_link_cut_as_the_scheduler\w+\[sge|test_a_job_is_cancelled_and_resumed\w+\[sge|"
    r"test_resume_queues_one_array\w+\[sge|test_a_trial_that_is_still_going\w+\[sge|"
    r"test_with_synchronised_batch_norm\w+\[horovod|test_several_ranks_equal_one\[3-horovod|"
    r"test_an_unchanged_script_trains\w+\[sge-with_lightning"
)


def fixtures_of(item):
    chosen = item.callspec.params.get("cluster") if hasattr(item, "callspec") else None
    return {*item.fixturenames, chosen}


def is_slow(item):
    return bool(
        SLOW_MARKS.intersection(mark.name for mark in item.iter_markers())
        or SLOW_FIXTURES & fixtures_of(item)
        or SLOW_HELPERS.intersection(item.function.__code__.co_names)
    )


@pytest.hookimpl(tryfirst=True)  # before -m and xdist read the marks
def pytest_collection_modifyitems(config, items):
    for item in items:
        if is_thorough := THOROUGH.match(item.name):
            item.add_marker("thorough")
        if is_thorough or is_slow(item):
            item.add_marker("slow")
        if kept := KEPT_FIXTURES & fixtures_of(item):
            # A second cluster of each kind, so that the others do not queue behind long waits.
            suffix = "-clocked" if item.get_closest_marker("clocked") else ""
            item.add_marker(pytest.mark.xdist_group(min(kept) + suffix))
    if hasattr(config, "workerinput"):
        items.sort(key=starting_order)


def starting_order(item):
    """Groups take longest, and waits need other work to overlap. Quick tests fill in the end."""
    return [not item.get_closest_marker(name) for name in ("xdist_group", "clocked", "slow")]
