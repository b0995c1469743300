"""Describes the bodies at /docs. FastAPI cannot see them, since `Intake` parses them."""

from typing import Any

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema

from router.api.body import Body
from router.api.openai.schemas.generation import ChatBody, CompletionBody
from router.api.openai.schemas.reading import DetokenizeBody, EmbeddingBody, TokenizeBody
from router.api.operator import schemas

BODIES = (ChatBody, CompletionBody, EmbeddingBody, TokenizeBody, DetokenizeBody)
_OPERATORS_BODIES = (
    schemas.ChangeBody,
    schemas.PauseBody,
    schemas.SleepBody,
    schemas.WakeBody,
    schemas.AbortBody,
    schemas.FolderBody,
    schemas.BeginBody,
    schemas.BucketBody,
    schemas.SchedulerBody,
)
_REFERENCE = "#/components/schemas/{model}"


def takes(kind: type[Body]) -> dict[str, object]:
    """A route's `openapi_extra`."""
    schema = {"$ref": _REFERENCE.format(model=kind.__name__)}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


class DescribedApp(FastAPI):
    def openapi(self) -> dict[str, Any]:
        if not self.openapi_schema:
            _, bodies = models_json_schema(
                [(kind, "validation") for kind in (*BODIES, *_OPERATORS_BODIES)],
                ref_template=_REFERENCE,
            )
            description = super().openapi()  # which keeps it
            components = description.setdefault("components", {})
            components.setdefault("schemas", {}).update(bodies["$defs"])
            components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
            description["security"] = [{}, {"key": []}]
        return super().openapi()
