"""Real torchrun jobs on loopback. Each launch runs many scenarios, and each test reads one's outcome."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.ranks import two_nodes, two_ranks


def launch(job, folder, nodes):
    """Launch again after each scenario that fails, so that it does not fail those after it."""
    known = None
    while (failed := {each for each in job.SCENARIOS if failures(folder, each)}) != known:
        known, codes = failed, launch_once(job, folder, nodes)
    return SimpleNamespace(folder=folder, ranks=2 * nodes, codes=codes, ended=time.time())


def launch_once(job, folder, nodes):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--nnodes={nodes}"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    on_cpu = dict(os.environ, GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    with (folder / "log").open("a") as log, contextlib.ExitStack() as running:
        agents = []
        for node in range(nodes):
            command = [*torchrun, f"--node-rank={node}", "-m", job.__name__, str(folder)]
            agent = subprocess.Popen(command, cwd=Path(__file__).parents[2], env=on_cpu, stdout=log, stderr=log)
            agents.append(running.enter_context(agent))
            running.callback(agent.terminate)
        return [agent.wait(timeout=500) for agent in agents]


def outcomes(folder, scenario):
    return {path.suffix[1:]: path.read_text() for path in sorted(folder.glob(f"{scenario.__name__}.*"))}


def failures(folder, scenario):
    return [f"rank {rank}: {text}" for rank, text in outcomes(folder, scenario).items() if text]


def assert_passed(job, scenario):
    if failed := failures(job.folder, scenario):
        pytest.fail("\n".join(failed), pytrace=False)
    assert len(outcomes(job.folder, scenario)) == job.ranks, (job.folder / "log").read_text()[-4000:]


@pytest.fixture(scope="module")
def one_node(tmp_path_factory):
    return launch(two_ranks, tmp_path_factory.mktemp("one_node"), nodes=1)


@pytest.fixture(scope="module")
def both_nodes(tmp_path_factory):
    return launch(two_nodes, tmp_path_factory.mktemp("both_nodes"), nodes=2)


@pytest.mark.parametrize("scenario", two_ranks.SCENARIOS)
def test_on_two_ranks(one_node, scenario):
    assert_passed(one_node, scenario)


def test_a_job_ends_cleanly(one_node):
    assert one_node.codes == [0]


@pytest.mark.parametrize("scenario", two_nodes.SCENARIOS)
def test_on_two_nodes(both_nodes, scenario):
    assert_passed(both_nodes, scenario)


def test_a_rank_that_dies_ends_both_nodes_before_any_timeout(both_nodes):
    assert all(both_nodes.codes)
    assert both_nodes.ended - (both_nodes.folder / "died").stat().st_mtime < 50
