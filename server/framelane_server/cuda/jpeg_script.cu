// Lists the scans of a progressive JPEG, and prepares their data for jpeg_progressive.cu.
//
// A thread block handles one file. It accepts only a script that sends every bit of every
// coefficient exactly once, because libjpeg smooths the blocks of any other.

constexpr unsigned SOF2 = 0xc2, DHT = 0xc4, SOS = 0xda, DRI = 0xdd, COMMENT = 0xfe;
constexpr int MAX_SEGMENTS = 512, MAX_SHIFT = 10;

// Parses the segments between scans. One thread uses it.
struct ScriptParser {
    enum Result { FOUND_SCAN, COMPLETE, UNSUPPORTED };

    unsigned offset;  // Of the next marker, or of the data of the scan that was found.
    unsigned segment_count, restart_mcus, scan_count;
    unsigned huffman_offsets[2][4];
    unsigned char component_ids[3];
    // For each component and shift, the coefficients whose lowest known bit that is.
    unsigned long long coefficient_masks[3][MAX_SHIFT + 2], started_masks[3];
    ProgressiveScan scans[MAX_PROGRESSIVE_SCANS];

    __device__ Result find_next_scan(const Scan& scan) {
        const unsigned char* bytes = scan.bytes();
        while (++segment_count < MAX_SEGMENTS && offset + 2 <= scan.file_size &&
               bytes[offset] == 255) {
            const unsigned marker = bytes[offset + 1];
            if (marker == END_OF_IMAGE) return is_complete(scan) ? COMPLETE : UNSUPPORTED;
            if (offset + 4 > scan.file_size) break;
            const unsigned start = offset + 4, length = bytes[offset + 2] << 8 | bytes[offset + 3];
            offset += 2 + length;
            if (length < 2 || offset > scan.file_size) break;
            if (marker == SOS)
                return parse_scan(scan, bytes + start, length - 2) ? FOUND_SCAN : UNSUPPORTED;
            if (marker == DHT) {
                if (!parse_huffman_tables(bytes, start)) break;
            } else if (marker == DRI && length == 4) {
                restart_mcus = bytes[start] << 8 | bytes[start + 1];
            } else if (scan_count && marker != COMMENT) {
                break;
            } else if (marker == SOF2) {  // frames/jpeg.py has validated the first header.
                for (int i = 0; i < bytes[start + 5]; ++i)
                    component_ids[i] = bytes[start + 6 + 3 * i];
            }
        }
        return UNSUPPORTED;
    }

    __device__ static unsigned get_component_count(const Scan& scan) {
        return min(scan.mcu_blocks, 3u);
    }

    __device__ bool is_complete(const Scan& scan) const {
        for (unsigned i = 0; i < get_component_count(scan); ++i) {
            if (~coefficient_masks[i][0]) return false;
        }
        return true;
    }

    __device__ bool parse_huffman_tables(const unsigned char* bytes, unsigned start) {
        while (start + 17 <= offset && ++segment_count < MAX_SEGMENTS) {
            const unsigned table_id = bytes[start];
            unsigned symbol_count = 0;
#pragma unroll
            for (int i = 1; i <= 16; ++i) symbol_count += bytes[start + i];
            if (table_id & ~0x13 || symbol_count > 256) return false;
            huffman_offsets[table_id >> 4][table_id & 3] = start;
            start += 17 + symbol_count;
        }
        return start == offset;
    }

    __device__ bool parse_scan(const Scan& scan, const unsigned char* header, unsigned length) {
        const unsigned count = length ? header[0] : 0;
        if (!count || length != 4 + 2 * count || scan_count == MAX_PROGRESSIVE_SCANS) return false;
        const unsigned char first = header[length - 3], last = header[length - 2];
        const unsigned char previous_shift = header[length - 1] >> 4,
                            shift = header[length - 1] & 15;
        if (first ? first > last || last > 63 || count > 1 : last) return false;
        if (shift > MAX_SHIFT || (previous_shift && previous_shift != shift + 1)) return false;
        ProgressiveScan& result = scans[scan_count] = {0, first, last, shift, previous_shift != 0};

        const unsigned long long band = result.get_band();
        for (unsigned i = 0, component = 0; i < count; ++i, ++component) {
            while (component < get_component_count(scan) &&
                   component_ids[component] != header[1 + 2 * i]) {
                ++component;
            }
            if (component >= get_component_count(scan)) return false;
            result.component_mask |= 1 << component;
            unsigned long long* masks = coefficient_masks[component];
            if (band & (previous_shift ? ~masks[previous_shift] : started_masks[component]))
                return false;
            if (previous_shift) masks[previous_shift] &= ~band;
            masks[shift] |= band, started_masks[component] |= band;
            if (!first && previous_shift) continue;  // DC refinement has no codes.
            const unsigned table = header[2 + 2 * i] >> (first ? 0 : 4) & 15;
            if (table > 3 || !huffman_offsets[first > 0][table]) return false;
            result.huffman_offsets[component] = huffman_offsets[first > 0][table];
        }
        for (unsigned i = 0; first && i < scan_count; ++i) {
            const bool overlaps =
                scans[i].component_mask == result.component_mask && scans[i].get_band() & band;
            result.dependency_mask |= overlaps << i;
        }
        // A scan of luma alone omits the blocks that only pad an MCU.
        const bool is_luma = result.component_mask == 1;
        result.columns = is_luma ? (scan.width + 7) / 8 : scan.mcu_columns;
        result.mcu_count =
            is_luma ? result.columns * ((scan.height + 7) / 8) : scan.block_count / scan.mcu_blocks;
        result.restart_mcus = restart_mcus ? restart_mcus : result.mcu_count;
        ++scan_count;
        return true;
    }
};

template <typename T>
__device__ void clear_section(const Scan& scan, unsigned offset, unsigned count) {
    for (unsigned i = threadIdx.x; i < count; i += SCAN_THREADS)
        scan.get_section<T>(offset)[i] = T{};
}

__device__ bool prepare_scans(const Scan& scan) {
    __shared__ ScriptParser parser;
    __shared__ ScriptParser::Result result;
    __shared__ StagingBuffer staged;
    for (unsigned i = threadIdx.x; i < sizeof(parser) / sizeof(unsigned); i += SCAN_THREADS) {
        reinterpret_cast<unsigned*>(&parser)[i] = 0;
    }
    clear_section<uint4>(scan, 0, 8 * scan.block_count);
    clear_section<unsigned long long>(scan, scan.index_offset, scan.block_count);
    __syncthreads();

    // Each scan's limits and bits follow the previous scan's. frames/jpeg.py sizes the section: an
    // interval takes three bytes of the file or more, and four more here.
    unsigned section_end = scan.limits_offset, marker_offset = 3;
    while (true) {
        if (!threadIdx.x) parser.offset = marker_offset - 1, result = parser.find_next_scan(scan);
        __syncthreads();
        if (result != ScriptParser::FOUND_SCAN) break;
        ProgressiveScan& current = parser.scans[parser.scan_count - 1];
        const unsigned interval_count = (current.mcu_count - 1) / current.restart_mcus + 1;
        if (parser.offset + 3 * interval_count > scan.file_size) return false;
        const unsigned bits_offset = section_end + 4 * (interval_count + 1);
        if (!threadIdx.x) current.limits_offset = section_end, current.bits_offset = bits_offset;
        const StrippedScan stripped = strip_markers(
            scan, parser.offset, interval_count, scan.get_section<unsigned>(bits_offset),
            scan.get_section<unsigned>(section_end), staged);
        if (stripped.interval_count != interval_count) return false;
        section_end = bits_offset + (stripped.bit_count + 31) / 32 * 4;
        marker_offset = stripped.marker_offset;
        __syncthreads();
    }
    ScanScript& script = *scan.get_section<ScanScript>(scan.state_offset);
    copy_cooperatively<unsigned>(script.scans, parser.scans);
    if (!threadIdx.x) script.scan_count = parser.scan_count;
    return result == ScriptParser::COMPLETE;
}

extern "C" __global__ void __launch_bounds__(SCAN_THREADS, 1)
    find_scans(Scan* host_scans, Scan* scans) {
    process_file<prepare_scans>(host_scans, scans);
}
