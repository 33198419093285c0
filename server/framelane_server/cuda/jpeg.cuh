// Types shared by the stages of the JPEG decoders. For a baseline file, jpeg_scan.cu indexes the
// start of each 8x8 block. For a progressive file, jpeg_script.cu lists the scans, and
// jpeg_progressive.cu decodes them to coefficients. jpeg_pixels.cu then computes the pixels.

constexpr int SCAN_THREADS = 1024;

// SCAN_DTYPE in frames/jpeg.py.
struct Scan {
    unsigned long long file, workspace;  // Device addresses. A baseline file is overwritten.
    unsigned first_tile;                 // In the grid of the kernels of jpeg_pixels.cu.
    unsigned is_valid;                   // The result: whether the pixels are the file's.
    unsigned data_offset, file_size;     // `data_offset` is that of the entropy-coded data.
    unsigned huffman_offsets[4];         // Of the tables DC 0, DC 1, AC 0 and AC 1, or 0 if absent.
    unsigned quant_offsets[3];           // Of each component's quantisation table.
    unsigned width, height, mcu_columns, block_count, restart_blocks;
    unsigned luma_columns, luma_rows, mcu_blocks;  // Of one MCU, in blocks.
    // Four bits for each block of an MCU select its DC and AC tables, and repeat with this period.
    unsigned table_selectors, selector_period;
    unsigned planes_offset, state_offset, index_offset, limits_offset;  // In the workspace.
    unsigned short crop_x, crop_y, crop_columns, crop_rows;  // The MCUs to convert to pixels.

    // __cvta_global_to_generic would give faster loads, but NVRTC 13.0 then never finishes.
    __device__ unsigned char* bytes() const { return reinterpret_cast<unsigned char*>(file); }
    template <typename T>
    __device__ T* get_section(unsigned offset) const {
        return reinterpret_cast<T*>(workspace + offset);
    }
};

// One component's samples. Luma comes first, and each plane's blocks are in row-major order.
struct Plane {
    unsigned h_factor, v_factor, columns, first_block;  // The factors are the sampling factors.
    unsigned char* samples;

    __device__ Plane(const Scan& scan, unsigned component)
        : h_factor(component ? 1 : scan.luma_columns), v_factor(component ? 1 : scan.luma_rows) {
        const unsigned mcus = scan.block_count / scan.mcu_blocks;
        columns = scan.mcu_columns * h_factor;
        first_block = component ? mcus * (scan.luma_columns * scan.luma_rows + component - 1) : 0;
        samples = scan.get_section<unsigned char>(scan.planes_offset + 64 * first_block);
    }
    __device__ unsigned char* get_row(unsigned y) const { return samples + y * columns * 8; }
};

// A decoded Huffman code: the length of the code and its value in bits, the length of the value,
// and the number of coefficients to advance by.
struct Code {
    static constexpr unsigned END_OF_BLOCK = 64, INVALID = 127;
    unsigned short packed;

    __device__ static Code pack(unsigned code_bits, unsigned value_bits, unsigned run) {
        return {static_cast<unsigned short>((code_bits + value_bits) | value_bits << 5 | run << 9)};
    }
    __device__ static Code create_invalid() { return pack(16, 0, INVALID); }
    __device__ static Code create_dc(int code_bits, int symbol) {
        return symbol <= 11 ? pack(code_bits, symbol, 1) : create_invalid();
    }
    __device__ unsigned bit_count() const { return packed & 31; }
    __device__ unsigned value_bits() const { return packed >> 5 & 15; }
    __device__ unsigned run_length() const { return packed >> 9; }

    // `window` starts with the code.
    __device__ int decode_value(unsigned window) const {
        const int mask = (1 << value_bits()) - 1;
        const int raw = window >> (32 - bit_count()) & mask;
        return 2 * raw > mask ? raw : raw - mask;
    }
};

// Canonical codes are sorted by length, so the table's resolution increases towards the top of the
// code space. It is indexed by a code's first SHORT_BITS bits, by 12 for the top MEDIUM_SIZE of
// those prefixes, and by all 16 for the top LONG_SIZE. Encoders put no longer code below these
// ranges; one would be decoded as invalid.
template <int SHORT_BITS, int MEDIUM_SIZE, int LONG_SIZE>
struct alignas(16) CodeTable {
    static constexpr int FIRST_MEDIUM = (1 << 12) - MEDIUM_SIZE, FIRST_LONG = (1 << 16) - LONG_SIZE;
    static constexpr int MEDIUM_INDEX = FIRST_MEDIUM >> (12 - SHORT_BITS);
    static constexpr int LONG_INDEX = MEDIUM_INDEX + MEDIUM_SIZE - LONG_SIZE / 16;
    Code codes[LONG_INDEX + LONG_SIZE];

    __device__ Code find_code(unsigned window) const {
        int index =
            max(int(window >> (32 - SHORT_BITS)), int(window >> 16) - FIRST_LONG + LONG_INDEX);
        if (LONG_INDEX > MEDIUM_INDEX)
            index = max(index, int(window >> 20) - FIRST_MEDIUM + MEDIUM_INDEX);
        return codes[index];
    }

    // Called by `thread_count` threads. `definition` is a table of a DHT segment, and `create_code`
    // takes a code's length and symbol. Returns false if libjpeg would reject the definition.
    template <typename CreateCode>
    __device__ bool build(const unsigned char* definition, int thread, int thread_count,
                          CreateCode create_code) {
        const unsigned char* symbols = definition + 17;
        // The `count` codes of `bits` bits, padded to 16, run from `start` to `end`.
        int bits = 0, start = 0, end = 0, first_symbol = 0, count = 0;
        const auto increment_length = [&] {
            first_symbol += count, count = definition[++bits];
            start = end, end += count << (16 - bits);
        };
        for (int i = thread; i < LONG_INDEX + LONG_SIZE; i += thread_count) {
            const int index_bits = i >= LONG_INDEX ? 16 : i >= MEDIUM_INDEX ? 12 : SHORT_BITS;
            const int bias = i >= LONG_INDEX     ? FIRST_LONG - LONG_INDEX
                             : i >= MEDIUM_INDEX ? FIRST_MEDIUM - MEDIUM_INDEX
                                                 : 0;
            const int next16 = (i + bias) << (16 - index_bits);
            while (bits < 16 && next16 >= end) increment_length();
            codes[i] =
                next16 < end && bits <= index_bits
                    ? create_code(bits, symbols[first_symbol + ((next16 - start) >> (16 - bits))])
                    : Code::create_invalid();
        }
        while (bits < 16) increment_length();
        bool is_valid = end < 1 << 16;  // All ones is never a code.
        const bool is_dc = definition[0] < 16;
        for (int i = thread; is_dc && i < first_symbol + count; i += thread_count) {
            is_valid &= symbols[i] < 16;
        }
        return is_valid;
    }
};

typedef CodeTable<11, 64, 1024> HuffmanTable;

// Reads data from which markers and stuffed bytes have been removed.
struct BitReader {
    const unsigned* words;
    unsigned bit, end_of_high;  // To advance by less than 32 bits, add to `bit`.
    unsigned high, low, next;   // `next` is prefetched, to overlap with the table lookups.

    __device__ BitReader(const void* data, unsigned start)
        : words(static_cast<const unsigned*>(data)), bit(start), end_of_high((start | 31) + 1) {
        high = words[bit / 32], low = words[bit / 32 + 1], next = words[bit / 32 + 2];
    }
    // Returns the next 32 bits.
    __device__ unsigned peek_bits() {
        // With the moves inside the branch, the compiler waits for the load in the same call.
        const bool is_consumed = bit >= end_of_high;
        high = is_consumed ? low : high, low = is_consumed ? next : low;
        if (is_consumed) next = words[end_of_high / 32 + 2], end_of_high += 32;
        return __funnelshift_l(low, high, bit);
    }
};

// A running sum of each component's DC differences, in 16 bits of every 20.
typedef unsigned long long DcSums;
constexpr int DC_FIELD_BITS = 20;
constexpr DcSums DC_MASK = 0xffff0ffff0ffff, RESTARTED = 1ull << 63;

struct AddDc {
    __device__ DcSums operator()(DcSums a, DcSums b) const {
        return b & RESTARTED ? b : (a + b) & (DC_MASK | RESTARTED);
    }
};

struct alignas(8) BlockEntry {
    unsigned ac_bit;    // The bit after its DC code.
    unsigned short dc;  // Relative to `DecoderState::dc_prefix[chunk]`.
    unsigned short chunk;
};

// Starts the state section of every workspace.
struct QuantTables {
    unsigned char values[3][64];
};

// DECODER_STATE_BYTES in frames/jpeg.py is its size.
struct DecoderState : QuantTables {
    HuffmanTable ac_tables[2];
    DcSums dc_prefix[SCAN_THREADS];
};

constexpr unsigned MAX_PROGRESSIVE_SCANS = 32;  // One for each lane of a warp.

// One scan of a progressive file. It adds bit `shift`, or all bits from `shift` up, to the
// coefficients from `first` to `last`.
struct ProgressiveScan {
    unsigned char component_mask, first, last, shift;
    bool is_refinement;
    unsigned huffman_offsets[3];                // In the file, of each component's table.
    unsigned bits_offset, limits_offset;        // In the workspace, of what `strip_markers` writes.
    unsigned columns, mcu_count, restart_mcus;  // With one component, an MCU is one block.
    unsigned dependency_mask;  // The earlier scans that make coefficients of its band nonzero.

    __device__ unsigned long long get_band() const { return ~0ull << first & ~0ull >> (63 - last); }
};

// Takes the place of `DecoderState` in a progressive file's workspace. The section at
// `index_offset` then has a mask of each block's nonzero AC coefficients, and the coefficients
// start the workspace.
struct ScanScript : QuantTables {
    unsigned scan_count;
    ProgressiveScan scans[MAX_PROGRESSIVE_SCANS];
};

static_assert(sizeof(ScanScript) <= sizeof(DecoderState));

// Coefficients 2i and 2i + 1 of a block share word i * block_count + block. An AC coefficient is a
// magnitude and this sign bit, so that every scan adds its bits with an atomic OR.
constexpr unsigned SIGN_BIT = 0x8000;

// Every thread of the block must call this.
template <typename Word, typename T>
__device__ void copy_cooperatively(T& target, const T& source) {
    for (unsigned i = threadIdx.x; i < sizeof(T) / sizeof(Word); i += blockDim.x) {
        reinterpret_cast<Word*>(&target)[i] = reinterpret_cast<const Word*>(&source)[i];
    }
}

// The body of a decoder's first kernel, which has a thread block for each file. `host_scans` is in
// pinned memory. `scans` receives a device copy, for the kernels that follow.
template <bool (*PROCESS)(const Scan&)>
__device__ void process_file(Scan* host_scans, Scan* scans) {
    __shared__ Scan scan;
    copy_cooperatively<unsigned>(scan, host_scans[blockIdx.x]);
    __syncthreads();
    if (const unsigned i = threadIdx.x; i < sizeof(QuantTables)) {
        scan.get_section<QuantTables>(scan.state_offset)->values[i / 64][i % 64] =
            scan.bytes()[scan.quant_offsets[i / 64] + i % 64];
    }
    const bool is_valid = PROCESS(scan);
    if (!threadIdx.x) host_scans[blockIdx.x].is_valid = scan.is_valid = is_valid;
    __syncthreads();
    copy_cooperatively<unsigned>(scans[blockIdx.x], scan);
}
