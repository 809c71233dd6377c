"""The dashboard's HTTP routes, all read-only. The page uses relative paths, so it works under any sub-path."""

import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import uvicorn
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from swarmpulse.peers.coordinator.store.run_store import RunStore
from swarmpulse.peers.dashboard.closing_notice import ClosingNotice
from swarmpulse.peers.dashboard.connections import MAX_CONNECTIONS, IdleTimeoutProtocol
from swarmpulse.peers.dashboard.feed import Feed, NotFound
from swarmpulse.peers.dashboard.metrics import exposition
from swarmpulse.peers.dashboard.queries import EventQuery, HistoryQuery, OnePeerQuery, PeerQuery, RunQuery
from swarmpulse.swarm.runtime.errors import SwarmpulseError

Query = TypeVar("Query", bound=RunQuery)

_HEADERS = [
    ("Content-Security-Policy", "default-src 'self'; base-uri 'none'; form-action 'none'"),
    ("X-Content-Type-Options", "nosniff"),
    ("Cache-Control", "no-cache"),
]


def serve(stores: Sequence[RunStore], listener: socket.socket, notice: ClosingNotice | None = None) -> None:
    """Serve the dashboard on `listener` until the process is interrupted."""
    config = uvicorn.Config(
        _app(list(map(Feed, stores)), notice),
        http=IdleTimeoutProtocol,
        log_level="error",
        access_log=False,
        headers=_HEADERS,
        server_header=False,
        lifespan="off",
        ws="none",
        limit_concurrency=MAX_CONNECTIONS + 1,
        timeout_graceful_shutdown=1,
    )
    uvicorn.Server(config).run([listener])


def _app(feeds: Sequence[Feed], notice: ClosingNotice | None) -> Starlette:
    def route(path: str, model: type[Query], answer: Callable[[Feed, Query], Any]) -> Route:
        async def endpoint(request: Request) -> Response:
            query = model.model_validate(dict(request.query_params))
            if query.run >= len(feeds):
                raise NotFound(f"run: there are {len(feeds)}, counted from 0.")
            if notice is not None and model is PeerQuery:
                notice.note_visit()
            result = answer(feeds[query.run], query)
            return result if isinstance(result, Response) else JSONResponse(result)

        return Route(path, endpoint)

    async def runs(request: Request) -> Response:
        return JSONResponse({"runs": _named(feeds), "closes": notice is not None})

    async def closing(request: Request) -> Response:
        return JSONResponse({"dashboard": await notice.wait() if notice else "open"})

    routes = [
        route("/api/status", PeerQuery, Feed.status),
        route("/api/peer", OnePeerQuery, Feed.peer),
        route("/api/history", HistoryQuery, Feed.history),
        route("/api/events", EventQuery, Feed.events),
        route("/healthz", RunQuery, _health),
        route("/metrics", RunQuery, _metrics),
        Route("/api/runs", runs),
        Route("/api/closing", closing),
        Mount("/", StaticFiles(directory=Path(__file__).parent / "static", html=True)),
    ]
    compression = Middleware(GZipMiddleware, compresslevel=3)
    refusals = dict.fromkeys([SwarmpulseError, NotFound, ValidationError], _refusal)
    return Starlette(routes=routes, middleware=[compression], exception_handlers=refusals)


def _named(feeds: Sequence[Feed]) -> list[dict[str, Any]]:
    """Each run's display name and start time. Runs that share an ID are told apart by their folders."""
    ids = [feed.spec().run_id for feed in feeds]
    return [
        {
            "name": f"{run_id} ({feed.folder_name})" if ids.count(run_id) > 1 else run_id,
            "started_at": feed.spec().started_at,
        }
        for run_id, feed in zip(ids, feeds, strict=True)
    ]


def _health(feed: Feed, query: RunQuery) -> Response:
    status = feed.current()
    stale = feed.is_stale(status)
    body = {"ok": not stale, **status.model_dump(include={"state", "complete", "updated_at"})}
    return JSONResponse(body, 503 if stale else 200)


def _metrics(feed: Feed, query: RunQuery) -> Response:
    return Response(exposition(feed.current()), media_type="text/plain; version=0.0.4")


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return JSONResponse({"error": f"{first['loc'][0]}: {first['msg']}"}, 400)
    if isinstance(error, NotFound):
        return JSONResponse({"error": str(error)}, 404)
    return JSONResponse({"error": "The run's state folder cannot be read."}, 503)  # `error` would reveal its path
