"""The network interface that gloo uses between nodes.

Left alone, gloo listens at whatever the host's name resolves to. On a stock Ubuntu that is 127.0.1.1, which no other
node can reach. So we choose the interface by NCCL's rules.
"""

import os
import socket
from collections.abc import Sequence

import psutil

_LAST_RESORTS = ("docker", "lo", "virbr")


def choose_interface(names: Sequence[str], wanted: str | None) -> str | None:
    """`wanted` has the form of NCCL_SOCKET_IFNAME: prefixes, after `^` to exclude them and `=` for whole names."""
    if wanted:
        excludes = wanted.startswith("^")
        patterns = wanted.removeprefix("^")
        exact = patterns.startswith("=")
        listed = tuple(patterns.removeprefix("=").split(","))
        candidates = [name for name in names if (name in listed if exact else name.startswith(listed)) != excludes]
    else:
        candidates = [name for name in names if name.startswith("ib")]
        candidates += [name for name in names if not name.startswith(_LAST_RESORTS)]
    return candidates[0] if candidates else None


def point_gloo_at_the_network() -> None:
    """Call this before any process group is made. It leaves alone a job on one node, and the user's own choice."""
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if ranks_here == ranks or "GLOO_SOCKET_IFNAME" in os.environ:
        return
    states = psutil.net_if_stats()
    usable = []
    for name, addresses in psutil.net_if_addrs().items():
        has_address = any(address.family == socket.AF_INET for address in addresses)
        if has_address and name in states and states[name].isup:
            usable.append(name)
    chosen = choose_interface(usable, os.environ.get("NCCL_SOCKET_IFNAME"))
    if chosen:
        os.environ["GLOO_SOCKET_IFNAME"] = chosen
