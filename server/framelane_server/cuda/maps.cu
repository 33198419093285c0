// Checks a network's maps, and resizes them to their images. tasks/maps.py is the reference.
// Each kernel but the first has one row of blocks for each row of the batch.

// As in tasks/segmentation.py.
enum Values { SCORES, CLASS_INDICES, FOREGROUND_LOGIT, FOREGROUND_PROBABILITY };

#define FOR_EACH_INDEX(index, count)                                            \
    for (unsigned index = blockIdx.x * blockDim.x + threadIdx.x; index < count; \
         index += gridDim.x * blockDim.x)

// Where the pixels of one axis of a region are in the network's map.
struct Axis {
    float origin, step;
    int first, last;  // The map's pixels that the image covers.

    __device__ Axis(int size, int resized_size, int offset, int input_size, int map_size,
                    int align_corners) {
        if (align_corners) {
            const float scale = float(map_size - 1) / max(1, input_size - 1);
            origin = offset * scale;
            step = scale * (resized_size - 1) / max(1, size - 1);
        } else {
            const float scale = float(map_size) / input_size;
            step = scale * resized_size / size;
            origin = offset * scale + 0.5f * step - 0.5f;
        }
        first = offset * map_size / input_size;
        last = min(map_size, ((offset + resized_size) * map_size + input_size - 1) / input_size) - 1;
    }

    __device__ float locate(unsigned pixel) const { return origin + step * pixel; }
    __device__ int clip(int index) const { return min(max(index, first), last); }
};

extern "C" __global__ void write_sizes(const Sample* samples, int* sizes) {
    sizes[2 * blockIdx.x] = samples[blockIdx.x].region_height;
    sizes[2 * blockIdx.x + 1] = samples[blockIdx.x].region_width;
}

// Every thread of the block must call this. `sizes` may be host memory, so few threads write it.
__device__ void mark_if_invalid(bool is_invalid, int* sizes) {
    if (__syncthreads_or(is_invalid) && threadIdx.x < 2) sizes[2 * blockIdx.y + threadIdx.x] = -1;
}

extern "C" __global__ void check_depth(const float* __restrict__ maps, int pixel_count, int* sizes,
                                       int /* is_bicubic */) {
    const float* map = maps + size_t(blockIdx.y) * pixel_count;
    bool is_invalid = false;
    FOR_EACH_INDEX(pixel, pixel_count) is_invalid |= !isfinite(map[pixel]);
    mark_if_invalid(is_invalid, sizes);
}

// PyTorch's weight of a tap at `distance`. The bilinear filter's outer two of four taps have none.
__device__ float compute_weight(float distance, bool is_bicubic) {
    const float x = fabsf(distance), a = -0.75f;
    if (!is_bicubic) return fmaxf(0.f, 1.f - x);
    return x < 1.f ? ((a + 2.f) * x - a - 3.f) * x * x + 1.f : (((x - 5.f) * x + 8.f) * x - 4.f) * a;
}

extern "C" __global__ void render_depth(const float* __restrict__ maps, const Sample* samples,
                                        const RasterTarget* targets, int input_width,
                                        int input_height, int map_width, int map_height,
                                        int align_corners, int is_bicubic) {
    const Sample& s = samples[blockIdx.y];
    const RasterTarget target = targets[blockIdx.y];
    const unsigned width = s.region_width, pixel_count = target.size / sizeof(float);
    const Axis columns(width, s.resized_width, s.left, input_width, map_width, align_corners);
    const Axis rows(s.region_height, s.resized_height, s.top, input_height, map_height,
                    align_corners);
    const float* map = maps + size_t(blockIdx.y) * map_width * map_height;
    FOR_EACH_INDEX(pixel, pixel_count) {
        const float x = columns.locate(pixel % width), y = rows.locate(pixel / width);
        const int left = int(floorf(x)) - 1, top = int(floorf(y)) - 1;
        float total = 0.f;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            const float* map_row = map + rows.clip(top + j) * map_width;
            float row_total = 0.f;
#pragma unroll
            for (int i = 0; i < 4; ++i)
                row_total +=
                    map_row[columns.clip(left + i)] * compute_weight(x - (left + i), is_bicubic);
            total += row_total * compute_weight(y - (top + j), is_bicubic);
        }
        reinterpret_cast<float*>(target.data)[pixel] = total;
    }
}

// One image's output, and the rule that selects a class from its channels.
struct Channels {
    const float* map;
    int values, count;
    size_t channel_stride, pixel_stride;

    __device__ Channels(const float* maps, int pixel_count, int values, int class_count,
                        int is_interleaved)
        : values(values), count(values == SCORES ? class_count : 1) {
        map = maps + size_t(blockIdx.y) * pixel_count * count;
        channel_stride = is_interleaved ? 1 : pixel_count;
        pixel_stride = is_interleaved ? count : 1;
    }

    __device__ float read(int channel, int pixel) const {
        return map[channel * channel_stride + pixel * pixel_stride];
    }

    template <typename Read>
    __device__ int select_class(Read read_channel) const {
        float best = read_channel(0);
        if (values == CLASS_INDICES) return int(best);
        if (values != SCORES) return best > (values == FOREGROUND_LOGIT ? 0.f : 0.5f);
        int best_class = 0;
#pragma unroll 4
        for (int channel = 1; channel < count; ++channel) {
            const float score = read_channel(channel);
            if (score > best) best = score, best_class = channel;
        }
        return best_class;
    }
};

// Writes the class of each pixel of the network's maps.
extern "C" __global__ void find_classes(const float* __restrict__ maps, int pixel_count, int* sizes,
                                        int values, int class_count, int is_interleaved,
                                        unsigned short* __restrict__ map_classes) {
    const Channels channels(maps, pixel_count, values, class_count, is_interleaved);
    bool is_invalid = false;
    FOR_EACH_INDEX(pixel, pixel_count) {
        const int index = channels.select_class([&](int channel) {
            const float value = channels.read(channel, pixel);
            const bool is_valid = values == CLASS_INDICES
                                      ? value >= 0.f && value < class_count && value == floorf(value)
                                      : bool(isfinite(value));
            is_invalid |= !is_valid;
            return is_valid ? value : 0.f;
        });
        map_classes[size_t(blockIdx.y) * pixel_count + pixel] = index;
    }
    mark_if_invalid(is_invalid, sizes);
}

extern "C" __global__ void render_classes(const float* __restrict__ maps, const Sample* samples,
                                          const RasterTarget* targets, int input_width,
                                          int input_height, int map_width, int map_height,
                                          int align_corners, int values, int class_count,
                                          int is_interleaved,
                                          const unsigned short* __restrict__ map_classes) {
    const Sample& s = samples[blockIdx.y];
    const RasterTarget target = targets[blockIdx.y];
    const bool is_wide = class_count > 256;
    const unsigned width = s.region_width, pixel_count = target.size >> is_wide;
    const Axis columns(width, s.resized_width, s.left, input_width, map_width, align_corners);
    const Axis rows(s.region_height, s.resized_height, s.top, input_height, map_height,
                    align_corners);
    const Channels channels(maps, map_width * map_height, values, class_count, is_interleaved);
    const unsigned short* classes = map_classes + size_t(blockIdx.y) * map_width * map_height;
    FOR_EACH_INDEX(pixel, pixel_count) {
        const float x = columns.locate(pixel % width), y = rows.locate(pixel / width);
        int index;
        if (values == CLASS_INDICES) {
            const int row = rows.clip(int(floorf(y + 0.5f)));
            index = classes[row * map_width + columns.clip(int(floorf(x + 0.5f)))];
        } else {
            const int column = int(floorf(x)), row = int(floorf(y));
            const int left = columns.clip(column), right = columns.clip(column + 1);
            const int top = rows.clip(row) * map_width, bottom = rows.clip(row + 1) * map_width;
            const float u = x - column, v = y - row;
            // A class that is best at all four taps is best between them.
            index = classes[top + left];
            if (index != classes[top + right] || index != classes[bottom + left] ||
                index != classes[bottom + right]) {
                index = channels.select_class([&](int channel) {
                    const auto read = [&](int tap) { return channels.read(channel, tap); };
                    return (1.f - v) * ((1.f - u) * read(top + left) + u * read(top + right)) +
                           v * ((1.f - u) * read(bottom + left) + u * read(bottom + right));
                });
            }
        }
        if (is_wide)
            reinterpret_cast<unsigned short*>(target.data)[pixel] = index;
        else
            target.data[pixel] = index;
    }
}
