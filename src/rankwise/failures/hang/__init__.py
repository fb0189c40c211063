"""Who a stuck job waits for, and why."""
