"""The routes that show operators what this router has been doing. The console polls them."""

import sys
from contextlib import suppress

from fastapi import APIRouter, Response

from baton.core.errors import RequestError
from router.api.json_encoding import encode
from router.api.operator import records
from router.api.sending import json_response
from router.observers.history import MetricsHistory
from router.requests.manager import RECENT_RECORDS, RequestManager


def routes(activity: MetricsHistory, generator: RequestManager) -> APIRouter:
    api = APIRouter()

    @api.get("/activity")
    async def show_activity(after: str = "0") -> Response:
        seen = _whole_number("after", after, sys.maxsize)
        flows = activity.bytes_per_s.items()
        shown = {
            "router": activity.id,
            "samples": [sample._asdict() for sample in activity.samples if sample.number > seen],
            "flows": [route._asdict() | {"bytes_per_s": round(rate)} for route, rate in flows],
        }
        return json_response(encode(shown))

    @api.get("/requests")
    async def list_requests(view: str = "recent", limit: str = "50") -> Response:
        if view not in records.VIEWS:
            views = ", ".join(records.VIEWS)
            raise RequestError(f"view is {view!r}; it must be one of {views}", param="view")
        most = _whole_number("limit", limit, RECENT_RECORDS)
        chosen = records.VIEWS[view](generator.records(), most)
        counted = filter(None, (generator.record(record.id) for record in chosen))
        return json_response(encode({"requests": [records.summary(each) for each in counted]}))

    return api


def _whole_number(name: str, text: str, most: int) -> int:
    with suppress(ValueError):
        if 0 <= int(text) <= most:
            return int(text)
    raise RequestError(f"{name} is {text!r}; it must be from 0 to {most:,}", param=name)
