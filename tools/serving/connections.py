"""Closes connections that hold a place and ask for nothing."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

SECONDS_FOR_A_HEADER = 5.0


class Impatient(H11Protocol):
    """uvicorn's own time-out starts only after a reply, and any byte ends it."""

    _deadline: asyncio.TimerHandle | None = None

    def _await_header(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = self.loop.call_later(SECONDS_FOR_A_HEADER, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._await_header()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._await_header()
