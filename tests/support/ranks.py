"""Ranks that outlive a test, since starting them takes longer than most tests do."""

import multiprocessing
import multiprocessing.connection
import os
import pickle
import socket
import traceback

import torch.distributed as dist

from framework.distributed.world import ParallelConfig, World, join

_TIMEOUT = 200


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def rank_environment(rank, size, port):
    values = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_PORT": port}
    return {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"} | {key: str(value) for key, value in values.items()}


def _serve(connection, environment, device_type):
    os.environ.update(environment)
    world = join(device_type, ParallelConfig(share_gpu=True, timeout=_TIMEOUT))
    lasting = set(_groups())
    while True:
        function, args = pickle.loads(connection.recv_bytes())
        try:
            connection.send_bytes(pickle.dumps((True, function(world, *args))))
        except BaseException:
            connection.send_bytes(pickle.dumps((False, traceback.format_exc())))
        # A job makes its mesh once, but tests make dozens, and each idle group's thread keeps polling.
        for group in _groups() if device_type == "cpu" else ():
            if group not in lasting:
                dist.destroy_process_group(group)


def _groups():
    return list(dist.distributed_c10d._world.pg_map)


class Pools:
    def __init__(self):
        self._pools = {}

    def run(self, size, device, function, *args):
        if size == 1:
            return [function(World(device, threads=2, timeout=_TIMEOUT), *args)]
        key = size, device.type
        if key not in self._pools:
            self._pools[key] = self._start(*key)
        try:
            return self._call([connection for _, connection in self._pools[key]], function, args)
        except BaseException:
            self._stop(key)  # the other ranks may be waiting for the one that failed
            raise

    def close(self):
        for key in list(self._pools):
            self._stop(key)

    @staticmethod
    def _start(size, device_type):
        # CPU ranks share one round of imports, which takes several seconds.
        multiprocessing.set_forkserver_preload(["framework.job.run", "transformers.modeling_utils", "torch._dynamo"])
        context = multiprocessing.get_context("forkserver" if device_type == "cpu" else "spawn")
        port, pool = free_port(), []
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, rank_environment(rank, size, port), device_type))
            process.start()
            theirs.close()
            pool.append((process, ours))
        return pool

    @staticmethod
    def _call(connections, function, args):
        for connection in connections:
            connection.send_bytes(pickle.dumps((function, args)))
        results = {}
        while waiting := [connection for connection in connections if connection not in results]:
            ready = multiprocessing.connection.wait(waiting, _TIMEOUT)
            assert ready, "the ranks hang"
            for connection in ready:
                succeeded, results[connection] = pickle.loads(connection.recv_bytes())
                assert succeeded, f"rank {connections.index(connection)} failed:\n{results[connection]}"
        return [results[connection] for connection in connections]

    def _stop(self, key):
        pool = self._pools.pop(key)
        for process, _ in pool:  # all at once, or the rest would report the first one's death
            process.kill()
        for process, _ in pool:
            process.join()
