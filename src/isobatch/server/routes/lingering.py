"""Middleware: a refusal reaches a client that is still sending its body.

A socket that is closed on unread data is reset, and the answer is lost. uvicorn closes it at the end of a
response if the request says `Connection: close`, as urllib's do. So that end waits for the body's.
"""

import asyncio
from contextlib import suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send

LINGER_SECONDS = 30


class LingeringClose:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        unread, refused = True, False

        async def receiving() -> Message:
            nonlocal unread
            message = await receive()
            unread = message.get("more_body", False)
            return message

        async def sending(message: Message) -> None:
            nonlocal refused
            if message["type"] == "http.response.start":
                refused = message["status"] >= 400
            elif refused:
                message = {**message, "more_body": True}
            await send(message)

        # The tenant's place and memory are free again once this returns.
        await self._app(scope, receiving, sending)
        if refused:
            with suppress(TimeoutError):
                async with asyncio.timeout(LINGER_SECONDS):
                    while unread:
                        await receiving()
            await send({"type": "http.response.body"})
