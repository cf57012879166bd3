"""Two torchrun nodes on the loopback interface train on the CPU, lose a node, and resume."""

import multiprocessing
import os
import signal
import socket
import sys
from importlib import import_module

import torch.distributed.run

from nnunet_ext.checkpoint_paths import FINAL

from helpers import TINY, cli, load, shorten, voxels
from in_process import after, fold_of, run_state, train
from test_held_out import skip_memory_estimate

TIMEOUT_SECONDS = 600
PRELOADED_MODULES = (
    "nnunet_ext.trainers",
    "nnunet_ext.networks.winograd",
    "nnunetv2.run.run_training",
    "torch._dynamo",
)


def run_rank(method, killed_step):
    """At `killed_step`, the second node loses its torchrun process and its rank."""

    def kill_second_node():
        if os.environ["GROUP_RANK"] == "1":
            os.kill(os.getppid(), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)

    with after("train_step", int(killed_step), kill_second_node), skip_memory_estimate():
        train(method, "--c", validate=True)


def run_nodes(*arguments):
    """Returns the exit codes. Nodes and ranks are forked, since importing nnU-Net outlasts these runs."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    options = f"--nnodes=2 --master-addr=127.0.0.1 --master-port={port} --start-method=fork --run-path"
    nodes = [
        multiprocessing.get_context("fork").Process(
            target=torch.distributed.run.main,
            args=([f"--node-rank={index}", *options.split(), __file__, *arguments],),
        )
        for index in range(2)
    ]
    for node in nodes:
        node.start()
    for node in nodes:
        node.join(TIMEOUT_SECONDS)
        node.terminate()
    return [node.exitcode for node in nodes]


def kill_and_resume():
    for module in PRELOADED_MODULES:
        import_module(module)
    for method in TINY:
        assert run_nodes(method, "3") == [1, -signal.SIGKILL]
        assert run_state(fold_of(method))["steps"] == 2
        assert not (fold_of(method) / FINAL).exists()
        assert run_nodes(method, "1") == [0, 0]  # a run that started anew would be killed again


def test_two_nodes_resume_after_kill_and_leave_one_model_that_predicts(workspace, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    for method in TINY:
        shorten(method, "mirror_axes=[]", "tile_step=1", "augmentation=none")
    # A new process, since GNU OpenMP forbids forking one that has used it.
    (process := multiprocessing.get_context("spawn").Process(target=kill_and_resume)).start()
    process.join()
    assert process.exitcode == 0

    for method in TINY:
        fold_directory, output_directory = fold_of(method), workspace / method
        assert run_state(fold_directory, "final")["steps"] == 4
        assert len(list(fold_directory.glob("training_log*"))) == 2  # one for each start
        assert not (fold_directory.parent / "earlier_runs").exists()
        (case,) = load(fold_directory / "split.json")["val"]
        assert (fold_directory / "validation/summary.json").is_file()
        arguments = "-m", fold_directory.parent, "--cases", case, "--device", "cpu"
        assert cli("predict", "-i", workspace / "download", "-o", output_directory, *arguments) == 0
        assert voxels(output_directory / f"{case}.nii.gz").size == 36 * 38 * 30


if __name__ == "__main__":
    run_rank(*sys.argv[1:])
