"""The failure of one video, which never stops a batch."""

__all__: list[str] = []


class VideoError(Exception):
    """This video gives no evidence. The message is the cause, without the file's name."""


def printable(name: object) -> str:
    """A file's name need not be valid text, as in an archive made under another encoding."""
    return str(name).encode(errors="replace").decode()
