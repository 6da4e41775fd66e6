"""The one error of reading and drawing a record."""


class PlotError(Exception):
    """A record cannot be drawn. The message names the cause and the cure, and is safe to print."""
