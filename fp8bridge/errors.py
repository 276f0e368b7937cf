"""The exception and the warning that the library raises."""


class Error(Exception):
    """A refusal. The message names the cause and the remedy."""


class Fp8Warning(UserWarning):
    """The model runs, but not in the way that was asked for."""


class NothingToConvertError(Error):
    """The model has no layer that could run in FP8."""
