"""The errors that the agent and its backends raise."""


class AgentError(RuntimeError):
    """Base of the agent's errors."""


class AgentClosed(AgentError):
    """The agent, or one of its pools, was closed."""


class BackendUnavailable(AgentError):
    """No backend serves the URI, or the one that does cannot start."""


class TransferError(AgentError):
    """Bytes could not be read. The message names the URI and the cause."""


class TransferTimeout(TransferError):
    """A deadline passed. The transfer may still write to its buffer."""
