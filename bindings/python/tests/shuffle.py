"""shuffle.py [SCHEDULER]: shuffle on two workers, and again while one of them is killed.

It prints the transports that the workers used. With no scheduler it starts a LocalCluster.
"""

import os
import signal
import sys
from pathlib import Path
from typing import Any

import dask.dataframe
import numpy
import pandas
from distributed import Client, LocalCluster
from distributed.comm.core import Comm

PARTS, ROWS, KEYS = 8, 100_000, 1009


def transports() -> set[str]:
    return {comm.extra_info["transport"] for comm in Comm._instances if not comm.closed()}


def make_part(part: int, last_words: Path | None) -> Any:
    # Other parts are on their way between the workers by the time that this one is made.
    if part == PARTS // 2 and last_words and not last_words.exists():
        last_words.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    values = numpy.arange(part * ROWS, (part + 1) * ROWS)
    return pandas.DataFrame({"key": values % KEYS, "value": values})


def shuffle(client: Client, last_words: Path | None) -> None:
    empty = make_part(0, None)[:0]
    table = dask.dataframe.from_map(make_part, range(PARTS), args=[last_words], meta=empty)
    parts = client.gather(client.compute(table.shuffle("key", shuffle_method="p2p").to_delayed()))
    whole = pandas.concat(parts).sort_values("value")
    assert numpy.array_equal(whole["value"], numpy.arange(PARTS * ROWS))
    assert numpy.array_equal(whole["key"], whole["value"] % KEYS)
    assert sum(part["key"].nunique() for part in parts) == KEYS


def check(client: Client) -> None:
    client.wait_for_workers(2, timeout=120)
    workers = set(client.nthreads())
    shuffle(client, None)
    print(*sorted(set().union(*client.run(transports).values())))
    shuffle(client, Path(os.environ["DASK_TEMPORARY_DIRECTORY"], f"killed-{os.getpid()}"))
    assert len(workers - set(client.nthreads())) == 1


if __name__ == "__main__":
    if sys.argv[1:]:
        with Client(sys.argv[1], timeout=120) as client:
            check(client)
    else:
        options: Any = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
        with LocalCluster(protocol="sidelane", **options) as cluster, Client(cluster) as client:
            check(client)
