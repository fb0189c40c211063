"""Where in a job one `nsys` ran: its host, and its number among the job's launches.

The two tables that tell this also hold the job's environment and command line. This module alone reads them, and it
takes nothing from them but the host's name and a few whole numbers.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from rankwise.core.collectives import MOST_RANKS
from rankwise.traces.nsight.database import LAUNCH_SETTINGS, SYSTEM, Export
from rankwise.traces.values import whole_number

_VARIABLE = "PROCESS_0:ENVIRONMENT_VARIABLE"
_ARGUMENT = "PROCESS_0:ARGUMENT_"
# Each launcher's names for a launch's number and for how many there are, with the most specific launcher first.
LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("--node_rank", "--nnodes"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
)
RANKS_PER_LAUNCH = "--nproc_per_node"
_NAMES = {RANKS_PER_LAUNCH, *(name for pair in LAUNCHERS for name in pair)}
_NAMES_FOR_HOSTS = ("--nnodes", "PET_NNODES")
_SETTING = re.compile(r'([\w-]{1,40})="?(\d{1,7})"?')


class Place(NamedTuple):
    host: str | None
    numbers: dict[str, int]  # by a name in LAUNCHERS, or RANKS_PER_LAUNCH


def read_place(export: Export) -> Place:
    host = None
    if export.has(SYSTEM, "name", "value"):
        host = export.first(f"SELECT CAST(value AS TEXT) FROM {SYSTEM} WHERE name = 'Hostname'")
    numbers = {}
    names_hosts = False
    for setting in _settings(export):
        names_hosts |= setting.startswith(_NAMES_FOR_HOSTS)
        found = _SETTING.fullmatch(setting.replace("-rank", "_rank").replace("-per-", "_per_"))
        if found and found[1] in _NAMES and (number := whole_number(found[2], MOST_RANKS)) is not None:
            numbers[found[1]] = number
    if RANKS_PER_LAUNCH in numbers and not names_hosts:
        numbers["--nnodes"] = 1  # torchrun's default
    return Place(host=host or None, numbers=numbers)


def rows_of(place: Place) -> dict[str, list[tuple[str, str]]]:
    """By table: the names and values from which `read_place` reads the same place again."""
    return {
        SYSTEM: [("Hostname", place.host or "")],
        # An empty --nnodes keeps its default from being taken where the job gave a range.
        LAUNCH_SETTINGS: [
            (_VARIABLE, f"{name}={number}") for name, number in ({"--nnodes": ""} | place.numbers).items()
        ],
    }


def _settings(export: Export) -> Iterator[str]:
    """Each variable and argument as `NAME=VALUE`. An option's value may also be the argument after it."""
    if not export.has(LAUNCH_SETTINGS, "name", "value"):
        return
    previous = ""
    query = (
        f"SELECT name, CAST(value AS TEXT) FROM {LAUNCH_SETTINGS} WHERE value IS NOT NULL AND (name = ? OR name GLOB ?)"
    )
    for name, value in export.rows(query, _VARIABLE, f"{_ARGUMENT}*"):
        yield value
        if name != _VARIABLE:
            yield f"{previous}={value}"
            previous = value
