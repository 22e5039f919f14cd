"""Mutual exclusion between processes, on any file system or object store whose listings are consistent."""

import random
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from medspark.core.location import Location

_LEASE_NS = 60 * 10**9
_MAX_BACKOFF_S = 0.5
_CLAIM_PREFIX = ".claim-"


@contextmanager
def acquire_lock(directory: Location) -> Iterator[None]:
    """Hold the directory's lock for the duration of the block, which must be well below the 60 s lease.

    A process writes a claim file and lists the directory. It has the lock if no other claim exists; otherwise it
    deletes its claim and retries. A claim that is more than one lease older than its own, by the store's clock, belongs
    to a killed process and is ignored.
    """
    claim = directory / f"{_CLAIM_PREFIX}{uuid.uuid4().hex}"
    try:
        while not _try_claim(claim):
            claim.delete_recursively()
            time.sleep(random.uniform(0, _MAX_BACKOFF_S))
        yield
    finally:
        claim.delete_recursively()


def _try_claim(claim: Location) -> bool:
    claim.write(b"")
    claims = (info for info in claim.parent.list_directory() if info.base_name.startswith(_CLAIM_PREFIX))
    times_ns = {info.base_name: info.mtime_ns for info in claims}
    expiry_ns = times_ns.pop(claim.name) - _LEASE_NS
    return all(time_ns < expiry_ns for time_ns in times_ns.values())
