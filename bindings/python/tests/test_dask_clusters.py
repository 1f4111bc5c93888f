"""Whole clusters, in networks of their own, whose addresses exist nowhere else."""

import sys
from pathlib import Path

from support import in_own_network, run

SHUFFLE = Path(__file__).with_name("shuffle.py")

# Each host has its own SIDELANE_DIR, or the two would find that they share memory.
TWO_HOSTS = """
    python=$1 shuffle=$2 directory=$3 scheduler=sidelane://192.0.2.1:8786
    mount -t tmpfs hosts /run
    ip netns add host1; ip netns add host2
    ip link add eth0 netns host1 type veth peer name eth0 netns host2
    for n in 1 2; do
        ip -n host$n address add 192.0.2.$n/24 dev eth0
        ip -n host$n link set eth0 up
        ip -n host$n link set lo up
    done
    on() { n=$1; shift; nsenter --net=/run/netns/host$n env SIDELANE_DIR="$directory/$n" "$python" "$@"; }
    {
        on 1 -m dask scheduler --protocol sidelane --host 192.0.2.1 --no-dashboard &
        on 1 -m dask worker $scheduler --nthreads 1 --no-nanny --no-dashboard &
        on 2 -m dask worker $scheduler --nthreads 1 --no-nanny --no-dashboard &
    } >"$directory/log" 2>&1
    on 2 "$shuffle" $scheduler || { cat "$directory/log" >&2; exit 1; }
"""


def test_a_shuffle_on_one_host_survives_a_killed_worker() -> None:
    assert run(in_own_network('"$@"', sys.executable, SHUFFLE), is_quiet=False) == "shm"


def test_a_shuffle_between_two_hosts_survives_a_killed_worker(tmp_path: Path) -> None:
    command = in_own_network(TWO_HOSTS, sys.executable, SHUFFLE, tmp_path)
    assert run(command, is_quiet=False) == "shm tcp"
