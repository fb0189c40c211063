"""The layout of a group's shared memory. After the header come two sides, which chunks use in turn.

A rank fills a side again only once every peer has posted the next chunk, and so has finished reading this one.
"""

# A chunk, its copy and a peer's fit in the second-level cache. From 32 to 256 KiB the speed was the same within the
# noise, and larger chunks mean fewer turns where ranks share a core.
CHUNK_BYTES = 1 << 18
BIAS_BYTES = 2 * CHUNK_BYTES  # in float32, for as many elements as a chunk of 16-bit ones has
LINE_BYTES = 128
TOKEN, BROKEN, LINES = 0, 64, LINE_BYTES  # offsets in the header

# The words of a rank's line. SIGNATURE and WINDOW have one for each side.
FLAG, SIGNATURE, WINDOW = 0, 1, 3
# The words of a rank's private state.
BASE, RANK, RANKS, SPINS, SCRATCH, CHUNKS, OFFSET, STAGE, PEER = range(9)
STATE_WORDS, BLOCK = 9, 1024

BIAS_ELSEWHERE = -1  # in place of a period or a window: this rank has a bias, and expects the first to post it

DONE, WAITING, MISMATCH = range(3)
FLOAT32, BFLOAT16, FLOAT16 = range(3)


def header_bytes(ranks: int) -> int:
    return (LINES + ranks * LINE_BYTES + 4095) // 4096 * 4096


def side_bytes(ranks: int) -> int:
    return BIAS_BYTES + ranks * CHUNK_BYTES
