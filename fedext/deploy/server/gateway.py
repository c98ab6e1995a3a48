"""The one port that devices see.

From Flower 1.40 on, a SuperLink serves devices and operators on the same port, and only devices must prove who they
are. Anyone who reached it could register a key, or submit an app and so run code on the server and on every device.
So the SuperLink listens on loopback, and this passes on the calls of devices alone.
"""

import logging
import re
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import httpx
import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from fedext.core.errors import RunError
from fedext.deploy.bundles import INFO_PATH, ServerBundle, address

_CALL = re.compile(r"[a-z-]+")
_OF_ONE_CONNECTION = {"connection", "keep-alive", "host", "content-length", "transfer-encoding", "upgrade", "date"}
_MAX_BODY_BYTES = 64 * 2**20  # Flower sends arrays in pieces of 5 MiB
_UPSTREAM_SECONDS = 120.0
_STOP_SECONDS = 2


@contextmanager
def gateway(bundle: ServerBundle, superlink: str, describe: Callable[[str], Mapping[str, Any]]) -> Iterator[None]:
    """Serve in a thread. `describe` answers a device's check, given its key's fingerprint."""
    trust = ssl.create_default_context(cafile=bundle.authority)
    upstream = httpx.AsyncClient(
        base_url=f"https://{superlink}", verify=trust, timeout=_UPSTREAM_SECONDS, trust_env=False
    )

    async def forward(request: Request) -> Response:
        if not _CALL.fullmatch(call := request.path_params["call"]):
            return Response(status_code=404)
        body = bytearray()
        try:
            async for chunk in request.stream():
                body += chunk
                if len(body) > _MAX_BODY_BYTES:
                    return Response(status_code=413)
            answer = await upstream.post(f"/v1/fleet/{call}", content=bytes(body), headers=_passed_on(request.headers))
        except (httpx.HTTPError, ClientDisconnect):
            return Response(status_code=503)  # which a SuperNode retries
        return Response(answer.content, answer.status_code, _passed_on(answer.headers))

    async def info(request: Request) -> Response:
        return JSONResponse({**describe(request.query_params.get("key", "")), "time": time.time()})

    config = uvicorn.Config(
        Starlette(routes=[Route("/v1/fleet/{call}", forward, methods=["POST"]), Route(INFO_PATH, info)]),
        ssl_certfile=bundle.certificate,
        ssl_keyfile=bundle.key,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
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
            thread.join(2 * _STOP_SECONDS)


def _passed_on(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name.lower() not in _OF_ONE_CONNECTION}


def _listening(bundle: ServerBundle) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in bundle.listen else socket.AF_INET
        return socket.create_server((bundle.listen, bundle.port), family=family)
    except OSError as error:
        where = address(bundle.listen, bundle.port)
        raise RunError(f"Cannot listen on {where}: {error.strerror}. Free the port, or change server.toml.") from None
