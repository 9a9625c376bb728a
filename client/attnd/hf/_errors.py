"""How attnd says that it cannot serve a model."""


class Unsupported(NotImplementedError, ValueError):
    """The model needs something that attnd does not do. The message gives the way out."""


class NotOffloaded(UserWarning):
    """The result is right, but some attention, or some keys and values, stay in this process."""


class NotReused(UserWarning):
    """The result is right, but the prompt is computed in full, and is not published."""


class NotReusable(Exception):
    """Something unknown may decide the keys. Callers see its message in a NotReused warning."""
