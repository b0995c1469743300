"""The routes that a trainer calls between rollouts: pause, sleep, abort, update the weights."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from fastapi import APIRouter, Request

from baton.core.errors import RequestError
from baton.core.weight_updates import TensorSlice, TensorSpec, WeightTransportSpec
from router.api.json_encoding import Json
from router.api.openapi import describe_body
from router.api.operator import schemas
from router.api.operator.audit import audited
from router.api.request_parser import RequestParser
from router.cluster.connection import ClusterConnection
from router.control.cluster_control import ClusterControl, PauseMode
from router.control.weight_updates import UpdateOptions, WeightUpdater


def routes(cluster: ClusterConnection, control: ClusterControl, parser: RequestParser) -> APIRouter:
    api, updater = APIRouter(tags=["rollouts"]), WeightUpdater(cluster, control)

    def state() -> Json:
        desired_state = cluster.desired_state
        return {
            "is_paused": desired_state.paused,
            "is_sleeping": desired_state.is_asleep,
            "weight_version": desired_state.weights.version,
        }

    @asynccontextmanager
    async def locked_and_audited(
        http: Request, action: str, **details: str | int | None
    ) -> AsyncIterator[None]:
        """Holds the cluster's lock, and logs who asked."""
        with audited(http, action, **details):
            async with control.lock():
                yield

    async def abort_and_wait(request_ids: Iterable[str] = ()) -> None:
        cluster.abort_requests(request_ids)
        await cluster.sync()

    async def abort_all(http: Request) -> None:
        with audited(http, "an abort of every request"):
            await abort_and_wait()

    @api.get("/v1/is_paused")
    @api.get("/v1/is_sleeping")
    async def show_state() -> Json:
        return state()

    @api.post("/v1/pause", openapi_extra=describe_body(schemas.PauseBody))
    async def pause(http: Request) -> Json:
        body = await parser.parse_body_or_query(http, schemas.PauseBody)
        async with locked_and_audited(http, "a pause", mode=body.mode.value):
            await control.pause(body.mode, body.timeout_s)
        return state()

    @api.post("/v1/resume", openapi_extra=describe_body(schemas.ChangeBody))
    async def resume(http: Request) -> Json:
        body = await parser.parse_body_or_query(http, schemas.ChangeBody)
        async with locked_and_audited(http, "a resume"):
            await control.resume(body.timeout_s)
        return state()

    @api.post("/v1/sleep", openapi_extra=describe_body(schemas.SleepBody))
    async def sleep(http: Request) -> Json:
        body = await parser.parse_body_or_query(http, schemas.SleepBody)
        async with locked_and_audited(http, "a sleep", sleep_level=body.level):
            await control.sleep(body.level == 1, body.timeout_s)
        return state()

    @api.post("/v1/wakeup", openapi_extra=describe_body(schemas.WakeBody))
    async def wake(http: Request) -> Json:
        body = await parser.parse_body_or_query(http, schemas.WakeBody)
        tags = body.tags or ("weights", "kv_cache")
        async with locked_and_audited(http, "a wake-up", tags=",".join(tags)):
            await control.wake("weights" in tags, "kv_cache" in tags, body.timeout_s)
        return state()

    @api.post("/v1/abort_requests", openapi_extra=describe_body(schemas.AbortBody))
    async def abort(http: Request) -> Json:
        body = await parser.parse_body_or_query(http, schemas.AbortBody)
        ids = body.req_ids if body.request_ids is None else body.request_ids
        if body.abort_all or (ids is None and body.abort_all is None):
            await abort_all(http)
        elif ids:
            await abort_and_wait(ids)
        return state()

    @api.post("/v1/update_weights", openapi_extra=describe_body(schemas.FolderBody))
    async def update_from_folder(http: Request) -> Json:
        body = await parser.parse_body_or_query(http, schemas.FolderBody)
        async with locked_and_audited(
            http, "a weight update", path=body.path, version=body.options.version
        ):
            await updater.from_folder(body.path, body.options)
        return state()

    @api.post("/v1/update_weights/begin", openapi_extra=describe_body(schemas.BeginBody))
    async def begin_update(http: Request) -> Json:
        body = await parser.parse_body_or_query(http, schemas.BeginBody)
        tensors = [TensorSpec(**dict(tensor)) for tensor in body.tensors]
        transport = WeightTransportSpec(**dict(body.conduit))
        with audited(http, "the start of a weight update", version=body.options.version):
            update_id, world_size = await updater.begin(tensors, transport, body.options)
        return {"id": update_id, "world_size": world_size}

    @api.post(
        "/v1/update_weights/{update_id}/bucket", openapi_extra=describe_body(schemas.BucketBody)
    )
    async def take_bucket(update_id: str, http: Request) -> Json:
        body = await parser.parse_body_or_query(http, schemas.BucketBody)
        slices = (TensorSlice(**dict(part)) for part in body.slices)
        await updater.send_bucket(update_id, slices, body.size_bytes)
        return state()

    @api.post("/v1/update_weights/{update_id}/finish")
    async def finish_update(update_id: str, http: Request) -> Json:
        with audited(http, "the end of a weight update", update_id=update_id):
            await updater.finish(update_id)
        return state()

    # The routes below are FastDeploy's.

    @api.get("/clear_load_weight")
    async def clear_load_weight(http: Request) -> Json:
        body = await parser.parse_body_or_query(http, schemas.ChangeBody)
        async with locked_and_audited(http, "a sleep", sleep_level=2):
            await control.sleep(keeps_weights=False, timeout_s=body.timeout_s)
        return state()

    @api.get("/update_model_weight")
    async def update_model_weight(http: Request) -> Json:
        body = await parser.parse_body_or_query(http, schemas.ChangeBody)
        async with locked_and_audited(http, "a weight update and a wake-up"):
            await updater.from_folder("", UpdateOptions(None, PauseMode.ABORT, body.timeout_s))
            await control.wake(weights=True, pool=True, timeout_s=body.timeout_s)
        return state()

    @api.post("/controller/reset_scheduler")
    async def reset_scheduler(http: Request) -> Json:
        await abort_all(http)
        return state()

    @api.post("/controller/scheduler", openapi_extra=describe_body(schemas.SchedulerBody))
    async def control_scheduler(http: Request) -> Json:
        if not (await parser.parse_body_or_query(http, schemas.SchedulerBody)).reset:
            raise RequestError("only reset is supported; send it as true", param="reset")
        return await reset_scheduler(http)

    return api
