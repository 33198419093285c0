// Decodes the scans of progressive JPEGs to coefficients, with one warp for each scan.
//
// The length of a block in a refinement scan depends on which of its coefficients are already
// nonzero, so a decoder cannot start in the middle of a scan. A warp therefore alternates between
// two steps. It finds the starts of 32 blocks serially, in a loop that does nothing else, and then
// each lane decodes one of them. A refinement scan runs 32 blocks behind the scans that it refines.
//
// A thread block takes several files, so that these long-running warps occupy few multiprocessors.

constexpr unsigned WARP_COUNT = 12, FILES_PER_BLOCK = 4;  // As in jpeg_progressive_decoder.py.
constexpr unsigned MAX_MAGNITUDE_BITS = 11;
// No file within the limits of frames/jpeg.py makes a scan wait this long in total.
constexpr unsigned POLL_NANOSECONDS = 1000, MAX_POLLS = 4'000'000;
constexpr unsigned FINISHED = ~0u;  // The progress of a scan that has ended or failed.

typedef unsigned long long CoefficientMask;
typedef CodeTable<7, 128, 256> DcTable;
typedef CodeTable<9, 256, 512> AcTable;

// The serial loop reads a cache of the code that starts at each bit, which 31 lanes fill with 16
// each. Its remaining entries, which cover a code and 63 correction bits, end the loop.
constexpr unsigned CACHED_BITS = 31 * 16, CACHE_SIZE = CACHED_BITS + 96, CACHE_MISS = 126;

union WarpMemory {
    DcTable dc_tables[3];
    struct {
        AcTable table;
        alignas(16) Code cache[CACHE_SIZE];
        // By n, the number of nonzero coefficients that precede the block's nth zero one.
        unsigned char correction_counts[64 + Code::INVALID + 1];
    } ac;
};

__device__ unsigned get_lane() { return threadIdx.x % 32; }

// Makes the warp's writes visible to a warp of the same thread block that then reads `progress`.
__device__ void publish_progress(volatile unsigned& progress, unsigned block_count) {
    __threadfence_block();
    __syncwarp();
    if (!get_lane()) progress = block_count;
}

// The part of a decoder that all kinds of scan share.
struct ScanDecoder {
    const Scan& file;
    const ProgressiveScan scan;
    const unsigned* const words = file.get_section<unsigned>(scan.bits_offset);

    __device__ void add_bits(unsigned block, unsigned index, unsigned bits) const {
        atomicOr(file.get_section<unsigned>(0) + (index / 2 * file.block_count + block),
                 bits << 16 * (index % 2));
    }

    // Calls `decode(first_mcu, end_mcu, bit, limit)`, which advances `bit`, for each restart
    // interval.
    template <typename Decode>
    __device__ bool decode_intervals(Decode decode) const {
        const unsigned* limits = file.get_section<unsigned>(scan.limits_offset);
        for (unsigned mcu = 0, bit = 0; mcu < scan.mcu_count; mcu += scan.restart_mcus) {
            const unsigned limit = *limits++;
            if (!decode(mcu, min(mcu + scan.restart_mcus, scan.mcu_count), bit, limit))
                return false;
            if (limit - bit >= 8) return false;  // Only padding may remain.
            bit = limit;
        }
        return true;
    }
};

struct DcDecoder : ScanDecoder {
    const unsigned luma_blocks =
        scan.component_mask == 1 ? 1 : scan.component_mask % 2 * file.luma_columns * file.luma_rows;
    const unsigned mcu_blocks = luma_blocks + __popc(scan.component_mask / 2);

    __device__ unsigned get_component(unsigned mcu_block) const {
        return mcu_block < luma_blocks                               ? 0
               : mcu_block == luma_blocks && scan.component_mask & 2 ? 1
                                                                     : 2;
    }

    // Converts an index in the order of the scan to one in the order of the planes.
    __device__ unsigned get_block(unsigned index) const {
        const unsigned mcu = index / mcu_blocks, mcu_block = index % mcu_blocks;
        const Plane plane(file, get_component(mcu_block));
        unsigned x = mcu % scan.columns, y = mcu / scan.columns;
        if (mcu_blocks > 1 && mcu_block < luma_blocks) {
            x = x * plane.h_factor + mcu_block % plane.h_factor;
            y = y * plane.v_factor + mcu_block / plane.h_factor;
        }
        return plane.first_block + y * plane.columns + x;
    }

    __device__ bool decode_first(DcTable* tables) const {
        bool is_valid = true;
#pragma unroll
        for (int i = 0; i < 3; ++i) {
            if (!scan.huffman_offsets[i]) continue;
            is_valid &= tables[i].build(file.bytes() + scan.huffman_offsets[i], get_lane(), 32,
                                        Code::create_dc);
        }
        __syncwarp();
        if (!__all_sync(FULL_WARP, is_valid)) return false;
        // Each group is a whole number of MCUs, so that a lane keeps its component.
        const unsigned group_size = 32 / mcu_blocks * mcu_blocks, lane = get_lane();
        const unsigned component = get_component(lane % mcu_blocks);
        const unsigned component_lanes =
            __match_any_sync(FULL_WARP, lane < group_size ? component : 3);
        return decode_intervals([&](unsigned first_mcu, unsigned end_mcu, unsigned& bit,
                                    unsigned limit) {
            BitReader reader(words, bit);
            int prediction = 0;
            for (unsigned first = first_mcu * mcu_blocks; first < end_mcu * mcu_blocks;
                 first += group_size) {
                const unsigned count = min(group_size, end_mcu * mcu_blocks - first);
                unsigned own_window = 0;
                for (unsigned i = 0; i < count; ++i) {
                    const DcTable& table = tables[__shfl_sync(FULL_WARP, component, i)];
                    const unsigned window = reader.peek_bits();
                    reader.bit += table.find_code(window).bit_count();
                    if (i == lane) own_window = window;
                }
                const Code code = tables[component].find_code(own_window);
                const bool is_invalid = lane < count && code.run_length() == Code::INVALID;
                if (__any_sync(FULL_WARP, is_invalid) || reader.bit > limit) return false;
                const DcSums difference = lane < count ? code.decode_value(own_window) & 0xffff : 0;
                const DcSums sums =
                    compute_warp_sum(difference << component * DC_FIELD_BITS, AddDc{});
                const int value = prediction + unsigned(sums >> component * DC_FIELD_BITS);
                if (lane < count)
                    add_bits(get_block(first + lane), 0, unsigned(value) << scan.shift & 0xffff);
                prediction = __shfl_sync(FULL_WARP, value, 31 - __clz(component_lanes)) & 0xffff;
            }
            bit = reader.bit;
            return true;
        });
    }

    __device__ bool decode_refinement() const {
        return decode_intervals(
            [&](unsigned first_mcu, unsigned end_mcu, unsigned& bit, unsigned limit) {
                const unsigned count = (end_mcu - first_mcu) * mcu_blocks;
                if (bit + count > limit) return false;
                for (unsigned i = get_lane(); i < count; i += 32) {
                    if (words[(bit + i) / 32] << (bit + i) % 32 >> 31) {
                        add_bits(get_block(first_mcu * mcu_blocks + i), 0, 1 << scan.shift);
                    }
                }
                bit += count;
                return true;
            });
    }
};

template <bool IS_REFINEMENT>
struct AcDecoder : ScanDecoder {
    WarpMemory& memory;
    const CoefficientMask band = scan.get_band();
    unsigned cache_start = 0u - CACHED_BITS;
    unsigned cache_window = 0;  // The 32 bits at `cache_start` + 16 * lane.

    // The value of an END_OF_BLOCK code is the length of its run of blocks.
    __device__ Code create_code(unsigned code_bits, unsigned symbol) const {
        const unsigned zeros = symbol >> 4, value_bits = symbol & 15;
        if (!value_bits && zeros < 15) return Code::pack(code_bits, zeros, Code::END_OF_BLOCK);
        if (value_bits > (IS_REFINEMENT ? 1 : MAX_MAGNITUDE_BITS - scan.shift))
            return Code::create_invalid();
        return Code::pack(code_bits, value_bits, zeros + 1);
    }

    __device__ void fill_cache(unsigned start, unsigned limit) {
        const unsigned bit = min(start, limit) + 16 * get_lane();
        cache_start = start;
        cache_window = __funnelshift_l(words[bit / 32 + 1], words[bit / 32], bit);
        unsigned pairs[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            pairs[i] = memory.ac.table.find_code(cache_window << 2 * i).packed |
                       unsigned(memory.ac.table.find_code(cache_window << (2 * i + 1)).packed)
                           << 16;
        }
        __syncwarp();
        if (get_lane() < CACHED_BITS / 16) {
            uint4* target = reinterpret_cast<uint4*>(memory.ac.cache) + 2 * get_lane();
            target[0] = {pairs[0], pairs[1], pairs[2], pairs[3]};
            target[1] = {pairs[4], pairs[5], pairs[6], pairs[7]};
        }
        __syncwarp();
    }

    // `history` has the coefficients of the band that are already nonzero.
    __device__ void count_corrections(CoefficientMask history) {
        const CoefficientMask zeros = band & ~history;
        const unsigned lane = get_lane(), lower_lanes = (1u << lane) - 1;
        const unsigned low = zeros, high = zeros >> 32;
        const unsigned low_rank = __popc(low & lower_lanes),
                       high_rank = __popc(low) + __popc(high & lower_lanes);
        __syncwarp();
        if (low >> lane & 1)
            memory.ac.correction_counts[low_rank + 1] = lane - scan.first - low_rank;
        if (high >> lane & 1)
            memory.ac.correction_counts[high_rank + 1] = lane + 32 - scan.first - high_rank;
        __syncwarp();
    }

    // Advances `bit` past the codes of one block, and past none of its correction bits. Returns the
    // number of blocks, from this one on, that have no further code. Corrupt data gives any result.
    __device__ unsigned skip_codes(CoefficientMask history, unsigned& bit, unsigned limit) {
        if (IS_REFINEMENT) count_corrections(history);
        // Runs count only zero coefficients. If the last one is nonzero, only END_OF_BLOCK reaches
        // it.
        const unsigned run_limit = __popcll(band & ~history) + unsigned(history >> scan.last);
        unsigned run = 0, position = bit - cache_start, code_position;
        Code code;
        while (true) {
            if (position >= CACHED_BITS) fill_cache(cache_start + position, limit), position = 0;
            unsigned codes_end = bit - cache_start;
            do {
                code = memory.ac.cache[code_position = position];
                run += code.run_length(), codes_end += code.bit_count();
                position = codes_end + (IS_REFINEMENT ? memory.ac.correction_counts[run] : 0);
            } while (run < run_limit);
            bit = cache_start + codes_end;
            if (code.run_length() != CACHE_MISS) break;
            run -= CACHE_MISS, position = code_position;
        }
        const unsigned length_bits = code.value_bits();
        if (code.run_length() != Code::END_OF_BLOCK || !length_bits) return 1;
        const unsigned start = code_position + code.bit_count() - length_bits;
        const unsigned window = __shfl_sync(FULL_WARP, cache_window, start / 16) << start % 16;
        return 1 << length_bits | window >> (32 - length_bits);
    }

    // Sets `added` to the coefficients that become nonzero. Returns false if the block is corrupt.
    __device__ bool decode_first_block(unsigned block, unsigned bit, CoefficientMask& added) const {
        BitReader reader(words, bit);
        for (unsigned index = scan.first - 1; index < scan.last;) {
            const unsigned window = reader.peek_bits();
            const Code code = memory.ac.table.find_code(window);
            reader.bit += code.bit_count();
            if (code.run_length() == Code::END_OF_BLOCK) break;
            index += code.run_length();
            if (index > scan.last) return false;
            if (const int value = code.decode_value(window)) {
                add_bits(block, index, abs(value) << scan.shift | (value < 0 ? SIGN_BIT : 0));
                added |= 1ull << index;
            }
        }
        return true;
    }

    // Visits every coefficient, so that the lanes stay converged and their writes are adjacent.
    __device__ bool refine_block(unsigned block, unsigned bit, bool has_codes,
                                 CoefficientMask history, CoefficientMask& added) const {
        BitReader reader(words, bit);
        const unsigned magnitude = 1 << scan.shift;
        unsigned run = has_codes ? 0 : Code::END_OF_BLOCK, new_value = 0;
        bool is_ended = !has_codes;
        for (unsigned index = scan.first; index <= scan.last; ++index) {
            unsigned window = reader.peek_bits(), value = 0;
            if (!run) {
                const Code code = memory.ac.table.find_code(window);
                const bool is_positive = window >> (32 - code.bit_count()) & 1;
                run = code.run_length(), is_ended = run == Code::END_OF_BLOCK;
                new_value = code.value_bits() ? magnitude | (is_positive ? 0 : SIGN_BIT) : 0;
                reader.bit += code.bit_count(), window <<= code.bit_count();
            }
            const CoefficientMask remaining = history >> index;
            if (is_ended && !remaining) break;
            if (remaining & 1) {
                value = window >> 31 ? magnitude : 0, ++reader.bit;
            } else if (!--run && new_value) {
                value = new_value, added |= 1ull << index;
            }
            if (value) add_bits(block, index, value);
        }
        return is_ended || !run;
    }

    // `progress` has the number of blocks that each scan of the file has completed.
    __device__ bool decode_scan(volatile unsigned* progress, unsigned scan_index) {
        const unsigned lane = get_lane(), component = scan.component_mask / 2;
        const unsigned offset =
            scan.huffman_offsets[0] | scan.huffman_offsets[1] | scan.huffman_offsets[2];
        const bool is_table_valid =
            memory.ac.table.build(file.bytes() + offset, lane, 32,
                                  [&](int bits, int symbol) { return create_code(bits, symbol); });
        for (unsigned i = CACHED_BITS + lane; i < CACHE_SIZE; i += 32)
            memory.ac.cache[i] = Code::pack(0, 0, CACHE_MISS);
        __syncwarp();
        if (!__all_sync(FULL_WARP, is_table_valid)) return false;
        const Plane plane(file, component);
        unsigned poll_count = 0;
        CoefficientMask* masks = file.get_section<CoefficientMask>(file.index_offset);

        return decode_intervals([&](unsigned first_mcu, unsigned end_mcu, unsigned& bit,
                                    unsigned limit) {
            unsigned next_coded = 0;  // The next block of the group that starts with a code.
            for (unsigned first = first_mcu; first < end_mcu; first += 32) {
                const unsigned count = min(32u, end_mcu - first), mcu = first + lane;
                const unsigned block =
                    plane.first_block + mcu / scan.columns * plane.columns + mcu % scan.columns;
                CoefficientMask history = 0, added = 0;
                if (IS_REFINEMENT) {
                    const bool is_dependency = scan.dependency_mask >> lane & 1;
                    while (__any_sync(FULL_WARP, is_dependency && progress[lane] < first + count)) {
                        if (++poll_count > MAX_POLLS) return false;
                        __nanosleep(POLL_NANOSECONDS);
                    }
                    __syncwarp();
                    __threadfence_block();
                    if (lane < count)
                        history = *static_cast<volatile CoefficientMask*>(masks + block) & band;
                }
                // A block has one correction bit for each coefficient in `history`.
                const unsigned corrections_end =
                    IS_REFINEMENT ? compute_warp_sum<unsigned>(__popcll(history), Add{}) : 0;
                const unsigned corrections_start = corrections_end - __popcll(history);
                unsigned codes_start =
                    bit;  // Of this lane's block, without the group's correction bits.
                bool has_codes = false;
                while (next_coded < count) {
                    const unsigned i = next_coded;
                    const unsigned corrections =
                        IS_REFINEMENT ? __shfl_sync(FULL_WARP, corrections_start, i) : 0;
                    bit += corrections;
                    next_coded += skip_codes(IS_REFINEMENT ? __shfl_sync(FULL_WARP, history, i) : 0,
                                             bit, limit);
                    bit -= corrections;
                    has_codes |= lane == i;
                    if (lane > i) codes_start = bit;
                }
                next_coded -= count;
                if (IS_REFINEMENT) bit += __shfl_sync(FULL_WARP, corrections_end, 31);
                if (bit > limit) return false;

                bool is_valid = true;
                if (has_codes || history) {
                    is_valid = IS_REFINEMENT ? refine_block(block, codes_start + corrections_start,
                                                            has_codes, history, added)
                                             : decode_first_block(block, codes_start, added);
                }
                if (scan.shift && added) atomicOr(masks + block, added);
                if (!__all_sync(FULL_WARP, is_valid)) return false;
                if (scan.shift) publish_progress(progress[scan_index], first + count);
            }
            return true;
        });
    }
};

// Thread block b takes the files b, b + gridDim.x and so on. Its warps take their scans in order,
// so a scan waits only for scans that other warps have already taken.
extern "C" __global__ void __launch_bounds__(32 * WARP_COUNT, 1)
    decode_scans(Scan* host_scans, Scan* files, int file_count) {
    __shared__ WarpMemory warp_memories[WARP_COUNT];
    __shared__ Scan block_files[FILES_PER_BLOCK];
    __shared__ unsigned progress[FILES_PER_BLOCK][MAX_PROGRESSIVE_SCANS];
    __shared__ unsigned next_item;
    const unsigned slot_count = (file_count - blockIdx.x - 1) / gridDim.x + 1;
    for (unsigned slot = 0; slot < slot_count; ++slot) {
        copy_cooperatively<unsigned>(block_files[slot], files[blockIdx.x + slot * gridDim.x]);
        if (threadIdx.x < MAX_PROGRESSIVE_SCANS) progress[slot][threadIdx.x] = 0;
    }
    if (!threadIdx.x) next_item = 0;
    __syncthreads();

    WarpMemory& memory = warp_memories[threadIdx.x / 32];
    while (true) {
        const unsigned item = __shfl_sync(FULL_WARP, get_lane() ? 0 : atomicAdd(&next_item, 1), 0);
        const unsigned slot = item / MAX_PROGRESSIVE_SCANS,
                       scan_index = item % MAX_PROGRESSIVE_SCANS;
        if (slot >= slot_count) return;
        const Scan& file = block_files[slot];
        const ScanScript& script = *file.get_section<ScanScript>(file.state_offset);
        if (!file.is_valid || scan_index >= script.scan_count) continue;
        const ScanDecoder decoder = {file, script.scans[scan_index]};
        bool is_valid;
        if (!decoder.scan.first) {
            is_valid = decoder.scan.is_refinement
                           ? DcDecoder{decoder}.decode_refinement()
                           : DcDecoder{decoder}.decode_first(memory.dc_tables);
        } else if (decoder.scan.is_refinement) {
            is_valid = AcDecoder<true>{decoder, memory}.decode_scan(progress[slot], scan_index);
        } else {
            is_valid = AcDecoder<false>{decoder, memory}.decode_scan(progress[slot], scan_index);
        }
        publish_progress(progress[slot][scan_index], FINISHED);
        const unsigned file_index = blockIdx.x + slot * gridDim.x;
        if (!is_valid && !get_lane())
            host_scans[file_index].is_valid = files[file_index].is_valid = 0;
    }
}
