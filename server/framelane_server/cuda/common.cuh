// Prepended to every kernel's source.

constexpr unsigned FULL_WARP = 0xffffffffu;

// SAMPLE_DTYPE in frames/preprocess.py.
struct Sample {
    unsigned long long base, offsets[3];
    unsigned pitches[3];
    int format, width, height, orientation;
    int region_x, region_y, region_width, region_height;
    int resized_width, resized_height, left, top;
    unsigned short vertical_first, rotation;
    float gain;
    float black, luma_gain, v_red, u_green, v_green, u_blue;
    int background;  // Unused: resize.cu has it as a compile-time constant.
};

// Where to write the first `size` bytes of a row's raster: see backends/tensorrt/outputs.py.
struct RasterTarget {
    unsigned char* data;
    long long size;
};

// An integer sort key that orders by value, and ranks the lower index higher in a tie.
typedef unsigned long long Rank;

__device__ inline Rank compute_rank(float value, unsigned index) {
    const unsigned bits = __float_as_uint(value + 0.f);
    return Rank(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~index;
}

__device__ inline Rank reduce_warp_max(Rank rank) {
    for (int step = 16; step; step /= 2) rank = max(rank, __shfl_xor_sync(FULL_WARP, rank, step));
    return rank;
}

__device__ inline float reduce_warp_sum(float value) {
    for (int step = 16; step; step /= 2) value += __shfl_xor_sync(FULL_WARP, value, step);
    return value;
}

__device__ inline float sigmoid(float logit) { return 1.f / (1.f + expf(-logit)); }

__device__ inline float get_nan() { return __int_as_float(0x7fc00000); }
