"""Measure the Python package beside its peers, between two processes on this host."""

import argparse
import contextlib
import logging
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy
from distributed import Client, LocalCluster

import contestants
from contestants import LARGE, SMALL, Side, Trip

# One round of a contestant, which returns its time in seconds.
Round = Callable[[], float]
Contestant = Callable[[Side], Trip]

# The work, our contestant, the peers whose best counts, and the most that the ratio may be.
TARGETS = [
    ("spinning", "sidelane_spinning", ["iceoryx2_spinning"], 1 / 3),
    ("sleeping", "sidelane_sleeping", ["pipe"], 1),
    ("large", "sidelane_in_place", ["pyzmq_ipc", "pyzmq_tcp"], 1 / 50),
    ("large", "sidelane_sleeping", ["pyzmq_ipc", "pyzmq_tcp"], 1 / 3),
    ("dask", "sidelane", ["tcp"], 1 / 2),
]
# The size of each work, and each contestant's round trips in a round.
TRIPS = {
    "spinning": (SMALL, {"sidelane_spinning": 50_000, "iceoryx2_spinning": 20_000}),
    "sleeping": (SMALL, {"sidelane_sleeping": 3000, "pipe": 3000, "pyzmq_ipc": 1000}),
    "large": (
        LARGE,
        {
            "sidelane_in_place": 2000,
            "sidelane_sleeping": 100,
            "pyzmq_ipc": 30,
            "pyzmq_tcp": 30,
            "pipe": 10,
        },
    ),
}
DASK_ARRAYS, DASK_ARRAY_BYTES = 8, 128 << 20


def play(contestant: Contestant, side: Side, core: int, trips: int, median: Any) -> None:
    os.sched_setaffinity(0, {core})
    trip = contestant(side)
    for _ in range(trips // 5):
        trip()
    times, now = [], time.perf_counter
    for _ in range(trips):
        start = now()
        trip()
        times.append(now() - start)
    last = trip()
    if side.is_client:
        answer = contestants.bytes_of(last)
        assert len(answer) == side.size and answer[0] == answer[-1] == 7
        median.value = statistics.median(times)
        side.pipe.send(None)
    else:
        side.pipe.recv()


def round_trips(contestant: Contestant, size: int, trips: int) -> float:
    context = multiprocessing.get_context("fork")
    median, cores = context.Value("d"), sorted(os.sched_getaffinity(0))[-2:]
    with tempfile.TemporaryDirectory() as directory:
        processes = [
            context.Process(
                target=play,
                args=(contestant, Side(is_client, size, directory, pipe), core, trips, median),
                daemon=True,
            )
            for is_client, pipe, core in zip((True, False), context.Pipe(), cores, strict=True)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join(120)
            if process.exitcode != 0:
                raise RuntimeError(f"a round of {contestant.__name__} failed")
    return float(median.value)


def total_bytes(*arrays: Any) -> int:
    assert all(array[0] == array[-1] == 1 for array in arrays)
    return sum(array.nbytes for array in arrays)


def move_arrays(client: Client) -> float:
    source, sink = client.nthreads()
    arrays = [
        client.submit(numpy.ones, DASK_ARRAY_BYTES // 8, workers=[source], pure=False)
        for _ in range(DASK_ARRAYS)
    ]
    while not all(array.done() for array in arrays):
        time.sleep(0.01)
    start = time.perf_counter()
    moved = client.submit(total_bytes, *arrays, workers=[sink]).result()
    elapsed = time.perf_counter() - start
    assert moved == DASK_ARRAYS * DASK_ARRAY_BYTES
    del arrays
    while any(client.run(lambda dask_worker: len(dask_worker.data)).values()):
        time.sleep(0.01)
    return elapsed


@contextlib.contextmanager
def rounds_of(work: str) -> Iterator[dict[str, Round]]:
    if work in TRIPS:
        size, counts = TRIPS[work]
        yield {
            name: partial(round_trips, getattr(contestants, name), size, trips)
            for name, trips in counts.items()
        }
        return
    with contextlib.ExitStack() as stack:
        rounds: dict[str, Round] = {}
        for protocol in ("sidelane", "tcp"):
            cluster = LocalCluster(
                protocol=protocol,
                n_workers=2,
                threads_per_worker=1,
                memory_limit=0,
                dashboard_address="127.0.0.1:0",
                silence_logs=logging.ERROR,
            )
            client = Client(stack.enter_context(cluster), set_as_default=False)
            rounds[protocol] = partial(move_arrays, stack.enter_context(client))
            rounds[protocol]()
        yield rounds


def main() -> None:
    works = [*TRIPS, "dask"]
    parser = argparse.ArgumentParser("scripts/compare python", description=__doc__)
    parser.add_argument("--work", default=",".join(works), help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=9, help="default: %(default)s")
    options = parser.parse_args()
    chosen = options.work.split(",")
    if not set(chosen) <= set(works) or options.rounds < 1:
        parser.error(f"the works are {', '.join(works)}, with at least one round")
    if len(os.sched_getaffinity(0)) < 2:
        parser.error("it needs two cores")

    medians: dict[tuple[str, str], float] = {}
    print("| Work | Contestant | Median, µs | Least | Most |\n|" + " --- |" * 5)
    for work in filter(chosen.__contains__, works):
        with rounds_of(work) as rounds:
            rows = [[one() * 1e6 for one in rounds.values()] for _ in range(options.rounds)]
        for name, times in zip(rounds, zip(*rows, strict=True), strict=True):
            median = medians[work, name] = statistics.median(times)
            print(f"| {work} | {name} | {median:,.2f} | {min(times):,.2f} | {max(times):,.2f} |")

    print("\n| Work | Ours | Of the time of | Ratio | Target | |\n|" + " --- |" * 6)
    for work, ours, peers, target in TARGETS:
        if work in chosen:
            best, peer = min((medians[work, peer], peer) for peer in peers)
            ratio = medians[work, ours] / best
            verdict = "met" if ratio <= target else "MISSED"
            print(f"| {work} | {ours} | {peer} | {ratio:.3f} | {target:.3f} | {verdict} |")


if __name__ == "__main__":
    main()
