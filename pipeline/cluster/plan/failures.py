"""The two ways in which planning fails."""

from pipeline.errors import RingError


class DoesNotFit(RingError):
    """Not even streaming fits the model in these machines, which lack `missing` bytes."""

    def __init__(self, message: str, missing: int) -> None:
        super().__init__(message)
        self.missing = missing

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.missing)


class Unreachable(RingError):
    """The member at `address` could not be profiled."""

    def __init__(self, message: str, address: str) -> None:
        super().__init__(message)
        self.address = address

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.address)
