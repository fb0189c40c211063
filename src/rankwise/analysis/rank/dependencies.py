"""The reasons why one piece of work comes after another."""

from enum import IntEnum


class Dependency(IntEnum):
    ORDER = 0
    LAUNCH = 1
    SYNC = 2
    COLLECTIVE = 3
    POINT_TO_POINT = 4
    ALLOCATOR = 5  # freeing device memory waits for the device
    UNRECORDED = 6  # a wait for another rank that no event shows
