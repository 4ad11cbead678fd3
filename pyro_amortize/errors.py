"""What the package raises and warns."""


class UnsupportedModelError(ValueError):
    """The model uses a construct that cannot be handled. The message names the site and a remedy."""


class DataError(ValueError):
    """The data cannot be used. The message names the site or argument, and a remedy."""


class PosteriorWarning(UserWarning):
    """A posterior failed its checks. Its draws are still returned, and should not be trusted."""
