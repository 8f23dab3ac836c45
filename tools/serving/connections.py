"""Closes idle connections, which count against --max_connections."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

_HEADER_TIMEOUT_SECONDS = 5.0


class HeaderTimeoutProtocol(H11Protocol):
    """Closes a connection that sends no whole header in time.

    uvicorn's own timeout is not enough: it starts only after a reply, and any byte ends it.
    """

    _deadline: asyncio.TimerHandle | None = None

    def _restart_timeout(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = self.loop.call_later(_HEADER_TIMEOUT_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._restart_timeout()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._restart_timeout()
