"""A state machine that is defined by a table of transitions."""

from collections.abc import Mapping
from enum import Enum
from typing import Generic, TypeVar

StateT = TypeVar("StateT", bound=Enum)
TriggerT = TypeVar("TriggerT", bound=Enum)

# table[state][trigger] is the next state. A pair that is not listed is not allowed.
Transitions = Mapping[StateT, Mapping[TriggerT, StateT]]


class StateMachine(Generic[StateT, TriggerT]):
    """Holds a current state, which changes only as its table allows."""

    __slots__ = ("_table", "state")

    def __init__(self, table: Transitions[StateT, TriggerT], state: StateT) -> None:
        self._table = table
        self.state = state

    def allows(self, trigger: TriggerT) -> bool:
        return trigger in self._table[self.state]

    def fire(self, trigger: TriggerT) -> tuple[StateT, StateT]:
        """Takes the transition, and returns the old state and the new one."""
        old = self.state
        if (new := self._table[old].get(trigger)) is None:
            raise RuntimeError(f"{trigger} is not allowed in state {old}")
        self.state = new
        return old, new
