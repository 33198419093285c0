// Indexes the start of each 8x8 block of a baseline JPEG, and checks that none is missing.
//
// A thread block handles one file, and each thread decodes the Huffman codes of one chunk. A chunk
// can start inside a code, so the thread decodes speculatively, and then again from where the
// previous thread ended, until no start changes. Huffman codes are self-synchronising, so most
// threads make two passes. A final pass writes the index.

constexpr unsigned MIN_CHUNK_BITS = 8 * 32;
constexpr unsigned SPECULATIVE_BITS = 8 << 10;  // Enough of a chunk's end to synchronise.
// A flat area can repeat a pattern that never synchronises, and is then decoded serially, one chunk
// in each iteration. A file with more such bits than this falls back to the CPU.
constexpr unsigned MAX_SERIAL_BITS = 8 * (256 << 10);

__device__ Code create_code(int code_bits, int symbol, bool is_dc) {
    const int zeros = symbol >> 4, value_bits = symbol & 15;
    if (is_dc) return Code::create_dc(code_bits, symbol);
    if (!symbol) return Code::pack(code_bits, 0, Code::END_OF_BLOCK);
    if (value_bits ? value_bits <= 10 : zeros == 15)
        return Code::pack(code_bits, value_bits, zeros + 1);
    return Code::create_invalid();
}

// The DC tables, the AC tables, and AC tables whose entries cover a group of consecutive codes.
// A group advances by MAX_GROUP_RUN coefficients at most, or ends with END_OF_BLOCK.
constexpr unsigned FIRST_AC_TABLE = 2, FIRST_GROUP_TABLE = 4, TABLE_COUNT = 6;
constexpr unsigned MAX_GROUP_RUN = 8, GROUP_BITS = 11;

typedef unsigned char TableDefinition[17 + 256];  // As in a DHT segment.

// Copies the definitions, which `strip_markers` overwrites.
__device__ void load_definitions(const Scan& scan, TableDefinition* definitions) {
    constexpr unsigned THREADS = SCAN_THREADS / 4;
    const unsigned table = threadIdx.x / THREADS, offset = scan.huffman_offsets[table];
    // libjpeg also uses the standard table for each one that the file omits.
    const unsigned char* source = offset ? scan.bytes() + offset : STANDARD_HUFFMAN_TABLES[table];
    const unsigned size = offset ? scan.file_size - offset : sizeof(STANDARD_HUFFMAN_TABLES[0]);
    for (unsigned i = threadIdx.x % THREADS; i < sizeof(TableDefinition) && i < size;
         i += THREADS) {
        definitions[table][i] = source[i];
    }
}

// Returns the longest group of codes that the first GROUP_BITS of `window` determine.
__device__ Code create_group(const HuffmanTable& table, unsigned window) {
    Code group = table.find_code(window);
    while (group.run_length() <= MAX_GROUP_RUN && group.bit_count() < GROUP_BITS) {
        const Code next = table.find_code(window << group.bit_count());
        const unsigned bit_count = group.bit_count() + next.bit_count();
        const bool is_last = next.run_length() == Code::END_OF_BLOCK;
        const unsigned run = next.run_length() + (is_last ? 0 : group.run_length());
        if (bit_count - next.value_bits() > GROUP_BITS || (!is_last && run > MAX_GROUP_RUN)) break;
        group = Code::pack(bit_count, 0, run);
    }
    return group;
}

// A quarter of the threads builds each table. Returns false if libjpeg would reject a definition.
__device__ bool build_tables(const TableDefinition* definitions, HuffmanTable* tables) {
    constexpr int THREADS = SCAN_THREADS / 4;
    const unsigned table = threadIdx.x / THREADS;
    const bool is_valid = tables[table].build(
        definitions[table], threadIdx.x % THREADS, THREADS,
        [&](int bits, int symbol) { return create_code(bits, symbol, table < FIRST_AC_TABLE); });
    if (__syncthreads_or(!is_valid)) return false;
    const HuffmanTable& source = tables[FIRST_AC_TABLE + table / 2];
    for (unsigned i = threadIdx.x % (2 * THREADS); i < sizeof(source) / sizeof(Code);
         i += 2 * THREADS) {
        tables[FIRST_GROUP_TABLE + table / 2].codes[i] =
            i < HuffmanTable::MEDIUM_INDEX ? create_group(source, i << (32 - GROUP_BITS))
                                           : source.codes[i];
    }
    __syncthreads();
    return true;
}

// A boundary between two codes.
struct alignas(8) Position {
    unsigned bit;
    unsigned state;  // The coefficient index, plus 64 times four times the index within the MCU.

    __device__ bool operator==(const Position& other) const {
        return bit == other.bit && state == other.state;
    }
};

struct ChunkDecoder {
    Position position;
    unsigned blocks_done;
    DcSums dc = 0;
    unsigned max_coefficient = 0;  // Above 64 if the data is corrupt.

    // With INDEXING, `blocks_done` must start as the number of blocks before the chunk.
    template <bool INDEXING>
    __device__ void decode_chunk(const Scan& scan, const HuffmanTable* tables, unsigned intervals,
                                 unsigned end) {
        const unsigned* limits = scan.get_section<unsigned>(scan.limits_offset);
        BlockEntry* index = scan.get_section<BlockEntry>(scan.index_offset);
        const unsigned block_count = scan.block_count;
        // Four bits for each block of an MCU hold a table's index.
        const unsigned dc_selectors = scan.table_selectors & 0x333333;
        const unsigned ac_selectors = scan.table_selectors >> 2 & 0x333333;
        const unsigned group_selectors =
            ac_selectors + 0x111111 * (FIRST_GROUP_TABLE - FIRST_AC_TABLE);
        const unsigned luma_end = 4 * scan.luma_columns * scan.luma_rows;
        const unsigned last_block = 4 * ((INDEXING ? scan.mcu_blocks : scan.selector_period) - 1);
        unsigned coefficient = position.state % 64;
        unsigned block = INDEXING ? 4 * (blocks_done % scan.mcu_blocks) : position.state / 64;
        unsigned interval = 0, chunk = threadIdx.x;
        for (unsigned last = intervals - 1; interval < last;) {
            const unsigned middle = (interval + last) / 2;
            limits[middle] < position.bit ? interval = middle + 1 : last = middle;
        }

        for (; position.bit < end; ++interval) {
            const unsigned limit = limits[interval], groups_end = end - min(end, GROUP_BITS);
            BitReader reader(scan.bytes(), position.bit);
            do {
                // A group must pass neither the block's last coefficient nor the chunk's last code.
                const bool can_group = coefficient < 64 - MAX_GROUP_RUN && reader.bit < groups_end;
                const unsigned selectors = !coefficient ? dc_selectors
                                           : can_group  ? group_selectors
                                                        : ac_selectors;
                const unsigned window = reader.peek_bits();
                const Code code = tables[selectors >> block & 7].find_code(window);
                if (reader.bit + code.bit_count() > limit) break;  // The interval's padding.
                reader.bit += code.bit_count();
                if (INDEXING && blocks_done < block_count) {
                    const unsigned run = code.run_length();
                    if (run != Code::END_OF_BLOCK)
                        max_coefficient = max(max_coefficient, coefficient + run);
                    if (!coefficient) {
                        const int shift = block < luma_end    ? 0
                                          : block == luma_end ? DC_FIELD_BITS
                                                              : 2 * DC_FIELD_BITS;
                        dc = AddDc{}(dc, DcSums(code.decode_value(window) & 0xffff) << shift);
                        index[blocks_done] = {reader.bit, static_cast<unsigned short>(dc >> shift),
                                              static_cast<unsigned short>(chunk)};
                    }
                }
                coefficient += code.run_length();
                if (coefficient >= 64) {
                    coefficient = 0, ++blocks_done;
                    block = block < last_block ? block + 4 : 0;
                }
            } while (reader.bit < end);
            position.bit = reader.bit;
            if (position.bit >= end) break;

            if (INDEXING) {
                const unsigned expected = min((interval + 1) * scan.restart_blocks, block_count);
                const bool is_complete = expected < block_count
                                             ? blocks_done == expected && !coefficient
                                             : blocks_done >= block_count;
                if (!is_complete) max_coefficient = Code::INVALID;
                dc = RESTARTED, chunk = 0;  // The DC prefix of chunk 0 is zero.
            }
            position.bit = limit, coefficient = block = 0;
        }
        position.state = coefficient + 64 * block;
    }
};

// The last few results of decoding one chunk. Speculation reaches a chunk in few distinct states,
// so a thread often knows the result already, and passes it on at once.
struct ResultCache {
    static constexpr int SIZE = 3;
    struct Entry {
        Position start = {~0u}, end;
        unsigned block_count;
    } entries[SIZE];

    __device__ void add_entry(const Entry& entry) {
#pragma unroll
        for (int i = SIZE - 1; i > 0; --i) entries[i] = entries[i - 1];
        entries[0] = entry;
    }
    // Completes `entry` from its `start`, or returns false.
    __device__ bool find_entry(Entry& entry) const {
        bool is_found = false;
#pragma unroll
        for (int i = 0; i < SIZE; ++i) {
            if (entries[i].start == entry.start) entry = entries[i], is_found = true;
        }
        return is_found;
    }
};

__device__ bool index_blocks(const Scan& scan) {
    __shared__ TableDefinition definitions[FIRST_GROUP_TABLE];
    __shared__ union {
        StagingBuffer staged;
        HuffmanTable tables[TABLE_COUNT];
    } scratch;
    __shared__ Position ends[SCAN_THREADS];
    const unsigned thread = threadIdx.x;
    load_definitions(scan, definitions);
    // Dropping the header keeps the writes behind the unread data.
    const auto [intervals, bit_count, marker_offset] =
        strip_markers(scan, scan.data_offset, (scan.block_count - 1) / scan.restart_blocks + 1,
                      reinterpret_cast<unsigned*>(scan.bytes()),
                      scan.get_section<unsigned>(scan.limits_offset), scratch.staged);
    if (!intervals || scan.bytes()[marker_offset] != END_OF_IMAGE) return false;
    HuffmanTable* tables = scratch.tables;
    if (!build_tables(definitions, tables)) return false;
    DecoderState& state = *scan.get_section<DecoderState>(scan.state_offset);
    for (int i = 0; i < 2; ++i)
        copy_cooperatively<uint4>(state.ac_tables[i], tables[FIRST_AC_TABLE + i]);

    const unsigned chunk_bits = max(MIN_CHUNK_BITS, (bit_count / SCAN_THREADS / 32 + 1) * 32);
    const unsigned end = min((thread + 1) * chunk_bits, bit_count);
    const bool active = thread * chunk_bits < bit_count;
    ResultCache cache;
    ResultCache::Entry result = {{max(thread * chunk_bits, end - min(end, SPECULATIVE_BITS)), 0}};
    bool stale = active;
    for (int passes = 16 + MAX_SERIAL_BITS / chunk_bits; __syncthreads_or(stale); --passes) {
        if (!passes) return false;
        if (stale) {
            ChunkDecoder decoder = {result.start, 0};
            decoder.decode_chunk<false>(scan, tables, intervals, end);
            ends[thread] = result.end = decoder.position, result.block_count = decoder.blocks_done;
            cache.add_entry(result);
        }
        stale = false;
        for (bool is_cached = true; __syncthreads_or(is_cached);) {
            const Position previous_end = thread && active ? ends[thread - 1] : Position{};
            __syncthreads();
            is_cached = false;
            if (!active || previous_end == result.start) continue;
            result.start = previous_end;
            is_cached = cache.find_entry(result), stale = !is_cached;
            ends[thread] = result.end;
        }
    }

    unsigned total_blocks;
    ChunkDecoder decoder = {result.start,
                            compute_prefix_sum(result.block_count, Add{}, total_blocks)};
    if (active) decoder.decode_chunk<true>(scan, tables, intervals, end);
    DcSums total_dc;
    state.dc_prefix[thread] = compute_prefix_sum(decoder.dc, AddDc{}, total_dc);
    return !__syncthreads_or(decoder.max_coefficient > 64 || total_blocks < scan.block_count);
}

extern "C" __global__ void __launch_bounds__(SCAN_THREADS, 1)
    find_blocks(Scan* host_scans, Scan* scans) {
    process_file<index_blocks>(host_scans, scans);
}
