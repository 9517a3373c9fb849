"""The cache as the scheduler sees it: every kind of layer state, kept in step."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from hotzone.server.cache.chain import Chain, Scope, root_key


class StateKeeper(Protocol):
    """Keeps one kind of layer state: KV for all tokens, KV for a window, or snapshots of a recurrence."""

    def resumable(self, chain: Chain, limit: int) -> int:
        """The longest prefix, of at most `limit` tokens, that this kind can resume from.

        A shorter prefix need not be resumable too: a snapshot serves only its own position.
        """

    def can_open(self, chain: Chain, start: int) -> bool:
        """Whether there is room for the chain's tokens, resuming from `start`."""

    def open(self, chain: Chain, start: int) -> None:
        """Hold the states before `start`, and room for the rest."""

    def extend(self, chain: Chain, length: int) -> bool:
        """Make room for `length` tokens, if there is any to be had."""

    def publish(self, chain: Chain, length: int) -> None:
        """The states of the first `length` tokens are written, and others may reuse them."""

    def close(self, chain: Chain) -> None:
        """Stop holding the chain's states. They stay cached until their room is needed."""

    def clear(self, api_key: str | None) -> None:
        """Forget all of one key's states, with those that its open chains go on to write."""


class KVCache:
    def __init__(self, keepers: Sequence[StateKeeper], block_size: int, model_identity: str = "") -> None:
        self._keepers = keepers
        self._block_size = block_size
        self._model_identity = model_identity

    def chain(self, tokens: Iterable[int], scope: Scope) -> Chain:
        return Chain(tokens, root_key(self._model_identity, scope), self._block_size, scope)

    def resumable(self, chain: Chain, limit: int) -> int:
        """The longest prefix that every kind of layer can resume from. Asking changes nothing."""
        while True:
            lengths = {keeper.resumable(chain, limit) for keeper in self._keepers}
            limit = min(lengths)
            if len(lengths) == 1:
                return limit

    def open(self, chain: Chain, limit: int) -> int | None:
        """Reuse at most `limit` tokens and reserve room for the rest. Returns how many, or None if there is no room."""
        start = self.resumable(chain, limit)
        if not all(keeper.can_open(chain, start) for keeper in self._keepers):
            return None
        for keeper in self._keepers:
            keeper.open(chain, start)
        return start

    def extend(self, chain: Chain, length: int) -> bool:
        return all(keeper.extend(chain, length) for keeper in self._keepers)

    def publish(self, chain: Chain, length: int) -> None:
        for keeper in self._keepers:
            keeper.publish(chain, length)

    def close(self, chain: Chain) -> None:
        for keeper in self._keepers:
            keeper.close(chain)

    def clear(self, api_key: str | None) -> None:
        for keeper in self._keepers:
            keeper.clear(api_key)
