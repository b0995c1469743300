"""A client's links to images and videos, and the files that `data:` URLs hold."""

import binascii
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from baton.core.errors import MediaError, RequestError

MAX_DOWNLOADS = 1024
MAX_URL_CHARACTERS = 16_384  # of one that is not a `data:` URL


class MediaLink(NamedTuple):
    """The URL of an image or a video in a request."""

    field: str  # where the body has it, for errors
    url: str
    is_video: bool
    high_detail: bool = False

    @property
    def is_data_url(self) -> bool:
        return self.url[:5].lower() == "data:"

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Turns a `MediaError` into a `RequestError` that names this link's field."""
        try:
            yield
        except MediaError as error:
            raise RequestError(f"{self.field}: {error}", param=self.field) from error


def remote_links(links: Sequence[MediaLink]) -> list[MediaLink]:
    """Returns the links that are not `data:` URLs, after checking their number and lengths."""
    remote = [link for link in links if not link.is_data_url]
    for count, link in enumerate(remote, 1):
        with link.named_in_errors():
            if count > MAX_DOWNLOADS:
                raise MediaError(f"a request may link to {MAX_DOWNLOADS:,} files, and no more")
            if len(link.url) > MAX_URL_CHARACTERS:
                raise MediaError(
                    f"the URL has {len(link.url):,} characters; "
                    f"the limit is {MAX_URL_CHARACTERS:,} unless it begins with data:"
                )
    return remote


def decode_data_url(url: str) -> bytes:
    """Returns the file in a `data:` URL. Its media type is ignored: clients often get it wrong."""
    header, _, payload = url.partition(",")
    try:
        data = unquote_to_bytes(payload)
        if not header.lower().endswith(";base64"):
            return data
        return binascii.a2b_base64(data.translate(bytes.maketrans(b"-_", b"+/")) + b"==")
    except ValueError as error:
        raise MediaError(f"the URL is malformed: {error}") from error


def check_size(size_bytes: int, max_bytes: int) -> None:
    if size_bytes > max_bytes:
        raise MediaError(
            f"the request's files have at least {size_bytes:,} bytes; "
            f"--max-media-bytes is {max_bytes:,}"
        )
