"""The peer in the speed benchmark: HTA loads a job and gives its breakdowns, overlap and stragglers."""

import sys

from hta.trace_analysis import TraceAnalysis

if __name__ == "__main__":
    analysis = TraceAnalysis(trace_dir=sys.argv[1])
    print(analysis.get_temporal_breakdown(visualize=False))
    print(analysis.get_gpu_kernel_breakdown(visualize=False)[0])
    print(analysis.get_comm_comp_overlap(visualize=False))
    if analysis.get_profiler_steps():  # it knows no other kind of step
        print(analysis.get_potential_stragglers())
