"""The tests that `make test` leaves to `make test-thorough`, so that CI stays short.

Each is a slow variant of a test that stays, or a long search beside quicker tests of the same code. Run them after a
change to the package that they test. `make test-oldest` also runs those of recording.
"""

import re

# By file: patterns that are searched for in its tests' names.
THOROUGH = {
    "allocations/test_recorded.py": [r"real_tensors.*\[(fsdp|pipeline)"],
    "analysis/plan/test_real_reruns.py": [r"\[(ddp|fsdp)"],
    "analysis/test_findings.py": [r"random_faults\[51"],
    "analysis/test_remedies.py": [r"until_it_uses_it\[(bias_adds|garbage)"],
    "analysis/test_trace_formats.py": [r"same_verdict_and_gain\[(10|17)-"],
    "capture/test_recorder.py": ["memory_stays_flat"],
    "capture/test_steps.py": [r"a_named_function_is_the_step\[(my\.library|train\.py:in_script--torch)"],
    "checkpoint/test_checkpoint.py": [r"a_kill_at_any_stage.*\[s3"],
    "checkpoint/test_safety.py": [r"of_two_savers.*\[s3"],
    "cli/test_bench.py": [r"what_is_throttled\[node", "under_torchrun_in_subgroups"],
    "cli/test_record.py": [
        "unfinished_work",
        r"recorded_and_analysed\[(spawn|fork)",
        "one_launch_for_each_task",
        "collectives_alone_name",
    ],
    "cli/test_watch.py": ["two_hosts_share", "from_code_and_into"],
    "docs/test_examples.py": [r"examples_run\[(bench|checkpoint|collectives|comms|record|watch)\]"],
    "embedding/test_durability.py": [r"an_exit_commits.*\[(sys\.exit|1 / 0)"],
    "failures/test_standstill.py": [
        "a_later_run",
        r"others_wait_for.*\[record",
        r"on_a_lock.*\[(watch|record-start)",
        r"mp_spawn_hides.*\[sleeps",
    ],
    "frameworks/test_frameworks.py": [r"deepspeed.*\[3", "lightning"],
    "graph/test_executor.py": ["ten_thousand_runs"],
    "history/test_check.py": ["thousands_of_steady_series"],
    "history/test_dashboard.py": ["firefox-static", r"two_commits.*\[firefox"],
    "history/test_store.py": [r"read_at_once\[s3"],
    "inputs/test_remote.py": ["past_a_thousand"],
    "kernels/test_cpu.py": ["one_compiled_graph", r"losses\[torch\.float16"],
    "parallel/test_checker.py": ["every_operator_in_the_table"],
    "parallel/test_rules.py": ["two_mesh_dimensions"],
    "parallel/test_rules_against_dense.py": ["mean_losses"],
    "report/test_html.py": ["a_thousand_ranks", r"the_timeline_zooms\[firefox"],
    "test_public_traces.py": ["what_holds_on_every_input"],
    "test_real_jobs.py": [r"a_planted_fault.*(--ranks 4|rotating_gc)"],
}


def is_thorough(node_id):
    file, _, name = node_id.removeprefix("tests/").partition("::")
    return any(re.search(pattern, name) for pattern in THOROUGH.get(file, ()))
