"""The addresses on which the processes of a job listen."""

import json
import os
import subprocess
import sys

import psutil
import pytest
import torch.distributed as dist
from ranks import PATIENCE, on_ranks, rank

from snugfit.distributed import gather, run

SETTINGS = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"
ON_LOOPBACK = ["lo", "=lo"]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the interface has another name")

# It makes its own group, as Keras and Lightning do.
SCRIPT = f"""
import json, os, psutil
import torch.distributed as dist

dist.init_process_group("gloo")
if dist.get_rank() == 0:
    launcher = psutil.Process().parent()
    found = [
        [it.laddr.ip for it in process.net_connections() if it.status == psutil.CONN_LISTEN]
        for process in (launcher, *launcher.children(recursive=True))
    ]
    print(json.dumps([found, [os.environ.get(name) for name in {SETTINGS}]]))
dist.barrier()
"""


def listening(changes):
    for name in SETTINGS:
        os.environ.pop(name, None)
    for name, value in changes.items():
        os.environ.pop(name) if value is None else os.environ.update({name: value})
    assert gather(rank()) == [0, 1]
    sockets = psutil.Process().net_connections()
    addresses = [it.laddr.ip for it in sockets if it.status == psutil.CONN_LISTEN]
    return addresses, [os.environ.get(name) for name in SETTINGS]


@pytest.mark.parametrize("changes", [{}, {"LOCAL_WORLD_SIZE": None, "MASTER_ADDR": "localhost"}])
def test_ranks_on_one_machine_listen_only_on_loopback(changes):
    first, second = on_ranks(2, listening, changes)
    assert len(first[0]) > len(second[0])  # rank 0 has the store too
    assert {*first[0], *second[0]} == {"127.0.0.1"}
    assert first[1] == second[1] == ON_LOOPBACK


def on_two_machines():
    """torch's own rendezvous would open a port to the network, so a mock stands for it."""
    os.environ["LOCAL_WORLD_SIZE"] = "1"
    store = dist.FileStore(os.environ["STORE"], 2)
    dist.rendezvous = lambda url, **_: iter([(store, rank(), 2)] * (url == "env://"))
    assert gather(rank()) == [0, 1]
    return os.environ.get("NCCL_SOCKET_IFNAME")


def test_ranks_on_several_machines_are_left_to_torch(tmp_path, monkeypatch):
    monkeypatch.setenv("STORE", str(tmp_path / "store"))
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    assert on_ranks(2, on_two_machines) == [None, None]


@pytest.mark.slow
def test_the_launcher_and_its_ranks_listen_only_on_loopback(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    environment = {name: value for name, value in os.environ.items() if name not in SETTINGS}
    ended = subprocess.run(
        [sys.executable, "-m", "snugfit.distributed.run", "--nproc-per-node", "2", script],
        env=environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert ended.returncode == 0, ended.stderr
    (launcher, *ranks), settings = json.loads(ended.stdout)
    assert launcher == ["127.0.0.1"]
    assert [set(addresses) for addresses in ranks] == [{"127.0.0.1"}] * 2
    assert settings == ON_LOOPBACK


def test_the_launcher_leaves_several_machines_to_torchrun(capsys):
    with pytest.raises(SystemExit):
        run.main(["--nnodes", "2", "train.py"])
    assert "use torchrun itself" in capsys.readouterr().err
