"""Errors meant for users. Each message names the cause and the remedy."""


class PrefixStoreError(Exception):
    """Something the user can put right. The message says what and how."""


class UsageError(PrefixStoreError):
    """Options that contradict each other or cannot be understood."""


class DamageError(PrefixStoreError):
    """Stored bytes are not what was written."""

    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(f"{problem} {remedy}".rstrip())
        self.problem = problem


class UnsupportedError(PrefixStoreError):
    """An engine on which a hit could not be trusted."""


class NotListeningError(PrefixStoreError):
    """Nothing takes connections at a server's address, as while it starts."""


class DiskFullError(PrefixStoreError):
    """A write failed for lack of room, and changed nothing."""


class SupersededError(PrefixStoreError):
    """A state was removed, or replaced by other bytes, since it was looked up."""


class RefusedError(PrefixStoreError):
    """vLLM would not take a request, though it may take others."""

    def __init__(self, message: str, status: int = 400, parameter: object = None) -> None:
        """`parameter` is what vLLM names as the cause, if it does."""
        self.cause, self.status, self.parameter = message, status, parameter
        how = "is too busy, and refused" if self.is_passing else "refused"
        super().__init__(f"vLLM {how} the request ({status}): {message[:400]}")

    @property
    def is_passing(self) -> bool:
        """The server is too busy, and has nothing against the request."""
        return self.status in (408, 429, 502, 503, 504)

    @property
    def is_too_long(self) -> bool:
        return self.parameter in ("input_text", "input_tokens")

    @property
    def is_for_want_of_a_tool_parser(self) -> bool:
        """It has no code, so these are the words of vLLM's Python front end, and its Rust one."""
        return "--tool-call-parser" in self.cause or "tool parsing is disabled" in self.cause
