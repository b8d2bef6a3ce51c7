"""What can go wrong between a client and its server. An op's own errors are PyTorch's."""


class Error(RuntimeError):
    """The base of teletensor's exceptions."""


class LinkError(Error, ValueError):
    """A link is missing or malformed."""


class ConnectError(Error, ConnectionError):
    """No session could be started."""


class SessionEndedError(Error, ConnectionError):
    """The session is over and its tensors are gone. A new `connect` may work."""


class ServerSilentError(Error, TimeoutError):
    """The server is not answering. The session goes on if it answers again."""


class PeerError(Error, ConnectionError):
    """Another rank or server is lost, late, gone or not allowed. This session goes on."""
