"""Data-parallel replication on FSDP2's machinery."""
