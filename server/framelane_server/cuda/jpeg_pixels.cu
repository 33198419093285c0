// Converts the blocks of a batch of JPEGs to RGB with libjpeg's default arithmetic: its accurate
// integer IDCT and its triangle filter for chroma. The pixels equal Pillow's.
//
// Only the MCUs of each file's crop are converted. A pixel on an edge of the crop that is not an
// edge of the image lacks a chroma neighbour, so the crop must include a margin.

constexpr int TILE_BLOCKS = 256;  // One for each thread.

// Loads the scan that this tile belongs to into `scan`, and returns its index in the batch.
__device__ int load_scan(const Scan* scans, int count, Scan& scan) {
    int scan_index = -1;
    for (int first = 0; first < count; first += TILE_BLOCKS) {
        const int i = first + threadIdx.x;
        scan_index += __syncthreads_count(i < count && scans[i].first_tile <= blockIdx.x);
    }
    copy_cooperatively<unsigned>(scan, scans[scan_index]);
    __syncthreads();
    return scan_index;
}

__host__ __device__ constexpr int get_zigzag_index(int row, int column) {
    const bool mirrored = row + column > 7;
    if (mirrored) row = 7 - row, column = 7 - column;
    const int diagonal = row + column;
    const int index = diagonal * (diagonal + 1) / 2 + (diagonal % 2 ? row : column);
    return mirrored ? 63 - index : index;
}

// Loeffler, Ligtenberg and Moschytz's inverse DCT of eight values, with 13-bit constants.
// `bias` is added to each result before the shift.
template <int STRIDE, int SHIFT>
__device__ void apply_idct(int* values, int bias) {
    const auto in = [&](int i) { return values[i * STRIDE]; };
    const int z26 = (in(2) + in(6)) * 4433;
    const int sum = (in(0) + in(4)) * 8192 + bias, difference = (in(0) - in(4)) * 8192 + bias;
    const int z2 = z26 + in(2) * 6270, z6 = z26 - in(6) * 15137;
    const int even[] = {sum + z2, difference + z6, difference - z6, sum - z2};

    const int z1357 = (in(1) + in(3) + in(5) + in(7)) * 9633;
    const int z17 = (in(1) + in(7)) * -7373, z35 = (in(3) + in(5)) * -20995;
    const int z37 = z1357 - (in(3) + in(7)) * 16069, z15 = z1357 - (in(1) + in(5)) * 3196;
    const int odd[] = {in(1) * 12299 + z17 + z15, in(3) * 25172 + z35 + z37,
                       in(5) * 16819 + z35 + z15, in(7) * 2446 + z17 + z37};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        values[i * STRIDE] = (even[i] + odd[i]) >> SHIFT;
        values[(7 - i) * STRIDE] = (even[i] - odd[i]) >> SHIFT;
    }
}

// Clamps four values with 16 fractional bits to bytes, and packs them.
__device__ unsigned pack_bytes(const int* values) {
    const auto clamp = [&](int i) { return max(min(values[i], 0xffffff), 0); };
    return __byte_perm(__byte_perm(clamp(0), clamp(1), 0x62), __byte_perm(clamp(2), clamp(3), 0x62),
                       0x5410);
}

// The block of the crop that a thread converts.
struct CropBlock {
    unsigned component, x, y;  // The coordinates are in the component's plane, in blocks.
    bool exists;

    __device__ explicit CropBlock(const Scan& scan) {
        unsigned index = (blockIdx.x - scan.first_tile) * TILE_BLOCKS + threadIdx.x;
        const unsigned mcu_count = scan.crop_columns * scan.crop_rows;
        const unsigned luma_count = mcu_count * scan.luma_columns * scan.luma_rows;
        exists = index < mcu_count * scan.mcu_blocks;
        component = (index >= luma_count) + (index >= luma_count + mcu_count);
        if (component) index -= luma_count + (component - 1) * mcu_count;
        const unsigned h_factor = component ? 1 : scan.luma_columns,
                       columns = scan.crop_columns * h_factor;
        x = scan.crop_x * h_factor + index % columns;
        y = scan.crop_y * (component ? 1 : scan.luma_rows) + index / columns;
    }

    // Writes the block's samples. `get_coefficient` takes a zigzag index, and returns a dequantised
    // value. Returns false if libjpeg's 16-bit arithmetic could overflow, as it does for no valid
    // image.
    template <typename GetCoefficient>
    __device__ bool transform(const Plane& plane, GetCoefficient get_coefficient) const {
        int values[64];
#pragma unroll
        for (int i = 0; i < 64; ++i) values[i] = get_coefficient(get_zigzag_index(i / 8, i % 8));
#pragma unroll
        for (int column = 0; column < 8; ++column) apply_idct<8, 11>(values + column, 1 << 10);
        unsigned range_bits = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            int* row = values + 8 * i;
            apply_idct<1, 2>(row, (1 << 17) + (128 << 18));
#pragma unroll
            for (int j = 0; j < 8; ++j) range_bits |= row[j] + (384 << 16);
            reinterpret_cast<uint2*>(plane.get_row(8 * y + i))[x] = {pack_bytes(row),
                                                                     pack_bytes(row + 4)};
        }
        return range_bits < 1024 << 16;
    }
};

// The first threads of the block load the file's tables.
__device__ void load_quant_tables(const Scan& scan, int (&tables)[3][64]) {
    if (threadIdx.x >= 3 * 64) return;
    const QuantTables& source = *scan.get_section<QuantTables>(scan.state_offset);
    tables[threadIdx.x / 64][threadIdx.x % 64] = source.values[threadIdx.x / 64][threadIdx.x % 64];
}

// Computes the planes of baseline files.
extern "C" __global__ void __launch_bounds__(TILE_BLOCKS, 3)
    decode_blocks(Scan* host_scans, const Scan* scans, int count) {
    __shared__ Scan scan;
    __shared__ HuffmanTable ac_tables[2];
    __shared__ alignas(16) int quant_tables[3][64];
    __shared__ alignas(16) short coefficients[65][TILE_BLOCKS];  // In zigzag order, and a spare.
    const int scan_index = load_scan(scans, count, scan);
    if (!scan.is_valid) return;
    const DecoderState& state = *scan.get_section<DecoderState>(scan.state_offset);
    copy_cooperatively<uint4>(ac_tables, state.ac_tables);
    load_quant_tables(scan, quant_tables);
    for (int i = threadIdx.x; i < sizeof(coefficients) / sizeof(uint4); i += TILE_BLOCKS) {
        reinterpret_cast<uint4*>(coefficients)[i] = uint4{};
    }
    __syncthreads();

    const CropBlock block(scan);
    if (!block.exists) return;
    const Plane plane(scan, block.component);
    const unsigned x_shift = plane.h_factor / 2, y_shift = plane.v_factor / 2;
    const unsigned mcu = (block.y >> y_shift) * scan.mcu_columns + (block.x >> x_shift);
    const unsigned mcu_block = block.component
                                   ? scan.mcu_blocks + block.component - 3
                                   : (block.y & y_shift) * plane.h_factor + (block.x & x_shift);
    const BlockEntry entry =
        scan.get_section<BlockEntry>(scan.index_offset)[mcu * scan.mcu_blocks + mcu_block];

    coefficients[0][threadIdx.x] =
        entry.dc + (state.dc_prefix[entry.chunk] >> block.component * DC_FIELD_BITS);
    const HuffmanTable& table = ac_tables[scan.table_selectors >> (4 * mcu_block + 2) & 1];
    BitReader reader(scan.bytes(), entry.ac_bit);
    for (unsigned last = 0; last < 63;) {
        const unsigned window = reader.peek_bits();
        const Code code = table.find_code(window);
        reader.bit += code.bit_count();
        last += code.run_length();
        coefficients[min(last, 64u)][threadIdx.x] = code.decode_value(window);
    }
    const auto get_coefficient = [&](int i) {
        return coefficients[i][threadIdx.x] * quant_tables[block.component][i];
    };
    if (!block.transform(plane, get_coefficient)) host_scans[scan_index].is_valid = 0;
}

// Computes the planes of progressive files.
extern "C" __global__ void __launch_bounds__(TILE_BLOCKS)
    transform_blocks(Scan* host_scans, const Scan* scans, int count) {
    __shared__ Scan scan;
    __shared__ alignas(16) int quant_tables[3][64];
    const int scan_index = load_scan(scans, count, scan);
    if (!scan.is_valid) return;
    load_quant_tables(scan, quant_tables);
    __syncthreads();

    const CropBlock block(scan);
    if (!block.exists) return;
    const Plane plane(scan, block.component);
    const unsigned* words =
        scan.get_section<unsigned>(0) + (plane.first_block + block.y * plane.columns + block.x);
    const auto get_coefficient = [&](int i) {
        const int bits = words[i / 2 * scan.block_count] >> 16 * (i % 2) & 0xffff;
        const int value = !i ? short(bits) : bits & SIGN_BIT ? int(SIGN_BIT) - bits : bits;
        return value * quant_tables[block.component][i];
    };
    if (!block.transform(plane, get_coefficient)) host_scans[scan_index].is_valid = 0;
}

// Cb in the low half of a word and Cr in the high half, so that one operation filters both.
typedef unsigned ChromaPair;
constexpr ChromaPair PAIR_ONE = 0x10001;

// Upsamples chroma that is subsampled by two horizontally if H2, and vertically if V2.
template <bool H2, bool V2>
struct ChromaUpsampler {
    static constexpr int COUNT = H2 ? 6 : 8;  // The samples of a row that eight pixels depend on.
    const unsigned char *blue, *red;
    int pitch, first_x, last_x, first_y, last_y;  // The bounds of the crop's samples.
    bool is_smooth;

    __device__ explicit ChromaUpsampler(const Scan& scan)
        : blue(Plane(scan, 1).samples), red(Plane(scan, 2).samples), pitch(8 * scan.mcu_columns) {
        first_x = 8 * scan.crop_x, first_y = 8 * scan.crop_y;
        last_x = min(first_x + 8 * scan.crop_columns - 1, int(scan.width - 1) >> H2);
        last_y = min(first_y + 8 * scan.crop_rows - 1, int(scan.height - 1) >> V2);
        is_smooth = !H2 || scan.width > 4;  // libjpeg replicates the samples of a narrow image.
    }

    __device__ void load_row(int x, int y, ChromaPair* pairs) const {
        const auto load_four = [&](int offset, ChromaPair* target) {
            const unsigned u = *reinterpret_cast<const unsigned*>(blue + offset);
            const unsigned v = *reinterpret_cast<const unsigned*>(red + offset);
#pragma unroll
            for (int i = 0; i < 4; ++i)
                target[i] = __byte_perm(u, v, 0x400 + 0x101 * i) & 255 * PAIR_ONE;
        };
        const auto load_one = [&](int offset) { return blue[offset] | red[offset] << 16; };
        load_four(y * pitch + (x >> H2), pairs + H2);
        if (H2) {
            pairs[0] = load_one(y * pitch + max(x / 2 - 1, first_x));
            pairs[COUNT - 1] = load_one(y * pitch + min(x / 2 + 4, last_x));
        } else {
            load_four(y * pitch + x + 4, pairs + COUNT - 4);
        }
    }

    // Computes the eight pixels that start at (x, y), with four fractional bits.
    __device__ void upsample(int x, int y, ChromaPair* output) const {
        ChromaPair sums[COUNT], far[COUNT];
        load_row(x, y >> V2, sums);
        if (V2)
            load_row(x, is_smooth ? min(max(y / 2 + (y % 2 ? 1 : -1), first_y), last_y) : y / 2,
                     far);
#pragma unroll
        for (int i = 0; i < COUNT; ++i) sums[i] = V2 ? 3 * sums[i] + far[i] : 4 * sums[i];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            if (H2) {
                const ChromaPair near = sums[1 + i / 2];
                const bool has_neighbour = is_smooth && (i % 2 == 0 || x / 2 + i / 2 < last_x);
                const int bias = V2 ? 8 - i % 2 : 4 + i % 2 * 4;
                output[i] =
                    3 * near + (has_neighbour ? sums[i / 2 + i % 2 * 2] : near) + bias * PAIR_ONE;
            } else {
                output[i] = 4 * sums[i % COUNT] + (V2 ? 4 + y % 2 * 4 : 0) * PAIR_ONE;
            }
        }
    }
};

struct NeutralChroma {
    __device__ void upsample(int, int, ChromaPair* output) const {
        for (int i = 0; i < 8; ++i) output[i] = 16 * 128 * PAIR_ONE;
    }
};

// Each thread converts runs of eight pixels. Each output row is padded to a multiple of the MCU
// width.
template <typename Chroma>
__device__ void convert_crop(const Scan& scan, const Chroma chroma) {
    const Plane luma(scan, 0);
    const unsigned left = scan.crop_x * luma.h_factor, columns = scan.crop_columns * luma.h_factor;
    const unsigned top = 8 * scan.crop_y * luma.v_factor;
    const unsigned bottom = min(top + 8 * scan.crop_rows * luma.v_factor, scan.height);
    const unsigned block_count = scan.crop_columns * scan.crop_rows * scan.mcu_blocks;
    const unsigned row_step = ((block_count - 1) / TILE_BLOCKS + 1) * TILE_BLOCKS / columns;
    const unsigned thread = (blockIdx.x - scan.first_tile) * TILE_BLOCKS + threadIdx.x;
    if (thread >= row_step * columns) return;
    const unsigned column = left + thread % columns;
    uint2* pixels = scan.get_section<uint2>(0);
    for (unsigned y = top + thread / columns; y < bottom; y += row_step) {
        const unsigned index = y * luma.columns + column;
        const uint2 levels = reinterpret_cast<const uint2*>(luma.samples)[index];
        ChromaPair pairs[8];
        chroma.upsample(8 * column, y, pairs);
        int rgb[24];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            // The level with 16 fractional bits, plus one half.
            const int level =
                __byte_perm(i < 4 ? levels.x : levels.y, 0x8000, 0x4054 + i % 4 * 0x100);
            const int u = int(pairs[i] >> 4 & 255) - 128, v = int(pairs[i] >> 20) - 128;
            rgb[3 * i] = level + 91881 * v;
            rgb[3 * i + 1] = level - 22554 * u - 46802 * v;
            rgb[3 * i + 2] = level + 116130 * u;
        }
#pragma unroll
        for (int i = 0; i < 3; ++i)
            pixels[3 * index + i] = {pack_bytes(rgb + 8 * i), pack_bytes(rgb + 8 * i + 4)};
    }
}

extern "C" __global__ void __launch_bounds__(TILE_BLOCKS) make_rgb(const Scan* scans, int count) {
    __shared__ Scan scan;
    load_scan(scans, count, scan);
    if (!scan.is_valid) return;
    const bool h2 = scan.luma_columns == 2, v2 = scan.luma_rows == 2;
    if (scan.mcu_blocks == 1) return convert_crop(scan, NeutralChroma{});
    if (h2 && v2) return convert_crop(scan, ChromaUpsampler<true, true>(scan));
    if (h2) return convert_crop(scan, ChromaUpsampler<true, false>(scan));
    if (v2) return convert_crop(scan, ChromaUpsampler<false, true>(scan));
    convert_crop(scan, ChromaUpsampler<false, false>(scan));
}
