"""Routes each event of a node to the handlers that are registered for its type."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from baton.core.messages import Command, CommandType, Message
from baton.node.events import Action, Event, Received
from baton.node.internal_events import InternalEvent

EventT = TypeVar("EventT", bound=Event | InternalEvent)
MessageT = TypeVar("MessageT", bound=Message)

# What a handler yields: actions for the engine loop, and events for other handlers.
Effects = Iterator[Action | InternalEvent]


class EventBus:
    """Calls handlers synchronously, in the order of their registration, and collects their actions.

    An internal event is dispatched at the moment that it is yielded. So when the handler that
    yielded it resumes, all of that event's handlers have run.
    """

    def __init__(self) -> None:
        self._handlers: dict[type | CommandType, list[Callable[..., Effects | None]]] = {}
        self._actions: list[Action] = []

    def on_event(self, kind: type[EventT], handler: Callable[[EventT], Effects | None]) -> None:
        self._handlers.setdefault(kind, []).append(handler)

    def on_message(
        self, kind: type[MessageT], handler: Callable[[str, MessageT], Effects | None]
    ) -> None:
        """Registers a handler that is called with the sending peer and the message."""
        self._handlers.setdefault(kind, []).append(handler)

    def on_command(
        self, command_type: CommandType, handler: Callable[[str, Command], Effects | None]
    ) -> None:
        """Registers a message handler for one type of `Command`."""
        self._handlers.setdefault(command_type, []).append(handler)

    def dispatch(self, event: Event | InternalEvent) -> None:
        """Runs the event's handlers. A message that has none is dropped."""
        if isinstance(event, Received):
            message = event.message
            key = message.command_type if isinstance(message, Command) else type(message)
            for handler in self._handlers.get(key, ()):
                self.apply(handler(event.peer, message) or ())
        else:
            for handler in self._handlers.get(type(event), ()):
                self.apply(handler(event) or ())

    def apply(self, effects: Iterable[Action | InternalEvent]) -> None:
        """Dispatches the internal events among `effects`, and collects the actions."""
        for effect in effects:
            if isinstance(effect, InternalEvent):
                self.dispatch(effect)
            else:
                self._actions.append(effect)

    def take_actions(self) -> list[Action]:
        actions, self._actions = self._actions, []
        return actions
