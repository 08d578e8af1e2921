"""Files. Routes that only use the database are not async, so that they run off the event loop."""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Annotated, BinaryIO, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse

from isobatch.durable import replacing
from isobatch.errors import RequestError, excerpt
from isobatch.protocol.bodies import convert
from isobatch.server.batches.store import Expiry
from isobatch.server.routes.http import Admitted, Server, Who, declared_size, reply
from isobatch.server.routes.uploads import FORM_BYTES, MAX_FILE_BYTES, Upload
from isobatch.server.storage.file_store import KEPT_SECONDS, new_file_id
from isobatch.server.tenants.limits import storage_error

router = APIRouter()

_FORM = {
    "type": "object",
    "required": ["file", "purpose"],
    "properties": {
        "file": {"type": "string", "format": "binary"},
        "purpose": {"enum": ["batch"]},
        "expires_after[anchor]": {"enum": ["created_at"]},
        "expires_after[seconds]": {"type": "integer", "minimum": 3600, "maximum": KEPT_SECONDS},
    },
}
_BODY = {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _FORM}}}}


@router.post("/v1/files", openapi_extra=_BODY)
async def upload_file(request: Request, state: Server, tenant: Who, visit: Admitted) -> Response:
    files, id, limit = state.files, new_file_id(), tenant.limits.storage_bytes
    used = await asyncio.to_thread(files.used, tenant.name)

    def check(more: int) -> None:
        if limit is not None and used + visit.gate.uploading + more > limit:
            raise storage_error(limit)

    def grew(size: int) -> None:
        check(size)
        visit.upload(size)

    if (promised := declared_size(request) - FORM_BYTES) <= MAX_FILE_BYTES:  # Beyond that, the answer is 413.
        check(max(promised, 1))
    with ExitStack() as stack:
        upload = Upload(stack.enter_context(replacing(files.path(id))))
        await upload.read(request, visit.gate, grew)
        name, seconds = _read_form(upload.fields)
        await asyncio.to_thread(stack.pop_all().close)
    return reply(await asyncio.to_thread(files.add_upload, tenant, id, name, seconds))


@router.get("/v1/files")
def list_files(
    state: Server,
    tenant: Who,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    purpose: str | None = None,
    order: Literal["asc", "desc"] = "desc",
) -> Response:
    return reply(state.files.page(tenant.name, after, limit, purpose, order == "desc"))


@router.get("/v1/files/{file_id}")
def get_file(state: Server, tenant: Who, file_id: str) -> Response:
    return reply(state.files.get(tenant.name, file_id))


@router.get("/v1/files/{file_id}/content")
def get_file_content(state: Server, tenant: Who, file_id: str) -> Response:
    size, file = state.files.open(tenant.name, file_id)
    headers = {"content-length": str(size), "content-disposition": f'attachment; filename="{file_id}.jsonl"'}
    return StreamingResponse(_pieces(file), headers=headers, media_type="application/octet-stream")


@router.delete("/v1/files/{file_id}")
def delete_file(state: Server, tenant: Who, file_id: str) -> Response:
    state.files.delete(tenant.name, file_id)
    return reply({"id": file_id, "object": "file", "deleted": True})


def _read_form(fields: dict[str, bytes]) -> tuple[str, int]:
    """The file's name, and how long to keep it."""
    text = {name: value.decode(errors="replace") for name, value in fields.items()}
    for name in ("file", "purpose"):
        if name not in text:
            raise RequestError(f"{name} is required.", name, "missing_required_parameter")
    if text["purpose"] != "batch":
        raise RequestError(f"purpose is {excerpt(text['purpose'])}, but must be batch.", "purpose")
    expiry = {name[len("expires_after[") : -1]: value for name, value in text.items() if name.endswith("]")}
    seconds = convert(expiry, Expiry, "/v1/files", strict=False).seconds if expiry else KEPT_SECONDS
    return text["file"] or "upload", seconds


def _pieces(file: BinaryIO) -> Iterator[bytes]:
    with file:
        while piece := file.read(256 << 10):
            yield piece
