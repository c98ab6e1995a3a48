"""Devices connect to the server, over TLS, and each proves who it is with its key. A device needs no open port.

| Port | Opened by | Who must reach it |
|---|---|---|
| `port` in `server.toml`, 9092 | The gateway of `fedext deploy server`, on `listen` | Every device |
| The next one, 9093, with Flower 1.39 only | The SuperLink, on `listen` | Every device |
| 9464 | The server's [metrics](docs/reference/monitoring.md#prometheus-metrics), on loopback | Prometheus |
| A free one | The SuperLink, on loopback | The server itself |
| A free one, on a device | Flower's own node, on loopback | The device itself |

From Flower 1.40 on, a SuperLink serves devices and operators on one port, and only devices must prove who they are.
Anyone who reached that port could submit an app, and so run code on the server and on every device. So the SuperLink
listens on loopback, and the gateway passes on the calls of devices alone. Put a SuperLink of your own behind a gateway
too.

The gateway answers two questions without a signature. It tells whoever knows a node's random id whether that node has
work. And for the check of a device, it tells anyone the time, and tells whoever has a device's public key the server's
versions and the experiment's settings, which include a table's column names and scaling.

Other accounts on the server can still reach the SuperLink, and a device runs whatever app the server sends. You must
trust both.
"""

import asyncio
import logging
import re
import socket
import ssl
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import httpx
import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from fedext.core.errors import RunError
from fedext.deploy.bundles import DOORBELL_PATH, DOORBELL_SECONDS, INFO_PATH, ServerBundle, address
from fedext.wire import flower

_CALL = re.compile(r"[a-z-]+")
_OF_ONE_CONNECTION = {"connection", "keep-alive", "host", "content-length", "transfer-encoding", "upgrade", "date"}
_MAX_BODY_BYTES = 64 * 2**20  # Flower sends arrays in pieces of 5 MiB
_UPSTREAM_SECONDS = 120.0
_UPSTREAM_CALLS = 3  # at once. A SuperLink gains nothing from more, and the ServerApp's calls would wait behind them
_UPSTREAM_KEEP_ALIVE_SECONDS, _KEEP_ALIVE_SECONDS = 4.0, 75  # less than a SuperLink's, and more than a warm node's
_SLICE_BYTES = 2**18
_STOP_SECONDS = 1


@contextmanager
def gateway(bundle: ServerBundle, superlink: str, describe: Callable[[str], Mapping[str, Any]]) -> Iterator[None]:
    """Serve in a thread. `describe` answers a device's check, given its key's fingerprint."""
    trust = ssl.create_default_context(cafile=bundle.authority)
    limits = httpx.Limits(keepalive_expiry=_UPSTREAM_KEEP_ALIVE_SECONDS)
    upstream = httpx.AsyncClient(
        base_url=f"https://{superlink}", verify=trust, timeout=_UPSTREAM_SECONDS, limits=limits, trust_env=False
    )
    turns = asyncio.Semaphore(_UPSTREAM_CALLS)

    async def forward(request: Request) -> Response:
        if not _CALL.fullmatch(call := request.path_params["call"]):
            return Response(status_code=404)
        body = bytearray()
        try:
            async for chunk in request.stream():
                body += chunk
                if len(body) > _MAX_BODY_BYTES:
                    return Response(status_code=413)
            headers = _passed_on(request.headers)
            async with turns:
                answer = await upstream.post(f"/v1/fleet/{call}", content=bytes(body), headers=headers)
        except (httpx.HTTPError, ClientDisconnect):
            return Response(status_code=503)  # which a SuperNode retries
        if len(answer.content) > _SLICE_BYTES:
            return StreamingResponse(_slices(answer.content), answer.status_code, _passed_on(answer.headers))
        return Response(answer.content, answer.status_code, _passed_on(answer.headers))

    async def info(request: Request) -> Response:
        return JSONResponse({**describe(request.query_params.get("key", "")), "time": time.time()})

    routes = [Route("/v1/fleet/{call}", forward, methods=["POST"]), Route(INFO_PATH, info), *_doorbell(bundle)]
    config = uvicorn.Config(
        Starlette(routes=routes),
        ssl_certfile=bundle.certificate,
        ssl_keyfile=bundle.key,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_STOP_SECONDS,
    )
    logging.getLogger("uvicorn").addHandler(logging.NullHandler())  # it reports connections that devices leave open
    config.load()
    server = uvicorn.Server(config)
    with _listening(bundle) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), name="fedext-gateway", daemon=True)
        thread.start()
        try:
            yield
        finally:
            server.should_exit = True
            thread.join(4 * _STOP_SECONDS)


def _doorbell(bundle: ServerBundle) -> Iterator[Route]:
    """It asks for no signature. Only a node knows its random id, and the answer is a single bit."""
    if not flower.knows_fleet_api():
        return
    from fedext.deploy.server.doorbell import Doorbell

    bell = Doorbell(bundle.database)

    async def wait(request: Request) -> Response:
        has_work = await bell.wait(request.path_params["node"], DOORBELL_SECONDS)
        return Response(status_code={True: 200, False: 204, None: 503}[has_work])

    yield Route(DOORBELL_PATH + "/{node:int}", wait)


async def _slices(content: bytes) -> AsyncIterator[bytes]:
    """Given all at once, uvicorn would count the connection as idle while a slow link still carries it."""
    for start in range(0, len(content), _SLICE_BYTES):
        yield content[start : start + _SLICE_BYTES]


def _passed_on(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name.lower() not in _OF_ONE_CONNECTION}


def _listening(bundle: ServerBundle) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in bundle.listen else socket.AF_INET
        return socket.create_server((bundle.listen, bundle.port), family=family)
    except OSError as error:
        where = address(bundle.listen, bundle.port)
        raise RunError(f"Cannot listen on {where}: {error.strerror}. Free the port, or change server.toml.") from None
