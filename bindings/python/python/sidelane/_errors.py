"""The ways in which a call ends without a response. All other errors are Python's own."""


class CallError(Exception):
    """A call got no response. If `in_doubt`, the server may have carried it out all the same."""

    def __init__(self, text: str, in_doubt: bool) -> None:
        super().__init__(text)
        self.in_doubt = in_doubt

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.in_doubt)


class CallTimeoutError(CallError, TimeoutError):
    """The call's timeout has passed."""


class CallConnectionError(CallError, ConnectionError):
    """The call's connection has closed, or could not take it."""


class CallFailedError(CallError):
    """The server has answered with a failure."""

    def __init__(self, code: int, text: str) -> None:
        super().__init__(f"the server failed the call with code {code}: {text}", False)
        self.code = code
        self.text = text

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.code, self.text)
