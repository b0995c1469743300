"""Describes the bodies at /docs. FastAPI cannot see them, since `Intake` parses them."""

from typing import Any

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema

from router.api.bodies import rollouts
from router.api.bodies.base import Body
from router.api.bodies.generating import ChatBody, CompletionBody
from router.api.bodies.reading import DetokenizeBody, EmbeddingBody, TokenizeBody

BODIES = (ChatBody, CompletionBody, EmbeddingBody, TokenizeBody, DetokenizeBody)
_OPERATORS_BODIES = (
    rollouts.ChangeBody,
    rollouts.PauseBody,
    rollouts.SleepBody,
    rollouts.WakeBody,
    rollouts.AbortBody,
    rollouts.FolderBody,
    rollouts.BeginBody,
    rollouts.BucketBody,
    rollouts.SchedulerBody,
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
