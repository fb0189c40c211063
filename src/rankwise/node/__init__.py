"""What a node has, and whether it is fit for a distributed job. It needs no torch or root, and changes nothing."""

from rankwise.node.api import NodeError, examine, inventory, validate

__all__ = ["NodeError", "examine", "inventory", "validate"]
