"""What to do when the Hub says no: try again, or give the cause in one line."""

import sys
import time
from collections.abc import Callable, Iterator
from json import JSONDecodeError
from typing import TYPE_CHECKING, TypeVar

from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import parse_ratelimit_headers

if TYPE_CHECKING:
    from huggingface_hub.utils import httpx

T = TypeVar("T")
PAUSES = (2, 8, 30)  # seconds
LONGEST_PAUSE = 300  # the Hub counts requests in windows of five minutes


def chain(error: BaseException | None) -> Iterator[BaseException]:
    """The client and transformers both wrap the error that says what happened."""
    while error is not None:
        yield error
        error = error.__cause__


def response_of(error: BaseException) -> "httpx.Response | None":
    return next((link.response for link in chain(error) if isinstance(link, HfHubHTTPError)), None)


def is_disconnection(error: BaseException) -> bool:
    # By name, because the client's HTTP library differs between its versions.
    names = {kind.__name__ for link in chain(error) for kind in type(link).__mro__}
    return "TransportError" in names or any(type(link) is ConnectionError for link in chain(error))


def is_error_page(error: BaseException) -> bool:
    """In places the client parses an answer before it looks at the status, so a gateway's HTML ends
    there."""
    return isinstance(error, JSONDecodeError) and error.doc.lstrip()[:1] in ("<", "")


def is_transient(error: BaseException) -> bool:
    if (response := response_of(error)) is None:
        return is_disconnection(error) or is_error_page(error)
    return response.status_code == 429 or response.status_code >= 500


def asked_pause(error: BaseException) -> int | None:
    if (response := response_of(error)) is None:
        return None
    limit = parse_ratelimit_headers(response.headers)
    if limit and limit.remaining == 0:
        return min(limit.reset_in_seconds, LONGEST_PAUSE) + 1  # the Hub's count is in whole seconds
    seconds = response.headers.get("Retry-After", "")
    return min(int(seconds), LONGEST_PAUSE) if seconds.isdecimal() else None


def retrying(attempt: Callable[[], T]) -> T:
    """The client retries its transfers, but not its listings, repo creation or commits."""
    for pause in PAUSES:
        try:
            return attempt()
        except Exception as error:
            if not is_transient(error):
                raise
            pause = asked_pause(error) or pause
            print(f"{one_line(error)}; trying again in {pause} s", file=sys.stderr)
            time.sleep(pause)
    return attempt()


def one_line(error: BaseException) -> str:
    return " ".join((_hub_cause(error) or str(error)).split()) or type(error).__name__


def _hub_cause(error: BaseException) -> str | None:
    if any(isinstance(link, OfflineModeIsEnabled) for link in chain(error)):
        return "this needs the Hub, but HF_HUB_OFFLINE is set"
    if is_error_page(error):
        return "the Hub failed (it answered with an error page)"
    refusal = next((link for link in chain(error) if isinstance(link, HfHubHTTPError)), None)
    if refusal is None:
        return (
            f"the Hub is out of reach ({list(chain(error))[-1]})"
            if is_disconnection(error)
            else None
        )
    status, path = refusal.response.status_code, refusal.response.url.path
    repo = "/".join(path.removeprefix("/api/models").split("/")[1:3]).removesuffix("/resolve")
    said = f"{status} at {path}" + (f": {refusal.server_message}" if refusal.server_message else "")
    if isinstance(refusal, GatedRepoError):
        return f"{repo} is gated: accept its terms on its Hub page, and log in with `hf auth login`"
    if isinstance(refusal, RevisionNotFoundError):
        return f"{repo} has no such revision ({said})"
    if isinstance(refusal, RepositoryNotFoundError):
        return (
            f"{repo} is neither a folder nor a Hub repo that you can see; if it is private, "
            "run `hf auth login`"
        )
    if status == 401:
        return f"the Hub rejected the token; run `hf auth login` ({said})"
    if status == 403:
        return f"no permission: check that your account and token have this access ({said})"
    if status == 412:
        return (
            "the branch moved during the push, so nothing was committed; "
            "look at the new commit and push again"
        )
    if status == 429:
        return f"the Hub's rate limit was reached ({said})"
    return f"the Hub {'failed' if status >= 500 else 'refused the request'} ({said})"
