"""The kit's supervisor outlives whatever its items do."""

import os
import sys

import pytest

from kit.run import Runner, failures

PARTS = """
import json, os, sys, time
part, device, log, *names = sys.argv[1:]
if part == "broken":
    sys.exit("no torch")
with open(log, "a", buffering=1) as file:
    for name in names:
        print(json.dumps({"name": name, "status": "running"}), file=file)
        if name == "dies":
            print("a driver's last words", flush=True)
            os._exit(9)
        if name == "hangs":
            time.sleep(600)
        print(json.dumps({"name": name, "status": "ok"}), file=file)
"""


@pytest.fixture
def runner(tmp_path):
    return Runner([sys.executable, "-S", "-c", PARTS], dict(os.environ), tmp_path)


def statuses(records):
    return [record["status"] for record in records.values()]


def test_a_crash_costs_one_item(runner):
    records = runner.run("cases", "cuda", ["a", "dies", "b"], 300)
    assert statuses(records) == ["ok", "crash", "ok"] and "last words" in records["dies"]["note"]


def test_a_part_that_cannot_start_is_not_started_again(runner):
    records = runner.run("broken", "cuda", ["a", "b"], 300)
    assert statuses(records) == ["crash", "crash"] and "no torch" in records["b"]["note"]


def test_a_hang_ends_with_the_parts_time(runner):
    assert statuses(runner.run("cases", "cuda", ["hangs", "b"], 0.5)) == ["out of time"] * 2


def test_a_missing_device_fails_only_if_all_are_missing():
    missing = {"vulkan": {"device": {"device": {"status": "unavailable"}}}}
    cases = {"cuda": {"cases": {"a": {"status": "ok"}, "b": {"status": "out of time"}}}}
    assert failures({"machine": {"status": "ok"}, "devices": missing}) == ["no device ran"]
    assert failures({"machine": {"status": "ok"}, "devices": missing | cases}) == ["cases on cuda: b: out of time"]
