"""A blocking GET for health checks. It takes no proxy, imports little, and raises the socket's own errors."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse

TIMEOUT_S = 5
NO_ANSWER = (OSError, HTTPException)


@contextmanager
def get(origin: str, path: str, *, authorization: str | None = None) -> Iterator[HTTPResponse]:
    with closing(HTTPConnection(origin.removeprefix("http://"), timeout=TIMEOUT_S)) as connection:
        connection.request("GET", path, headers={"Authorization": authorization} if authorization else {})
        yield connection.getresponse()
