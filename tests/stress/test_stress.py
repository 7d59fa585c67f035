"""Runs each stress scenario in a subprocess, so that a crash fails only its own test."""

import subprocess
import sys
from pathlib import Path

import pytest

TREE_SCENARIOS = [
    "reject_cycle",
    "reject_excessive_depth",
    "reject_exponential_node_count",
    "process_million_leaves",
    "map_million_structures",
    "register_and_map_in_threads",
    "mutate_tree_in_callbacks",
]


@pytest.mark.parametrize("scenario", TREE_SCENARIOS)
def test_tree_scenario_succeeds(scenario):
    script = Path(__file__).with_name("stress_trees.py")
    subprocess.run([sys.executable, script, scenario], check=True, timeout=300)


@pytest.mark.parametrize(
    "scenario",
    [
        "append_to_growing_buffers",
        "call_every_buffer_method",
        "close_buffers_during_calls",
        "fork_readers_during_appends",
        "append_classes_to_loaded_buffers",
        "evict_key_orders_and_classes",
    ],
)
def test_thread_scenario_succeeds(scenario):
    script = Path(__file__).with_name("stress_threads.py")
    subprocess.run(
        [sys.executable, "-X", "faulthandler", script, scenario], check=True, timeout=300
    )
