"""Sending a ticket's answer to its client: whole or as server-sent events, at once or paced."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Iterable
from weakref import WeakKeyDictionary

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from isobatch.errors import RequestError
from isobatch.protocol.responses import Json, error_body
from isobatch.protocol.stream import Stream
from isobatch.server.faults import shutting_down
from isobatch.server.http import refusal, reply
from isobatch.server.pacing import Schedule
from isobatch.server.state import State
from isobatch.server.tenants import Tenant
from isobatch.server.ticket import Ticket

# A padded event's size is a multiple of this.
PADDED_BYTES = 512
WRITE_BYTES = 64 << 10


class Relay:
    """Wakes deliveries from the engine's thread, with one call into the event loop for each step."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._events: WeakKeyDictionary[Ticket, asyncio.Event] = WeakKeyDictionary()

    def watch(self, ticket: Ticket) -> asyncio.Event:
        ticket.listener = self._hear
        return self._events.setdefault(ticket, asyncio.Event())

    def _hear(self, tickets: list[Ticket]) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, and the clients are gone.
            self._loop.call_soon_threadsafe(self._wake, tickets)

    def _wake(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            self._events[ticket].set()


class Delivery(Response):
    def __init__(
        self,
        state: State,
        tenant: Tenant,
        ticket: Ticket,
        stream: Stream | None,
        arrival: float,
        padded: bool,
        number: int | None,
    ) -> None:
        """`number` is its place in the statistics."""
        super().__init__()
        self._state, self._ticket, self._stream = state, ticket, stream
        self._unpaid: Tenant | None = tenant
        self._number = number
        self._arrival, self._padded = arrival, padded or bool(state.pace)
        self._own_headers = {"x-isobatch-seed": str(ticket.seed)}
        ticket.streams = bool(stream or state.pace)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state, ticket = self._state, self._ticket
        self._news: asyncio.Event = scope["state"]["relay"].watch(ticket)
        state.desk.loop.submit(ticket)
        sending = asyncio.create_task(self._send_events(send) if self._stream else self._send(send))
        leaving = asyncio.create_task(_disconnect(receive))
        try:
            await asyncio.wait((sending, leaving), return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        finally:
            sending.cancel()
            leaving.cancel()
            if ticket.outcome is None:
                state.desk.loop.cancel(ticket)
                state.metrics.disconnects.inc()
            self._settle()

    def _settle(self) -> None:
        """Before the answer's last byte, so that the client's next request finds it counted."""
        if tenant := self._unpaid:
            self._unpaid, usage = None, self._ticket.usage()
            self._state.meter.add(tenant.name, usage)
            self._state.gates[tenant.name].tokens.spend(
                usage.completion_tokens, tenant.limits.tokens_per_minute
            )
            if (statistics := self._state.desk.statistics) and self._number is not None:
                statistics.count_request(self._number, self._ticket.load())

    async def _send(self, send: Send) -> None:
        async for _ in self._releases():
            pass
        self._settle()
        outcome, headers = self._ticket.outcome, self._own_headers
        response = (
            refusal(outcome, headers) if isinstance(outcome, RequestError) else reply(outcome, 200, headers)
        )
        await send(
            {"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers}
        )
        # In pieces, so that the request stays open, and its memory counted, until the client has read it.
        for start in range(0, len(response.body), WRITE_BYTES):
            piece, more = (
                bytes(response.body[start : start + WRITE_BYTES]),
                start + WRITE_BYTES < len(response.body),
            )
            await send({"type": "http.response.body", "body": piece, "more_body": more})

    async def _send_events(self, send: Send) -> None:
        assert self._stream
        metrics, last = self._state.metrics, None
        headers = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-store"}
        headers |= {"x-accel-buffering": "no"} | self._own_headers
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw})
        async for tokens in self._releases():
            await self._write(send, self._stream.chunks(tokens))
            now = time.monotonic()
            (metrics.token_gap if last else metrics.first_token).observe(now - (last or self._arrival))
            last = now
        self._settle()
        outcome = self._ticket.outcome
        assert outcome is not None
        if isinstance(outcome, RequestError):
            chunks, end = [error_body(outcome)], b""
        else:
            chunks, end = list(self._stream.closing(outcome)), b"data: [DONE]\n\n"
        await self._write(send, chunks)
        await send({"type": "http.response.body", "body": end})

    async def _write(self, send: Send, chunks: Iterable[Json]) -> None:
        """A slow reader holds this up, and the chunks wait unmade."""
        events = bytearray()
        for chunk in chunks:
            data = msgspec.json.encode(chunk)
            if self._padded:
                size = -(len(data) + len('data: ,"obfuscation":""\n\n')) % PADDED_BYTES
                data = msgspec.json.encode(chunk | {"obfuscation": secrets.token_urlsafe(size)[:size]})
            events += b"data: %b\n\n" % data
            if len(events) > WRITE_BYTES:
                await send({"type": "http.response.body", "body": bytes(events), "more_body": True})
                await asyncio.sleep(0)
                events.clear()
        if events:
            await send({"type": "http.response.body", "body": bytes(events), "more_body": True})

    async def _releases(self) -> AsyncIterator[int | None]:
        """Says how many tokens of each choice may be out by now, or None for all. The outcome may follow."""
        ticket = self._ticket
        if not self._state.pace:
            while ticket.outcome is None:
                await self._wait()
                yield None
            return
        schedule = Schedule(self._state.pace, self._arrival, ticket.prompt_tokens)
        released = 0
        while not released or not self._is_over(released):
            if self._state.desk.loop.refusing:  # The engine may be done with it, and will then not say so.
                ticket.outcome = shutting_down()
                return
            ready = self._arrival
            while ticket.outcome is None and self._shortest() <= released:
                await self._wait()
                ready = time.monotonic()
            before, due = schedule.overruns, schedule.release(ready)
            self._state.metrics.overruns.inc(schedule.overruns - before)
            await asyncio.sleep(due - time.monotonic())
            released += 1
            yield released

    def _shortest(self) -> int:
        return min((len(part.tokens) for part in self._ticket.parts if not part.finish_reason), default=0)

    def _is_over(self, released: int) -> bool:
        return self._ticket.outcome is not None and all(len(p.tokens) <= released for p in self._ticket.parts)

    async def _wait(self) -> None:
        await self._news.wait()
        self._news.clear()


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
