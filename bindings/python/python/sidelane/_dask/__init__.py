"""Dask's comms for addresses such as sidelane://HOST:PORT, which run on auto://."""

from typing import Any

from distributed.comm.tcp import BaseTCPBackend

from sidelane._dask.meeting import Handler, SidelaneConnector, SidelaneListener


class SidelaneBackend(BaseTCPBackend):
    """Its addresses are a host and a port, as TCP's are."""

    def get_connector(self) -> SidelaneConnector:
        return SidelaneConnector()

    def get_listener(
        self, loc: str, handle_comm: Handler, deserialize: bool, **connection_args: Any
    ) -> SidelaneListener:
        return SidelaneListener(loc, handle_comm, deserialize, **connection_args)
