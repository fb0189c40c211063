"""The detectors, in the order that they run. Each has its own module, with its thresholds and its advice.

A detector is a function from a `Ledger` to suspects. It sees only the time that those before it left unexplained, so
the more specific a cause, the earlier its detector stands.
"""

from collections.abc import Callable, Iterator

from rankwise.analysis.findings.detectors.absent_ranks import find_late_absent_ranks
from rankwise.analysis.findings.detectors.bubble import find_bubble
from rankwise.analysis.findings.detectors.communication import find_exposed_communication
from rankwise.analysis.findings.detectors.experts import find_uneven_routing
from rankwise.analysis.findings.detectors.extra_work import find_extra_work
from rankwise.analysis.findings.detectors.host import find_host_syncs, find_launch_bound
from rankwise.analysis.findings.detectors.kernels import find_kernel_costs
from rankwise.analysis.findings.detectors.links import find_slow_links
from rankwise.analysis.findings.detectors.replaceable import find_replaceable
from rankwise.analysis.findings.detectors.sporadic import find_occasional_stragglers, find_rotating_delays
from rankwise.analysis.findings.detectors.stages import find_slow_stages
from rankwise.analysis.findings.detectors.stalls import find_stalls
from rankwise.analysis.findings.detectors.stragglers import find_stragglers
from rankwise.analysis.findings.detectors.uneven_work import find_uneven_work
from rankwise.analysis.findings.detectors.unexplained import find_unexplained_waits
from rankwise.analysis.findings.ledger import Ledger
from rankwise.analysis.findings.suspect import Suspect

Detector = Callable[[Ledger], Iterator[Suspect]]

DETECTORS: tuple[Detector, ...] = (
    # Faults of some ranks.
    find_uneven_routing,
    find_stragglers,
    find_extra_work,
    find_occasional_stragglers,
    find_uneven_work,
    find_rotating_delays,
    find_slow_stages,
    find_slow_links,
    find_late_absent_ranks,
    find_stalls,
    # Whatever imbalance those leave.
    find_unexplained_waits,
    # Costs of all ranks alike.
    find_exposed_communication,
    find_launch_bound,
    find_host_syncs,
    find_bubble,
    find_kernel_costs,
    find_replaceable,
)
