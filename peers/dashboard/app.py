"""The routes. All of them only read, and the page names them by relative paths, so it works under any sub-path."""

import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

import uvicorn
from pydantic import BaseModel, ValidationError
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from swarmpulse.peers.coordinator.books import Books
from swarmpulse.peers.dashboard.feed import EventQuery, Feed, HistoryQuery, PeerQuery
from swarmpulse.peers.dashboard.metrics import exposition
from swarmpulse.swarm.errors import SwarmpulseError

Query = TypeVar("Query", bound=BaseModel)

_MAX_CONNECTIONS = 500
_HEADERS = [
    ("Content-Security-Policy", "default-src 'self'; base-uri 'none'; form-action 'none'"),
    ("X-Content-Type-Options", "nosniff"),
    ("Cache-Control", "no-cache"),
]


def serve(books: Books, listener: socket.socket) -> None:
    """Runs until it is interrupted."""
    config = uvicorn.Config(
        _app(Feed(books)),
        log_level="error",
        access_log=False,
        headers=_HEADERS,
        server_header=False,
        lifespan="off",
        ws="none",
        limit_concurrency=_MAX_CONNECTIONS,
        timeout_graceful_shutdown=1,
    )
    uvicorn.Server(config).run([listener])


def _app(feed: Feed) -> Starlette:
    async def health(request: Request) -> Response:
        status = feed.current()
        stale = feed.is_stale(status)
        body = {"ok": not stale, **status.model_dump(include={"state", "complete", "updated_at"})}
        return JSONResponse(body, 503 if stale else 200)

    async def metrics(request: Request) -> Response:
        return Response(exposition(feed.current()), media_type="text/plain; version=0.0.4")

    async def unreadable(request: Request, error: Exception) -> Response:
        return JSONResponse({"error": "The run's state folder cannot be read."}, 503)  # ours would show its path

    routes = [
        Route("/api/status", _answering(PeerQuery, feed.status)),
        Route("/api/history", _answering(HistoryQuery, feed.history)),
        Route("/api/events", _answering(EventQuery, feed.events)),
        Route("/healthz", health),
        Route("/metrics", metrics),
        Mount("/", StaticFiles(directory=Path(__file__).parent / "static", html=True)),
    ]
    compression = Middleware(GZipMiddleware, compresslevel=3)
    return Starlette(routes=routes, middleware=[compression], exception_handlers={SwarmpulseError: unreadable})


def _answering(model: type[Query], answer: Callable[[Query], Any]) -> Callable[[Request], Awaitable[Response]]:
    async def route(request: Request) -> Response:
        try:
            query = model.model_validate(dict(request.query_params))
        except ValidationError as error:
            first = error.errors()[0]
            return JSONResponse({"error": f"{first['loc'][0]}: {first['msg']}"}, 400)
        return JSONResponse(answer(query))

    return route
