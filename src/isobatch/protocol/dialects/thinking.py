"""Telling a reasoning model's thought from its answer."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

OPENING, CLOSING = "<think>", "</think>"
# What chat templates call the switch.
SWITCHES = ("enable_thinking", "thinking")
# gpt-oss begins each message by naming a channel. This one is for the answer itself.
CHANNEL, UNADDRESSED, FINAL = "<|channel|>", "<|start|>assistant", "<|channel|>final<|message|>"


class ThinkTokens(NamedTuple):
    opening: int
    closing: int


class Phase(Enum):
    MAY_THINK = 0
    THINKING = 1
    ANSWERING = 2


def settle(chat: str, switched_off: bool) -> tuple[str, Phase]:
    """The chat, and the phase that it leaves the model in. Some templates always open a thought."""
    end = chat.rstrip()
    if end.endswith(OPENING):
        return (f"{chat}\n{CLOSING}\n\n", Phase.ANSWERING) if switched_off else (chat, Phase.THINKING)
    return chat, Phase.ANSWERING if switched_off or end.endswith(CLOSING) else Phase.MAY_THINK


@dataclass
class Thought:
    tokens: ThinkTokens | None
    phase: Phase

    def takes(self, token: int) -> bool:
        """Moves past the token, and says whether it belongs to the thought."""
        if self.tokens and self.phase is Phase.THINKING:
            self.phase = Phase.ANSWERING if token == self.tokens.closing else Phase.THINKING
            return True
        opens = bool(self.tokens and self.phase is Phase.MAY_THINK and token == self.tokens.opening)
        self.phase = Phase.THINKING if opens else Phase.ANSWERING
        return opens
