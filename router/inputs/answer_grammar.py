"""The interface of the grammars that follow from an `AnswerFormat`."""

from abc import ABC, abstractmethod

from baton.core.errors import RequestError
from router.inputs.json_schemas import JsonSchema


class AnswerGrammar(ABC):
    """Builds the grammar of all that follows the reasoning.

    Tools are added first. Then one of the other methods returns the grammar.
    """

    @abstractmethod
    def add_tool(self, name: str, schema: JsonSchema, *, is_strict: bool) -> None: ...

    @abstractmethod
    def calls(self) -> str:
        """Allows only calls."""

    @abstractmethod
    def calls_or_json(self, schema: JsonSchema) -> str:
        """Allows calls, or else JSON that fits `schema`."""

    @abstractmethod
    def text_then_calls(self) -> str:
        """Allows any text, in which calls must be well formed, and come last."""

    @abstractmethod
    def text_in(self, grammar: str) -> str:
        """Allows only an answer whose text follows another llguidance grammar."""


def cannot_write(what: str) -> RequestError:
    return RequestError(
        f"tools cannot be enforced: this model's format of calls has no place for {what}",
        param="tools",
    )
