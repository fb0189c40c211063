"""Turns a study into findings. Start with `judge`, which drives the rest.

    ledger      Holds each rank's time that is not yet explained.
    detectors   Read the ledger in turn, and yield a `Suspect` for each thing that may be worth fixing.
    worth       Replays the job with each suspect fixed, and keeps those that gain enough.
    judge       Gives each of those its confidence and wording, and puts them in order.

The other modules are the detectors' tools.
"""
