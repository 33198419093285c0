// Removes the markers and stuffed bytes from a scan, with a block of SCAN_THREADS threads.

constexpr unsigned FIRST_RESTART = 0xd0, END_OF_IMAGE = 0xd9, MAX_FILL_BYTES = 64;
constexpr unsigned BYTES_PER_THREAD = sizeof(uint4), TILE_BYTES = SCAN_THREADS * BYTES_PER_THREAD;

typedef unsigned StagingBuffer[TILE_BYTES / 4 + 1];

struct Add {
    __device__ unsigned operator()(unsigned a, unsigned b) const { return a + b; }
};

// Returns the warp-wide inclusive prefix sum.
template <typename T, typename Sum>
__device__ T compute_warp_sum(T value, Sum add) {
    for (unsigned step = 1; step < 32; step *= 2) {
        const T previous = __shfl_up_sync(FULL_WARP, value, step);
        if (threadIdx.x % 32 >= step) value = add(previous, value);
    }
    return value;
}

// Returns the block-wide exclusive prefix sum, and sets `total`. Needs a barrier between calls.
template <typename T, typename Sum>
__device__ T compute_prefix_sum(T input, Sum add, T& total) {
    __shared__ T warp_totals[32];
    const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const T lane_sum = compute_warp_sum(input, add),
            lane_prefix = __shfl_up_sync(FULL_WARP, lane_sum, 1);
    if (lane == 31) warp_totals[warp] = lane_sum;
    __syncthreads();
    const T warp_sums = compute_warp_sum(warp_totals[lane], add);
    const T warp_prefix = __shfl_sync(FULL_WARP, warp_sums, (warp + 31) % 32);
    total = __shfl_sync(FULL_WARP, warp_sums, 31);
    return add(warp ? warp_prefix : 0, lane ? lane_prefix : 0);
}

// Returns the offset of the first byte at or after `offset` that is not a fill byte.
__device__ unsigned skip_fill_bytes(const Scan& scan, unsigned offset) {
    const unsigned end = min(offset + MAX_FILL_BYTES, scan.file_size - 1);
    while (offset < end && scan.bytes()[offset] == 255) ++offset;
    return offset;
}

// Returns a mask with one bit for each byte of `word`.
__device__ unsigned find_zero_bytes(unsigned word) {
    const unsigned top_bits = ~((word & 0x7f7f7f7f) + 0x7f7f7f7f | word) & 0x80808080;
    return top_bits * 0x204081 >> 28;
}

struct StrippedScan {
    unsigned interval_count;  // 0 if a marker is misplaced.
    unsigned bit_count;
    unsigned marker_offset;  // Of the second byte of the marker that ends the scan.
};

// Copies the entropy-coded bits that start at `data_offset` to `output`, and records in `limits`
// the bit at which each restart interval ends. One empty interval may follow `min_intervals`.
// `staged` is in shared memory. Needs a barrier between calls.
__device__ StrippedScan strip_markers(const Scan& scan, unsigned data_offset,
                                      unsigned min_intervals, unsigned* output, unsigned* limits,
                                      StagingBuffer& staged) {
    __shared__ unsigned end_marker;
    const unsigned char* bytes = scan.bytes();
    unsigned written = 0, restarts = 0, partial_word = 0;
    bool valid = true;
    if (!threadIdx.x) end_marker = ~0u;
    __syncthreads();

    for (unsigned tile = data_offset / 16 * 16; tile < scan.file_size; tile += TILE_BYTES) {
        const unsigned start = tile + threadIdx.x * BYTES_PER_THREAD;
        const bool active = start < scan.file_size;
        const uint4 loaded = active ? *reinterpret_cast<const uint4*>(bytes + start) : uint4{};
        const unsigned words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
        // Each mask has one bit for each byte. The byte after 0xff determines its meaning.
        unsigned ones = 0, zeros = 0;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            ones |= find_zero_bytes(~words[i]) << 4 * i, zeros |= find_zero_bytes(words[i])
                                                                  << 4 * i;
        }
        const auto mask_to = [&](unsigned n) { return (1u << min(n - min(n, start), 16u)) - 1; };
        const unsigned escaped = ones << 1 | (active && bytes[start - 1] == 255);
        unsigned in_scan = mask_to(scan.file_size) & ~mask_to(data_offset);
        for (unsigned pending = in_scan & escaped & ~zeros; pending; pending &= pending - 1) {
            const unsigned offset = start + __ffs(pending) - 1;
            if ((bytes[offset] & ~7) != FIRST_RESTART) atomicMin(&end_marker, offset);
        }
        __syncthreads();

        if (!threadIdx.x) staged[0] = partial_word;
        const unsigned end = end_marker;
        in_scan &= mask_to(end);
        const unsigned kept = in_scan & (escaped & zeros | ~escaped & ~ones);
        const unsigned markers = in_scan & escaped & ~zeros;
        unsigned total;
        const unsigned prefix =
            compute_prefix_sum<unsigned>(__popc(kept) | __popc(markers) << 16, Add{}, total);
        unsigned target = prefix & 0xffff, restart = restarts + (prefix >> 16);
        for (unsigned pending = markers; pending; pending &= pending - 1, ++restart) {
            const unsigned offset = start + __ffs(pending) - 1;
            valid &= restart < min_intervals && bytes[offset] == FIRST_RESTART + restart % 8;
            if (valid) limits[restart] = 8 * (written + target + __popc(kept & mask_to(offset)));
        }
        unsigned char* next_byte = reinterpret_cast<unsigned char*>(staged) + written % 4 + target;
#pragma unroll
        for (int i = 0; i < 16; ++i) {
            // The zero after 0xff stands for 0xff.
            const unsigned word =
                words[i / 4] | ((escaped >> i / 4 * 4 & 15) * 0x204081 & 0x1010101) * 255;
            if (kept >> i & 1) *next_byte++ = word >> 8 * (i % 4);
        }
        __syncthreads();

        const unsigned staged_end = written % 4 + (total & 0xffff);
        for (unsigned i = threadIdx.x; 4 * i < staged_end; i += SCAN_THREADS) {
            output[written / 4 + i] = __byte_perm(staged[i], 0, 0x123);  // Big-endian.
        }
        partial_word = staged[staged_end / 4];
        written += total & 0xffff, restarts += total >> 16;
        if (end != ~0u) break;
    }
    if (__syncthreads_or(!valid || end_marker == ~0u || restarts + 1 < min_intervals)) return {};
    if (!threadIdx.x) limits[restarts] = 8 * written;
    __syncthreads();
    for (unsigned i = threadIdx.x; i < min_intervals; i += SCAN_THREADS) {
        valid &= limits[i] > (i ? limits[i - 1] : 0);
    }
    if (__syncthreads_or(!valid)) return {};
    return {restarts + 1, 8 * written, skip_fill_bytes(scan, end_marker)};
}
