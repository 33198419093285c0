"""Writes progressive JPEGs with any scan script, unlike Pillow (ITU-T T.81, annex G)."""

import collections
import heapq
import itertools
import struct
from typing import NamedTuple

import numpy as np


class Scan(NamedTuple):
    components: tuple
    first: int
    last: int
    previous_shift: int  # 0 in the first scan of a band.
    shift: int
    restart_mcus: int = 0


def generate_script(rng, component_count):
    """Returns a random complete script of at most 32 scans."""
    while True:
        shifts, script = np.full((component_count, 64), -1), []
        while shifts.any():
            component, first = map(int, rng.choice(np.argwhere(shifts)))
            row = shifts[component]
            first = first if row[0] >= 0 and (not row[0] or rng.random() < 0.7) else 0
            components, last, previous = (component,), first, int(row[first])
            if first:
                while first > 1 and row[first - 1] == previous:
                    first -= 1
                end = 63 if rng.random() < 0.6 else rng.integers(first, 64)
                last = first
                while last < end and row[last + 1] == previous:
                    last += 1
            else:
                others = np.flatnonzero(shifts[:, 0] == previous).tolist()
                components = tuple(c for c in others if c == component or rng.random() < 0.6)
            shift = previous - 1 if previous > 0 else int(rng.choice([0, 0, 1, 1, 2, 4]))
            shifts[components, first : last + 1] = shift
            restart_mcus = int(rng.choice([0, 0, 0, 1, 5, 40]))
            script.append(Scan(components, first, last, max(previous, 0), shift, restart_mcus))
        if len(script) <= 32:
            return script


def encode_progressive_jpeg(rng, width, height, sampling, script):
    """Encodes random coefficients. `sampling` has the luma factors, or is None for grey."""
    factors = [sampling, (1, 1), (1, 1)] if sampling else [(1, 1)]
    columns, rows = -(-width // (8 * factors[0][0])), -(-height // (8 * factors[0][1]))
    planes = [_generate_coefficients(rng, rows * v, columns * h) for h, v in factors]
    frame = struct.pack(">BHHB", 8, height, width, len(factors))
    frame += b"".join(bytes([i + 1, 16 * h + v, 0]) for i, (h, v) in enumerate(factors))
    quant_table = bytes([0, *rng.integers(1, 3, 64)])
    parts = [b"\xff\xd8", _pack_segment(0xDB, quant_table), _pack_segment(0xC2, frame)]
    for scan in script:
        if scan.components == (0,):
            cells = itertools.product(range(-(-height // 8)), range(-(-width // 8)))
            mcus = [[(0, planes[0][y][x])] for y, x in cells]
        else:
            mcus = [
                [
                    (c, planes[c][y * factors[c][1] + dy][x * factors[c][0] + dx])
                    for c in scan.components
                    for dy, dx in np.ndindex(factors[c][::-1])
                ]
                for y, x in np.ndindex(rows, columns)
            ]
        parts += _encode_scan(rng, scan, mcus)
    return b"".join([*parts, b"\xff\xd9"])


def _generate_coefficients(rng, row_count, column_count):
    """Mixes empty, sparse and full blocks, in zigzag order."""
    shape = row_count, column_count, 64
    densities = rng.choice([0, 0.02, 0.2, 1], (*shape[:2], 1), p=rng.dirichlet([0.5] * 4))
    blocks = (rng.laplace(0, 6, shape) * (rng.random(shape) < densities)).astype(int)
    blocks[..., 0] = rng.integers(-500, 500, shape[:2])
    return blocks.tolist()


def _pack_segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def _encode_scan(rng, scan, mcus):
    encode_blocks = _encode_ac if scan.first else _encode_dc
    step = scan.restart_mcus or len(mcus)
    intervals = [
        list(encode_blocks(scan, itertools.chain(*mcus[start : start + step])))
        for start in range(0, len(mcus), step)
    ]
    table_ids = dict(zip(scan.components, rng.permutation(4).tolist(), strict=False))
    codes, definitions = {}, b""
    for component, table_id in table_ids.items():
        symbols = [s for c, s, _ in itertools.chain(*intervals) if c == component]
        codes[component], definition = _build_huffman_table(symbols or [0])
        definitions += bytes([16 * bool(scan.first) + table_id]) + definition
    header = [len(table_ids), *(n for c, i in table_ids.items() for n in (c + 1, 17 * i))]
    header += scan.first, scan.last, 16 * scan.previous_shift + scan.shift
    yield _pack_segment(0xC4, definitions)
    yield _pack_segment(0xDD, scan.restart_mcus.to_bytes(2))
    yield _pack_segment(0xDA, bytes(header))
    for index, tokens in enumerate(intervals):
        bits = "".join(("" if c is None else codes[c][s]) + raw for c, s, raw in tokens)
        bits += "1" * (-len(bits) % 8)
        yield bytes([0xFF, 0xD0 + (index - 1) % 8]) if index else b""
        yield int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\0")


def _build_huffman_table(symbols):
    """Returns each symbol's code, and the table's definition. Symbol 256 reserves all ones."""
    counts = collections.Counter(symbols)
    floor = len(symbols) >> 10  # Keeps every code within 16 bits.
    heap = sorted([(0, [256]), *((count + floor, [s]) for s, count in counts.items())])
    lengths = collections.Counter()
    while len(heap) > 1:
        (count_a, group_a), (count_b, group_b) = heapq.heappop(heap), heapq.heappop(heap)
        lengths.update(group_a + group_b)
        heapq.heappush(heap, (count_a + count_b, group_a + group_b))
    ordered = sorted(counts, key=lengths.get)
    codes, code = {}, 0
    for symbol in ordered:
        codes[symbol] = f"{code:016b}"[: lengths[symbol]]
        code += 1 << 16 - lengths[symbol]
    code_counts = [sum(lengths[s] == length for s in ordered) for length in range(1, 17)]
    return codes, bytes(code_counts + ordered)


def _format_value(value):
    size = abs(value).bit_length()
    return f"{(value - (value < 0)) % (1 << size):0{size}b}" if size else ""


def _encode_dc(scan, blocks):
    """Yields tokens: a component and symbol, both None if there is no code, and raw bits."""
    predictions = collections.Counter()
    for component, block in blocks:
        value = block[0] >> scan.shift
        if scan.previous_shift:
            yield None, None, str(value & 1)
        else:
            bits = _format_value(value - predictions[component])
            predictions[component] = value
            yield component, len(bits), bits


def _encode_ac(scan, blocks):
    (component,), ended_blocks = scan.components, []  # The correction bits of each block in a run.

    def flush_run():
        if ended_blocks:
            length_bits = f"{len(ended_blocks):b}"[1:]
            yield component, 16 * len(length_bits), length_bits + "".join(ended_blocks)
            ended_blocks.clear()

    for _, block in blocks:
        values = [int(v / (1 << scan.shift)) for v in block[scan.first : scan.last + 1]]
        is_new = [abs(v) == 1 if scan.previous_shift else v != 0 for v in values]
        coded_count = max((i + 1 for i, new in enumerate(is_new) if new), default=0)
        zero_count, corrections = 0, ""
        if coded_count:
            yield from flush_run()
        for value, new in zip(values[:coded_count], is_new, strict=False):
            if new:
                bits = _format_value(value)
                yield component, 16 * zero_count + len(bits), bits + corrections
                zero_count, corrections = 0, ""
            elif value:
                corrections += str(value & 1)
            elif (zero_count := zero_count + 1) == 16:
                yield component, 0xF0, corrections
                zero_count, corrections = 0, ""
        if coded_count < len(values):
            ended_blocks.append("".join(str(v & 1) for v in values[coded_count:] if v))
    yield from flush_run()
