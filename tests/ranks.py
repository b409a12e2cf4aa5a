"""Processes in a group on loopback, which stay up and run one function after another."""

import multiprocessing
import os
from datetime import timedelta

import torch
import torch.distributed as dist


def serve(rank, size, store, backend, pipe):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    torch.set_num_threads(1)
    if "nccl" in backend:
        torch.cuda.set_device(rank)
    dist.init_process_group(
        backend, f"file://{store}", timedelta(seconds=60), world_size=size, rank=rank
    )
    groups = {count: dist.new_group(list(range(count))) for count in range(1, size)}
    groups[size] = None
    while job := pipe.recv():
        function, count, arguments = job
        try:
            pipe.send(function(groups[count], *arguments))
        except Exception as error:
            pipe.send(error)
    dist.destroy_process_group()


class Ranks:
    def __init__(self, size, store, backend):
        context = multiprocessing.get_context("spawn")
        self.pipes, ends = zip(*(context.Pipe() for _ in range(size)), strict=True)
        self.processes = [
            context.Process(target=serve, args=(rank, size, store, backend, end), daemon=True)
            for rank, end in enumerate(ends)
        ]
        for process, end in zip(self.processes, ends, strict=True):
            process.start()
            end.close()

    def run(self, function, arguments, count=None):
        """`function(group, *arguments[rank])` on the first ranks: each one's result or error."""
        for pipe, own in zip(self.pipes, arguments, strict=False):
            pipe.send((function, count or len(arguments), own))
        return [pipe.recv() for pipe in self.pipes[: len(arguments)]]

    def close(self):
        for pipe in self.pipes:
            pipe.send(None)
        for process in self.processes:
            process.join()
