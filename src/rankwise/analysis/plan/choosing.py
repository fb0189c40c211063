"""Finds the groups that a user names."""

import numpy as np

from rankwise.analysis.plan.plans import GroupChoice
from rankwise.analysis.study import Study
from rankwise.core.arrays import Mask
from rankwise.core.errors import RankwiseError
from rankwise.core.text import listing, numbered

_MOST_GROUPS_NAMED = 6  # in an error's hint


def groups_named(study: Study, wanted: GroupChoice) -> Mask:
    """By group."""
    job, layout = study.job, study.layout
    if isinstance(wanted, str):
        names = zip((group.name for group in job.groups), layout.labels, layout.purposes, strict=True)
        fits = [wanted in (name, label) or wanted.lower() in ("all", purpose) for name, label, purpose in names]
    else:
        fits = [set(group.members or ()) == set(wanted) for group in job.groups]
    if not any(fits):
        name = wanted if isinstance(wanted, str) else numbered("rank", wanted)
        raise RankwiseError(f"No group matches {name}. {_hint(study)}")
    return np.array(fits, bool)


def _hint(study: Study) -> str:
    if not study.job.groups:
        return "The traces hold no collectives."
    known = []
    for group in study.job.groups:
        if group.members:
            ranks = numbered("rank", group.members)
            known.append(f"{ranks} (named {group.name})" if group.name else ranks)
    choices = listing([*sorted(set(map(str, study.layout.purposes))), "all"])
    here = "; ".join(known[:_MOST_GROUPS_NAMED]) or "none known"
    return f"Give its ranks, its name, or one of {choices}. Groups here: {here}."
