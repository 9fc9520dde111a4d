"""How long to wait before a server is asked again."""

import random
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime

ATTEMPTS = 7
FIRST_WAIT = 0.5  # seconds. It doubles with each attempt.
_LONGEST_WAIT = 300


def may_pass(status: int) -> bool:
    return status in (408, 429) or status >= 500


def wait_after(attempt: int, retry_after: str = "") -> float | None:
    """Seconds, or None if it is time to give up. `retry_after` is the header: seconds, or a date."""
    wait = FIRST_WAIT * 2 ** (attempt - 1) * random.uniform(1, 1.25)
    with suppress(ValueError):
        wait = max(wait, parsedate_to_datetime(retry_after).timestamp() - time.time())
    with suppress(ValueError):
        wait = max(wait, float(retry_after))
    return wait if attempt < ATTEMPTS and wait <= _LONGEST_WAIT else None
