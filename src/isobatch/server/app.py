"""The FastAPI application: its routes, its errors in OpenAI's shape, and its OpenAPI document."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from isobatch.errors import RequestError, excerpt
from isobatch.protocol.bodies import Strict
from isobatch.server.batches.store import NewBatch
from isobatch.server.routes import batches, files, inference, status, tokens
from isobatch.server.routes.delivery import Relay
from isobatch.server.routes.guard import Guard
from isobatch.server.routes.http import refusal
from isobatch.server.routes.lingering import LingeringClose
from isobatch.server.state import ServerState

REFERENCE = "#/components/schemas/{name}"


class Error(Strict):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(Strict):
    error: Error


def create_app(state: ServerState) -> FastAPI:
    failure = {"application/json": {"schema": {"$ref": REFERENCE.format(name="ErrorBody")}}}
    app = FastAPI(
        title="isobatch",
        version=version("isobatch"),
        lifespan=_lifespan,
        responses={"4XX": {"description": "Refused", "content": failure}},
        redirect_slashes=False,
        # These pages would load scripts from elsewhere.
        docs_url=None,
        redoc_url=None,
        # It would export exceptions' messages, which can quote prompts.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.server = state
    for routes in (inference, tokens, files, batches, status):
        app.include_router(routes.router)
    for kind in (RequestError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(Guard, state=state)
    app.add_middleware(LingeringClose)
    app.openapi()["components"]["schemas"] = _schemas()
    return app


@asynccontextmanager
async def _lifespan(_: FastAPI) -> AsyncIterator[dict[str, Any]]:
    yield {"relay": Relay()}


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        return refusal(RequestError(f"{first['loc'][-1]} is invalid. {first['msg']}.", str(first["loc"][-1])))
    if isinstance(error, HTTPException):
        message = f"There is no route for {request.method[:20]} {excerpt(request.scope['path'])}."
        code = "method_not_allowed" if error.status_code == 405 else "unknown_url"
        return refusal(RequestError(message, None, code, error.status_code), error.headers)
    assert isinstance(error, RequestError)
    return refusal(error)


def _schemas() -> Any:
    kinds = [
        *inference.DOCUMENTED.values(),
        tokens.Tokenize,
        tokens.Detokenize,
        NewBatch,
        inference.Streaming,
        ErrorBody,
    ]
    _, schemas = msgspec.json.schema_components(kinds, ref_template=REFERENCE)
    streaming = schemas.pop("Streaming")["properties"]
    for name in ("ChatBody", "CompletionBody", "ResponseRequest"):
        schemas[name]["properties"] |= streaming
    # JSON Schema's spelling of the end of a text.
    return json.loads(json.dumps(schemas).replace(r"\\Z", "$"))
