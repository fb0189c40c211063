"""Batched gets and puts of 128 floats, beside RocksDB and LMDB, with no sync or write-ahead log.

    pip install rocksdict lmdb
    python -m benchmarks.embedding [--rows 300000] [--cache-mib 256] [--alone]

To measure a table larger than memory, run it in a control group with a memory limit.

Target: twice as fast as the better of the two peers. A table larger than memory gets rows 3 times as fast as it would
one after another.
"""

import argparse
import tempfile
import time
from statistics import median
from unittest import mock

import numpy as np

from rankwise.embedding import Table, cache

DIM, BATCH = 128, 4096


def ours(folder, cache_bytes):
    table = Table(folder, DIM, cache_bytes=cache_bytes)
    return table.get, table.put, table


def keys_of(ids):
    return ids.astype(">i8").view("V8").tolist()


def rocksdb(folder, _):
    from rocksdict import Options, Rdict, WriteBatch, WriteOptions

    store, options = Rdict(folder, Options(raw_mode=True)), WriteOptions()
    options.disable_wal = True

    def put(ids, rows):
        batch = WriteBatch(raw_mode=True)
        for key, row in zip(keys_of(ids), rows.view(f"V{4 * DIM}")[:, 0].tolist(), strict=True):
            batch.put(key, row)
        store.write(batch, options)

    return lambda ids: np.frombuffer(b"".join(store.get(keys_of(ids))), np.float32), put, store


def lmdb(folder, _):
    import lmdb

    store = lmdb.open(folder, map_size=1 << 36, sync=False, metasync=False, readahead=False)

    def get(ids):
        with store.begin(buffers=True) as reading:
            return np.frombuffer(b"".join(map(reading.get, keys_of(ids))), np.float32)

    def put(ids, rows):
        with store.begin(write=True) as writing:
            writing.cursor().putmulti(zip(keys_of(ids), rows.view(f"V{4 * DIM}")[:, 0].tolist(), strict=True))

    return get, put, store


def rate(action, batches, *more):
    """In thousands of rows a second."""
    began = time.perf_counter()
    for batch in batches:
        action(batch, *more)
    return BATCH * len(batches) / (time.perf_counter() - began) / 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=300_000)
    parser.add_argument("--cache-mib", type=int, default=256)
    parser.add_argument("--batches", type=int, default=100)
    parser.add_argument("--alone", action="store_true")
    options, random = parser.parse_args(), np.random.default_rng(0)
    ids, rows = np.sort(random.integers(2**62, size=options.rows)), random.random((BATCH, DIM), np.float32)
    batches, other_batches = (
        [np.sort(random.choice(ids, BATCH, replace=False)) for _ in range(options.batches)] for _ in range(2)
    )
    for make in (ours,) if options.alone else (ours, rocksdb, lmdb):
        with tempfile.TemporaryDirectory() as folder:
            get, put, store = make(folder, options.cache_mib << 20)
            for at in range(0, len(ids), BATCH):
                put(ids[at : at + BATCH], rows[: len(ids) - at])
            get(batches[0])
            if make is ours:
                with mock.patch.object(cache, "_WILL_NEED", None):
                    print(f"ours, reading one row after another: get {rate(get, other_batches):,.0f}")
            rates = [rate(get, batches), rate(put, batches, rows)]
            print(f"{make.__name__}: get {rates[0]:,.0f}, put {rates[1]:,.0f} thousand rows a second", flush=True)
            if make is ours:
                times = [(time.perf_counter(), store.snapshot(), time.perf_counter())[::2] for _ in range(100)]
                print(f"  snapshot: {1e6 * median(end - start for start, end in times):.0f} us")
            store.close()


if __name__ == "__main__":
    main()
