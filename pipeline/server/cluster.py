"""/v1/cluster and /metrics. Both read what the ranks last said, and ask nobody."""

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from .cluster_status import cluster_status
from .metrics import Metrics
from .models import Models

_FRESH = {"Cache-Control": "no-store"}


def router(models: Models, metrics: Metrics) -> APIRouter:
    routes = APIRouter()

    @routes.get("/v1/cluster")
    async def cluster() -> Response:
        return JSONResponse(cluster_status(models), headers=_FRESH)

    @routes.get("/metrics")
    async def prometheus() -> Response:
        return Response(metrics.text(), media_type="text/plain; version=0.0.4", headers=_FRESH)

    return routes
