"""Simulated GPU jobs with planted faults, written as Kineto traces. Nothing here imports rankwise."""

from tests.simulator.jobs import Fault, Job, Noise
from tests.simulator.kineto import Style, write_traces
from tests.simulator.runs import simulate, true_gain_us

__all__ = ["Fault", "Job", "Noise", "Style", "simulate", "true_gain_us", "write_traces"]
