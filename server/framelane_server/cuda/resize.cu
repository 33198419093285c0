// Computes a batch of network inputs from frames of any size, format and orientation in one launch:
// colour conversion, resize, crop or padding, and normalisation.
//
// kernels.py defines the model's settings as macros. A block computes one TILE x TILE square of one
// input in two passes, as Pillow does. The first resizes source lines into shared memory, a chunk
// at a time, and the second accumulates those lines. Weights are computed on demand, so the scale
// factor has no limit.

constexpr int TILE = 32;
constexpr int WARPS = 8;
constexpr int PER_THREAD = TILE / WARPS;
constexpr int MAX_EXACT_NEAREST_LENGTH = 8192;

// TENSOR_FORMAT, PixelFormat in frames/layout.py, and NV12 whose U and V take one 16-bit load.
enum { TENSOR, RGB, BGR, RGBA, BGRA, GREY, RGB_FLOAT32, GREY_FLOAT32, NV12, I420, ALIGNED_NV12 };
#define FRAME_FORMAT_CASES                                                                   \
    CASE(RGB) CASE(BGR) CASE(RGBA) CASE(BGRA) CASE(GREY) CASE(RGB_FLOAT32) CASE(GREY_FLOAT32) \
    CASE(NV12) CASE(I420)
constexpr int ROTATED = -1;  // In place of a format: any frame whose sample has a rotation.
constexpr float ROTATION_STEP_COUNT = 65532;

struct Half {
    unsigned short bits;

    __device__ explicit operator float() const {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }
};

template <typename T>
__device__ void store_value(T* target, float value) {
    *target = T(value);
}

template <>
__device__ void store_value(Half* target, float value) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(target->bits) : "f"(value));
}

template <>
__device__ void store_value(unsigned char* target, float value) {
    *target = fminf(fmaxf(rintf(value), 0.f), 255.f);
}

__device__ float to_byte(float value) { return fminf(fmaxf(floorf(value + 0.5f), 0.f), 255.f); }

// The GPU has few units that convert integers to floats, so the inner loop uses an addition:
// a float of at least 2^23 is an integer, stored in its low mantissa bits.
constexpr float TWO_POW_23 = 1 << 23, INV_255 = 1.f / 255.f;

// Byte INDEX of `bytes`, minus `bias`.
template <int INDEX = 0>
__device__ float to_float(unsigned bytes, float bias = 0.f) {
    return __uint_as_float(__byte_perm(bytes, __float_as_uint(TWO_POW_23), 0x7440 + INDEX)) -
           (TWO_POW_23 + bias);
}

// a * b + c, clamped to [0, 1] in the same instruction.
__device__ float saturate_fma(float a, float b, float c) {
    float result;
    asm("fma.rn.ftz.sat.f32 %0, %1, %2, %3;" : "=f"(result) : "f"(a), "f"(b), "f"(c));
    return result;
}

// One axis of the region, after EXIF orientation.
struct Axis {
    int source, resized, shift;  // The two lengths, and the input index of resized pixel 0.
    int step_x, step_y;          // The offset in the stored frame of one pixel along it.
};

// The source pixels that contribute to one resized pixel.
struct Window {
    int first, end;
    float start, step;  // The filter's argument at `first`, and its increment per pixel.
    float gain;         // Normalises the weights to a sum of 1.

    __device__ float get_weight(int index) const {
        const float x = fabsf(start + (index - first) * step);
        if (SUPPORT == 0) return 1.f;
        if (SUPPORT == 1) return fmaxf(1.f - x, 0.f);
        if (SUPPORT == 3) {  // Lanczos: sinc(x) * sinc(x / 3).
            constexpr float PI_SQUARED = 9.8696044f;
            return x < 1e-6f ? 1.f : 3.f * sinpif(x) * sinpif(x / 3.f) / (PI_SQUARED * x * x);
        }
        constexpr float a = PILLOW ? -0.5f : -0.75f;
        // The cubic's two pieces, each with its root at 1 factored out. x never exceeds 2.
        const float inner = ((a + 2.f) * x - 1.f) * x - 1.f;
        const float outer = (a * x - 4.f * a) * x + 4.f * a;
        return (x - 1.f) * (x < 1.f ? inner : outer);
    }
};

__device__ int find_nearest(const Axis& axis, int index) {
    if (!PILLOW) return index * (1.0 / (double(axis.resized) / axis.source));
    const double scale = double(axis.source) / axis.resized;
    if (axis.resized > MAX_EXACT_NEAREST_LENGTH) return (index + 0.5) * scale;
    // Pillow accumulates its steps, and the rounding of that sum breaks ties.
    double position = scale / 2;
    for (int i = 0; i < index; ++i) position = __dadd_rn(position, scale);
    return position;
}

// Padding uses the nearest image pixel's window, and its result is discarded.
__device__ Window get_window(const Axis& axis, int input_index, bool fixed_point) {
    const int index = min(max(input_index - axis.shift, 0), axis.resized - 1);
    if (SUPPORT == 0) {
        const int nearest = min(find_nearest(axis, index), axis.source - 1);
        return {nearest, nearest + 1, 0.f, 0.f, 1.f};
    }
    const double scale = double(axis.source) / axis.resized;
    const double filter_scale = PILLOW ? fmax(scale, 1.0) : 1.0;
    const double centre = (index + 0.5) * scale;
    if (fixed_point) {
        const float position = centre - 0.5, left = floorf(position);
        return {int(left), int(left) + 2, rintf((position - left) * 2048.f) / -2048.f, 1.f, 1.f};
    }
    int first = floor(centre - SUPPORT * filter_scale + 0.5);
    int end = floor(centre + SUPPORT * filter_scale + 0.5);
    if (PILLOW) {  // Pillow truncates the filter at the edge. OpenCV replicates the edge pixel.
        first = max(first, 0);
        end = min(end, axis.source);
    }
    const float step = 1.f / float(filter_scale);
    Window taps = {first, end, float(first + 0.5 - centre) * step, step, 0.f};
    float total = 0.f;
    for (int tap = first; tap < end; ++tap) total += taps.get_weight(tap);
    taps.gain = 1.f / total;
    return taps;
}

__device__ int clamp_index(const Axis& axis, int index) {
    return PILLOW ? index : min(max(index, 0), axis.source - 1);
}

__device__ const unsigned char* get_row(const Sample& s, int plane, unsigned y) {
    return reinterpret_cast<const unsigned char*>(s.base + s.offsets[plane]) +
           size_t(y) * s.pitches[plane];
}

__host__ __device__ constexpr bool is_float(int format) {
    return format == RGB_FLOAT32 || format == GREY_FLOAT32;
}

// OpenCV's bilinear filter has 11-bit weights for 8-bit pixels. It truncates the first pass to 7
// fractional bits, and each term of the second to 2.
__device__ bool is_fixed_point(int format) { return !PILLOW && SUPPORT == 1 && !is_float(format); }

__device__ float multiply_fixed_point(float weight, float value) {
    return (int(weight * 2048.f) * int(value * 128.f) >> 16) * 0.25f;
}

// Colour from YUV stays unrounded in [0, 1] until the first pass ends, which saves 20% of the pass.
__host__ __device__ constexpr bool is_unit_range(int format) {
    return format >= NV12 && CHANNELS == 3;
}

// An 8-bit value over `background`, rounded to the nearest integer as Pillow rounds it.
__device__ float composite_alpha(float value, float alpha, float background) {
    return floorf(fmaf(value, alpha, background * (255.f - alpha)) * INV_255 + 0.5f);
}

// Loads the stored pixel (x, y) as RGB, or as grey for a model of one channel.
template <int FORMAT>
__device__ void load_pixel(const Sample& s, unsigned x, unsigned y, float* pixel) {
    float r, g, b;
    if (is_float(FORMAT)) {
        constexpr int stride = FORMAT == RGB_FLOAT32;
        const float* src = reinterpret_cast<const float*>(get_row(s, 0, y)) + x * (1 + 2 * stride);
        r = __ldg(src) * s.gain, g = __ldg(src + stride) * s.gain;
        b = __ldg(src + 2 * stride) * s.gain;
    } else if (FORMAT >= NV12) {
        const unsigned char* u_src = get_row(s, 1, y / 2) + (FORMAT == I420 ? x / 2 : x & ~1u);
        const unsigned char* v_src = FORMAT == I420 ? get_row(s, 2, y / 2) + x / 2 : u_src + 1;
        const unsigned uv = FORMAT == ALIGNED_NV12
                                ? __ldg(reinterpret_cast<const unsigned short*>(u_src))
                                : __ldg(u_src) | __ldg(v_src) << 8;
        const float u = to_float<0>(uv, 128.f), v = to_float<1>(uv, 128.f);
        const float luma = to_float(__ldg(get_row(s, 0, y) + x), s.black) * (s.luma_gain * INV_255);
        r = saturate_fma(v, s.v_red * INV_255, luma);
        g = saturate_fma(v, s.v_green * INV_255, fmaf(u, s.u_green * INV_255, luma));
        b = saturate_fma(u, s.u_blue * INV_255, luma);
        if (!is_unit_range(FORMAT))
            r = rintf(r * 255.f), g = rintf(g * 255.f), b = rintf(b * 255.f);
    } else {
        constexpr int bytes = FORMAT == GREY ? 1 : FORMAT == RGB || FORMAT == BGR ? 3 : 4;
        constexpr int stride = FORMAT != GREY, red = FORMAT == BGR || FORMAT == BGRA ? 2 : 0;
        const unsigned char* src = get_row(s, 0, y) + x * bytes;
        r = to_float(__ldg(src + red));
        g = to_float(__ldg(src + stride));
        b = to_float(__ldg(src + 2 * stride - red));
        if (COMPOSITE && bytes == 4) {
            const float alpha = to_float(__ldg(src + 3));
            r = composite_alpha(r, alpha, BACKGROUND_R);
            g = composite_alpha(g, alpha, BACKGROUND_G);
            b = composite_alpha(b, alpha, BACKGROUND_B);
        }
    }
#if CHANNELS == 3
    pixel[0] = r, pixel[1] = g, pixel[2] = b;
#else
    // Pillow's weights, which are exact in floats for 8-bit values.
    const float grey = (r * 19595.f + g * 38470.f + b * 7471.f) / 65536.f;
    pixel[0] = is_float(FORMAT) ? grey : floorf(grey + 0.5f);
#endif
}

// The EXIF orientation selects a corner of the stored frame, and a direction along each axis.
__device__ int get_sign_x(int o) { return o == 2 || o == 3 || o == 7 || o == 8 ? -1 : 1; }
__device__ int get_sign_y(int o) { return o == 3 || o == 4 || o == 6 || o == 7 ? -1 : 1; }

struct Pixel {
    float values[CHANNELS];
};

// Interpolates the pixel (u, v) of the rotated axes. As a call that reads the record from global
// memory, it adds no registers to the other formats.
__device__ __noinline__ Pixel load_rotated_pixel(const Sample& s, int u, int v) {
    float sin, cos;
    sincospif(s.rotation / (ROTATION_STEP_COUNT / 2), &sin, &cos);
    const float upright_x = (u + 0.5f) * cos - (v + 0.5f) * sin;
    const float upright_y = (u + 0.5f) * sin + (v + 0.5f) * cos;
    float x = s.orientation < 5 ? upright_x : upright_y;
    float y = s.orientation < 5 ? upright_y : upright_x;
    Pixel sum = {};
    if (x < 0.f || x > s.width || y < 0.f || y > s.height) return sum;
    x = fmaxf((get_sign_x(s.orientation) < 0 ? s.width - x : x) - 0.5f, 0.f);
    y = fmaxf((get_sign_y(s.orientation) < 0 ? s.height - y : y) - 0.5f, 0.f);
#pragma unroll 1
    for (int tap = 0; tap < 4; ++tap) {
        const int tap_x = int(x) + tap % 2, tap_y = int(y) + tap / 2;
        const float weight = (1.f - fabsf(tap_x - x)) * (1.f - fabsf(tap_y - y));
        const int edge_x = min(tap_x, s.width - 1), edge_y = min(tap_y, s.height - 1);
        float pixel[CHANNELS];
        switch (s.format) {
#define CASE(FORMAT) \
    case FORMAT: load_pixel<FORMAT>(s, edge_x, edge_y, pixel); break;
            FRAME_FORMAT_CASES
#undef CASE
        }
        const float gain = is_unit_range(s.format) ? 255.f : 1.f;
        for (int c = 0; c < CHANNELS; ++c) sum.values[c] += weight * gain * pixel[c];
    }
    if (!is_float(s.format)) {
        for (int c = 0; c < CHANNELS; ++c) sum.values[c] = to_byte(sum.values[c]);
    }
    return sum;
}

// The parameters of the first pass, which resizes source lines.
struct Pass {
    int corner_x, corner_y;  // The stored pixel at the oriented region's top left.
    Axis along, across;
    int chunk, end;  // The first line of this chunk, and the end of the lines that the tile needs.
    const Sample* record;  // In global memory.
};

typedef float Lines[CHANNELS][TILE][TILE + 1];

// Computes one tile column for COUNT lines of the chunk. With ROWS, lines are rows of the frame.
template <int FORMAT, bool ROWS, int COUNT>
__device__ void resize_column(const Sample& s, const Pass& p, const Window taps, int column,
                              int first_line, Lines& lines) {
    if (p.chunk + first_line >= p.end) return;
    int line_pos[COUNT];
    for (int i = 0; i < COUNT; ++i) {
        const int line = clamp_index(p.across, min(p.chunk + first_line + i, p.end - 1));
        line_pos[i] =
            ROWS ? p.corner_y + line * p.across.step_y : p.corner_x + line * p.across.step_x;
    }
    float sums[COUNT][CHANNELS] = {};
#pragma unroll PER_THREAD / COUNT
    for (int tap = taps.first; tap < taps.end; ++tap) {
        const float weight = taps.get_weight(tap);
        const int step = clamp_index(p.along, tap);
        const int pos =
            ROWS ? p.corner_x + step * p.along.step_x : p.corner_y + step * p.along.step_y;
        for (int i = 0; i < COUNT; ++i) {
            const int x = ROWS ? pos : line_pos[i], y = ROWS ? line_pos[i] : pos;
            Pixel pixel;
            if constexpr (FORMAT == ROTATED) pixel = load_rotated_pixel(*p.record, x, y);
            else load_pixel<FORMAT>(s, x, y, pixel.values);
            for (int c = 0; c < CHANNELS; ++c) sums[i][c] += weight * pixel.values[c];
        }
    }
    for (int i = 0; i < COUNT; ++i) {
        for (int c = 0; c < CHANNELS; ++c) {
            const float value = sums[i][c] * (taps.gain * (is_unit_range(FORMAT) ? 255.f : 1.f));
            const bool is_rounded = PILLOW && !is_float(FORMAT == ROTATED ? s.format : FORMAT);
            lines[c][first_line + i][column] = is_rounded ? to_byte(value) : value;
        }
    }
}

// In both cases a warp reads along a stored row: reading down a column is seven times slower.
template <int FORMAT>
__device__ void resize_chunk(const Sample& s, const Pass& p, const Window* taps, Lines& lines) {
    const int first = threadIdx.y * PER_THREAD;
    if (p.along.step_x) {
        resize_column<FORMAT, true, PER_THREAD>(s, p, taps[threadIdx.x], threadIdx.x, first, lines);
    } else {
#pragma unroll 1
        for (int column = first; column < first + PER_THREAD; ++column) {
            resize_column<FORMAT, false, 1>(s, p, taps[column], column, threadIdx.x, lines);
        }
    }
}

// Runs both passes. The sums stay in shared memory, because the first pass needs all the registers.
template <int FORMAT>
__device__ void resize_tile(const Sample& s, Pass p, const Window (&windows)[2][TILE], Lines& lines,
                            Lines& sums) {
    for (; p.chunk < p.end; p.chunk += TILE) {
        resize_chunk<FORMAT>(s, p, windows[0], lines);
        __syncthreads();
#pragma unroll 1
        for (int row = threadIdx.y; row < TILE; row += WARPS) {
            const Window taps = windows[1][row];
            const int first = max(taps.first, p.chunk), end = min(taps.end, p.chunk + TILE);
            if (first >= end) continue;
            float sum[CHANNELS] = {};
#pragma unroll 2
            for (int line = first; line < end; ++line) {
                const float weight = taps.get_weight(line);
                for (int c = 0; c < CHANNELS; ++c) {
                    const float value = lines[c][line - p.chunk][threadIdx.x];
                    sum[c] += is_fixed_point(FORMAT == ROTATED ? s.format : FORMAT)
                                  ? multiply_fixed_point(weight, value)
                                  : weight * value;
                }
            }
            for (int c = 0; c < CHANNELS; ++c) sums[c][row][threadIdx.x] += sum[c] * taps.gain;
        }
        __syncthreads();
    }
}

// The size of the network's input. It is an argument, so that all buckets share one kernel.
struct Size {
    int width, height;
};

// The index of channel c of pixel (x, y) in one input. BLOCK > 1 applies space-to-depth.
__device__ int get_input_index(Size size, int x, int y, int c) {
    if (PLANAR) return (c * size.height + y) * size.width + x;
    return ((y / BLOCK) * (size.width / BLOCK) + x / BLOCK) * DEPTH +
           ((y % BLOCK) * BLOCK + x % BLOCK) * CHANNELS + c;
}

__device__ void write_pixel(const Sample& s, Size size, int x, int y, const float* rgb,
                            const float* means, const float* gains, INPUT_TYPE* input,
                            MASK_TYPE* mask) {
    if (x >= size.width || y >= size.height) return;
    const bool padding = unsigned(x - s.left) >= unsigned(s.resized_width) ||
                         unsigned(y - s.top) >= unsigned(s.resized_height);
    for (int c = 0; c < CHANNELS; ++c) {
        const float pixel = padding ? PAD_VALUE(c) : rgb[REVERSED ? CHANNELS - 1 - c : c];
        const float mean = means[MEAN_IMAGE ? (y * size.width + x) * CHANNELS + c : c];
        store_value(input + get_input_index(size, x, y, c),
                    padding && ZERO_PADDING ? 0.f : (pixel - mean) * gains[c]);
    }
    if (MASK) store_value(mask + y * size.width + x, padding ? 0.f : 1.f);
}

// Copies one tile of a caller's preprocessed tensors, converting their type and layout.
__device__ void copy_tile(const Sample& s, Size size, INPUT_TYPE* input, MASK_TYPE* mask) {
    const auto* image = reinterpret_cast<const TENSOR_TYPE*>(s.base + s.offsets[0]);
    const auto* source_mask = reinterpret_cast<const MASK_TYPE*>(s.base + s.offsets[1]);
    const int x = blockIdx.x * TILE + threadIdx.x;
    const int end = min(size.height, int(blockIdx.y + 1) * TILE), area = size.height * size.width;
    for (int y = blockIdx.y * TILE + threadIdx.y; y < end && x < size.width; y += WARPS) {
        const int i = y * size.width + x;
        for (int c = 0; c < CHANNELS; ++c) {
            const float value(image[TENSOR_PLANAR ? c * area + i : i * CHANNELS + c]);
            store_value(input + get_input_index(size, x, y, c), value);
        }
        if (MASK) store_value(mask + i, s.pitches[1] ? float(source_mask[i]) : 1.f);
    }
}

extern "C" __global__ void __launch_bounds__(TILE* WARPS, 4)
    make_inputs(const Sample* __restrict__ samples, const float* __restrict__ means,
                const float* __restrict__ gains, INPUT_TYPE* inputs, MASK_TYPE* masks, int width,
                int height) {
    const Size size = {width, height};
    __shared__ Lines lines, sums;
    __shared__ Window windows[2][TILE];
    const Sample s = samples[blockIdx.z];
    inputs += blockIdx.z * (size_t(size.height / BLOCK) * (size.width / BLOCK) * DEPTH);
    masks += blockIdx.z * (size_t(size.height) * size.width);
    if (s.format == TENSOR) return copy_tile(s, size, inputs, masks);

    const int o = s.rotation ? 1 : s.orientation;  // `load_rotated_pixel` applies it otherwise.
    const int sign_x = get_sign_x(o), sign_y = get_sign_y(o);
    const Axis x_axis = {s.region_width, s.resized_width, s.left, o < 5 ? sign_x : 0,
                         o < 5 ? 0 : sign_y};
    const Axis y_axis = {s.region_height, s.resized_height, s.top, o < 5 ? 0 : sign_x,
                         o < 5 ? sign_y : 0};
    const int corner_x =
        (sign_x < 0) * (s.width - 1) + s.region_x * x_axis.step_x + s.region_y * y_axis.step_x;
    const int corner_y =
        (sign_y < 0) * (s.height - 1) + s.region_x * x_axis.step_y + s.region_y * y_axis.step_y;

    const bool transposed = PILLOW && s.vertical_first;
    const Axis along = transposed ? y_axis : x_axis, across = transposed ? x_axis : y_axis;
    const int tile_along = (transposed ? blockIdx.y : blockIdx.x) * TILE;
    const int tile_across = (transposed ? blockIdx.x : blockIdx.y) * TILE;
    for (int line = threadIdx.y; line < TILE; line += WARPS) {
        for (int c = 0; c < CHANNELS; ++c) sums[c][line][threadIdx.x] = 0.f;
    }
    const bool fixed_point = is_fixed_point(s.format);
    if (threadIdx.y == 0)
        windows[0][threadIdx.x] = get_window(along, tile_along + threadIdx.x, fixed_point);
    if (threadIdx.y == 1)
        windows[1][threadIdx.x] = get_window(across, tile_across + threadIdx.x, fixed_point);
    __syncthreads();

    const bool all_padding =
        tile_along + TILE <= along.shift || tile_along >= along.shift + along.resized ||
        tile_across + TILE <= across.shift || tile_across >= across.shift + across.resized;
    const int first = windows[1][0].first, end = all_padding ? first : windows[1][TILE - 1].end;
    const Pass pass = {corner_x, corner_y, along, across, first, end, samples + blockIdx.z};
    const bool even_chroma = ((s.base + s.offsets[1]) | s.pitches[1]) % 2 == 0;
    switch (s.rotation ? ROTATED : s.format == NV12 && even_chroma ? ALIGNED_NV12 : s.format) {
#define CASE(FORMAT) \
    case FORMAT: resize_tile<FORMAT>(s, pass, windows, lines, sums); break;
        FRAME_FORMAT_CASES
        CASE(ALIGNED_NV12)
        CASE(ROTATED)
    }

    for (int y = threadIdx.y, x = threadIdx.x; y < TILE; y += WARPS) {
        float pixel[CHANNELS];
        for (int c = 0; c < CHANNELS; ++c) {
            const float sum = transposed ? sums[c][x][y] : sums[c][y][x];
            pixel[c] = is_float(s.format) ? sum : to_byte(sum);
        }
        write_pixel(s, size, blockIdx.x * TILE + x, blockIdx.y * TILE + y, pixel, means, gains,
                    inputs, masks);
    }
}
