"""Runs a function in several processes, which talk over loopback."""

import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist


def _member(rank, count, check, store, backend):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=200), count, rank)
    check(rank)
    dist.barrier()
    dist.destroy_process_group()
    os._exit(0)  # DTensor's caches keep gloo's threads alive, which may abort a normal exit


def on_ranks(count, check, folder, backend="gloo"):
    if sys.platform != "linux":
        pytest.skip("names Linux's loopback interface")
    torch.multiprocessing.spawn(_member, (count, check, folder / "store", backend), nprocs=count)
