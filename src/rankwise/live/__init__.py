"""A whole run, step by step: `rankwise watch`, and the long view of `analyze`.

Step records (`reading`) and collective records (`collectives`) both become a stream of `Step`s. `story` passes those
through the detectors (`levels`, `stalls`, `memory`), and `blame` and `wording` turn what they find into alerts.
`watcher` does that while the job runs, and asks for profiles.
"""
