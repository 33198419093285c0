// Post-processing for tasks/detection.py. tasks/detection_gpu.py launches these kernels in order,
// with one row of blocks for each sample.

enum Activation { NONE, SOFTMAX, SIGMOID };
enum BoxFormat { CORNERS, CENTRE, GRID };

constexpr int BLOCK_THREADS = 256;
constexpr int SELECT_THREADS = 512;
constexpr int WRITE_THREADS = 1024;  // At least `max_detections`.
constexpr int YOLOX_MIN_STRIDE = 8;
constexpr float EPSILON = 1e-7f;

struct Columns {
    int output, start, size;  // `size` is 0 if the layout lacks these values.
    int sample_stride, row_stride, column_stride;
};

// HEAD_DTYPE in tasks/detection_gpu.py.
struct Head {
    const float* outputs[4];
    Columns boxes, scores, objectness, classes, extras;
    int row_count, candidate_count, label_count, max_detections, activation;
    int box_format, is_fractional, is_oriented, is_class_agnostic, keypoint_size;
    int is_relative_to_image, input_width, input_height, mask_width, mask_height, is_stretched;
    float max_overlap;
};

struct Candidate {
    Rank rank;  // 0 once it is selected or suppressed.
    int label;
    float score;  // Negative once a rotated box is suppressed, or a mask is found empty.
    float4 box;   // In the network's units: corners or, if it is oriented, a centre and a size.
};

// A selected `Candidate`.
struct Detection {
    long long mask_end;  // The bytes in its mask and the earlier ones.
    int row;
    float4 box;  // Corners, in the pixels of the upright image.
};

struct Status {
    int candidate_count;
    short selected_count, not_finite;
};

// One row's `Columns`.
struct Values {
    const float* data;
    size_t stride;
    __device__ float operator[](int index) const { return data[index * stride]; }
};

__device__ inline Values read_columns(const Head& head, const Columns& columns, int row) {
    // A dynamic index would copy `head` from constant memory to each thread's stack.
    const int index = columns.output;
    const float* output = index == 0   ? head.outputs[0]
                          : index == 1 ? head.outputs[1]
                          : index == 2 ? head.outputs[2]
                                       : head.outputs[3];
    const size_t stride = columns.column_stride;
    output += size_t(blockIdx.y) * columns.sample_stride + size_t(row) * columns.row_stride;
    return {output + columns.start * stride, stride};
}

__device__ inline int get_row(const Head& head, Rank rank) {
    const int index = ~unsigned(rank);
    return head.activation == SIGMOID ? index / head.scores.size : index;
}

struct ClassScore {
    int label;
    float value;
    bool finite;
};

__device__ inline ClassScore find_best_class(Values values, int count) {
    ClassScore best = {0, values[0], true};
#pragma unroll 8
    for (int i = 0; i < count; ++i) {
        const float value = values[i];
        best.finite &= isfinite(value);
        if (value > best.value) best.label = i, best.value = value;
    }
    return best;
}

// The column, row and stride of YOLOX's anchor `index` in an input of `width` by `height` pixels.
__device__ int3 find_grid_cell(int index, int width, int height) {
    for (int stride = YOLOX_MIN_STRIDE;; stride *= 2) {
        const int columns = (width + stride - 1) / stride;
        const int cell_count = columns * ((height + stride - 1) / stride);
        if (index < cell_count) return make_int3(index % columns, index / columns, stride);
        index -= cell_count;
    }
}

// One thread per candidate. Lists those above `min_score`, in any order.
extern "C" __global__ void find_boxes(const Head head, const Sample*, Status* statuses,
                                      Candidate* candidates, float min_score) {
    const int index = blockIdx.x * BLOCK_THREADS + threadIdx.x;
    if (index >= head.candidate_count) return;
    const int row = get_row(head, compute_rank(0.f, index)), score_count = head.scores.size;
    const Values scores = read_columns(head, head.scores, row);
    ClassScore best;
    if (head.activation == SIGMOID) {
        const int label = index % score_count;
        best = {label, sigmoid(scores[label]), isfinite(scores[label])};
    } else if (head.activation == SOFTMAX) {
        best = find_best_class(scores, score_count - 1);
        const float max_logit = fmaxf(best.value, scores[score_count - 1]);
        float total = 0.f;
        for (int i = 0; i < score_count; ++i) total += expf(scores[i] - max_logit);
        best.value = expf(best.value - max_logit) / total;
    } else {
        best = find_best_class(scores, score_count);
    }
    if (head.objectness.size) best.value *= read_columns(head, head.objectness, row)[0];
    if (head.classes.size) {
        const float label = read_columns(head, head.classes, row)[0];
        best.label = label < 0.f ? -1 : int(label);
        best.finite &= isfinite(label) && label < head.label_count;
    }
    const Values values = read_columns(head, head.boxes, row);
    float x = values[0], y = values[1], width = values[2], height = values[3];
    if (head.box_format == GRID) {
        const int3 cell = find_grid_cell(row, head.input_width, head.input_height);
        best.finite &= isfinite(width + height);
        x = (x + cell.x) * cell.z, y = (y + cell.y) * cell.z;
        width = expf(width) * cell.z, height = expf(height) * cell.z;
    }
    float total = best.value + x + y + width + height;
    const Values extras = read_columns(head, head.extras, row);
#pragma unroll 8
    for (int i = 0; i < head.extras.size; ++i) total += extras[i];
    Status& status = statuses[blockIdx.y];
    if (!best.finite || !isfinite(total)) {
        status.not_finite = 1;
        return;
    }
    if (best.value <= min_score || best.label < 0) return;
    candidates += size_t(blockIdx.y) * head.candidate_count;
    candidates[atomicAdd(&status.candidate_count, 1)] = {
        compute_rank(best.value, index), best.label, best.value,
        head.box_format == CORNERS || head.is_oriented
            ? make_float4(x, y, width, height)
            : make_float4(x - width / 2, y - height / 2, x + width / 2, y + height / 2)};
}

// As `compute_rotated_iou` in tasks/detection_overlap.py.
__device__ float3 compute_covariance(float4 box, float angle) {
    const float along = box.z * box.z / 12, across = box.w * box.w / 12;
    const float c = cosf(angle), s = sinf(angle);
    return make_float3(along * c * c + across * s * s, along * s * s + across * c * c,
                       (along - across) * c * s);
}

__device__ float compute_rotated_iou(float4 a, float3 a_covariance, float4 b, float b_angle) {
    const float3 b_covariance = compute_covariance(b, b_angle);
    const float xx = a_covariance.x + b_covariance.x, yy = a_covariance.y + b_covariance.y;
    const float xy = a_covariance.z + b_covariance.z, dx = b.x - a.x, dy = b.y - a.y;
    const float determinant = fmaxf(xx * yy - xy * xy, 0.f), areas = fabsf(a.z * a.w * b.z * b.w);
    const float distance =
        (yy * dx * dx + xx * dy * dy - 2 * xy * dx * dy) / (4 * (determinant + EPSILON)) +
        logf(determinant / (areas / 36 + EPSILON) + EPSILON) / 2;
    return 1 - sqrtf(1 - expf(-fmaxf(distance, EPSILON)) + EPSILON);
}

__device__ inline float read_angle(const Head& head, Rank rank) {
    return read_columns(head, head.extras, get_row(head, rank))[0];
}

// One thread per listed candidate, which any better one of its class suppresses.
extern "C" __global__ void suppress_rotated_boxes(const Head head, const Sample*,
                                                  const Status* statuses, Candidate* candidates) {
    const int index = blockIdx.x * BLOCK_THREADS + threadIdx.x;
    const int count = statuses[blockIdx.y].candidate_count;
    if (index >= count) return;
    candidates += size_t(blockIdx.y) * head.candidate_count;
    const Candidate own = candidates[index];
    const float3 covariance = compute_covariance(own.box, read_angle(head, own.rank));
    for (int i = 0; i < count; ++i) {
        const Candidate& other = candidates[i];
        if (other.rank > own.rank && (head.is_class_agnostic || other.label == own.label) &&
            compute_rotated_iou(own.box, covariance, other.box, read_angle(head, other.rank)) >
                head.max_overlap) {
            candidates[index].score = -1.f;
            return;
        }
    }
}

__device__ float compute_iou(float4 a, float4 b) {
    const float intersection = fmaxf(fminf(a.z, b.z) - fmaxf(a.x, b.x), 0.f) *
                               fmaxf(fminf(a.w, b.w) - fmaxf(a.y, b.y), 0.f);
    return intersection / ((a.z - a.x) * (a.w - a.y) + (b.z - b.x) * (b.w - b.y) - intersection);
}

// One block per sample. Each iteration applies NMS for the last selected box, and selects the next.
extern "C" __global__ void __launch_bounds__(SELECT_THREADS)
    select_boxes(const Head head, const Sample*, Status* statuses, Candidate* candidates,
                 Candidate* selected, int limit) {
    __shared__ Rank warp_ranks[SELECT_THREADS / 32];
    __shared__ Candidate last;
    const Status status = statuses[blockIdx.y];
    candidates += size_t(blockIdx.y) * head.candidate_count;
    selected += blockIdx.y * head.max_detections;

    int count = 0;
    for (; count < limit && !status.not_finite; ++count) {
        Candidate* best = nullptr;
        Rank best_rank = 0;
        for (int i = threadIdx.x; i < status.candidate_count; i += SELECT_THREADS) {
            Candidate& c = candidates[i];
            if (!c.rank || c.score < 0.f) continue;
            if (count && !head.is_oriented && (head.is_class_agnostic || c.label == last.label) &&
                compute_iou(c.box, last.box) > head.max_overlap)
                c.rank = 0;
            else if (c.rank > best_rank)
                best = &c, best_rank = c.rank;
        }
        Rank max_rank = reduce_warp_max(best_rank);
        if (threadIdx.x % 32 == 0) warp_ranks[threadIdx.x / 32] = max_rank;
        __syncthreads();
        for (Rank rank : warp_ranks) max_rank = max(max_rank, rank);
        if (!max_rank) break;
        if (best_rank == max_rank) {
            selected[count] = last = *best;
            best->rank = 0;
        }
        __syncthreads();
    }
    if (threadIdx.x == 0) statuses[blockIdx.y].selected_count = count;
}

// Maps one axis from the network's units to the pixels of the upright image.
struct Axis {
    float unit;  // The input's pixels in one of the network's units.
    int shift, resized, start, length;

    __device__ float map_point(float x) const {
        return start + (x * unit - shift) * length / resized;
    }
    __device__ float clip_point(float x) const { return fminf(fmaxf(x, start), start + length); }
    __device__ float get_scale() const { return unit * length / resized; }
};

struct Geometry {
    Axis x, y;

    __device__ Geometry(const Head& head, const Sample& s)
        : x{1.f, s.left, s.resized_width, s.region_x, s.region_width},
          y{1.f, s.top, s.resized_height, s.region_y, s.region_height} {
        if (head.is_relative_to_image)
            x.unit = x.resized, y.unit = y.resized, x.shift = y.shift = 0;
        else if (head.is_fractional)
            x.unit = head.input_width, y.unit = head.input_height;
    }
    __device__ float4 clip_box(float4 b) const {
        return make_float4(x.clip_point(b.x), y.clip_point(b.y), x.clip_point(b.z),
                           y.clip_point(b.w));
    }
    __device__ float4 map_box(float4 b) const {
        return clip_box(
            make_float4(x.map_point(b.x), y.map_point(b.y), x.map_point(b.z), y.map_point(b.w)));
    }
};

// Interpolates one detection's mask logits, as `MaskRenderer` in tasks/detection_masks.py does.
struct MaskSampler {
    const float* prototypes;
    Values coefficients;
    int count, width, height;

    __device__ MaskSampler(const Head& head, int row)
        : coefficients(read_columns(head, head.extras, row)),
          count(head.extras.size),
          width(head.mask_width),
          height(head.mask_height) {
        prototypes = head.outputs[1] + size_t(blockIdx.y) * count * width * height;
    }
    // The logit in the prototypes' column `x`, at the position `y`.
    __device__ float interpolate_column(int x, float y) const {
        const float* upper = prototypes + int(y) * width + min(x, width - 1);
        const int step = int(y) + 1 < height ? width : 0;
        float above = 0.f, below = 0.f;
#pragma unroll 8
        for (int i = 0; i < count; ++i, upper += width * height) {
            const float coefficient = coefficients[i];
            above += coefficient * upper[0], below += coefficient * upper[step];
        }
        return above + (below - above) * (y - int(y));
    }
};

// The position of a pixel's centre among the `cell_count` prototype cells of one axis.
__device__ inline float map_to_cell(const Axis& axis, int pixel, int cell_count, int input_size) {
    const float input = (pixel - axis.start + 0.5f) * axis.resized / axis.length + axis.shift;
    return fminf(fmaxf(input * cell_count / input_size - 0.5f, 0.f), cell_count - 1);
}

// The first pixel whose centre is in `box`, and the end of those pixels, on each axis.
__device__ inline int4 find_inner_pixels(float4 box) {
    return make_int4(ceilf(box.x - 0.5f), ceilf(box.y - 0.5f), ceilf(box.z - 0.5f),
                     ceilf(box.w - 0.5f));
}

// One block per selected candidate at a time: `MaskRenderer.is_empty`.
extern "C" __global__ void drop_empty_masks(const Head head, const Sample* __restrict__ samples,
                                            const Status* statuses, Candidate* selected) {
    const Geometry geometry(head, samples[blockIdx.y]);
    selected += blockIdx.y * head.max_detections;
    for (int index = blockIdx.x; index < statuses[blockIdx.y].selected_count; index += gridDim.x) {
        const MaskSampler mask(head, get_row(head, selected[index].rank));
        const int4 pixels = find_inner_pixels(geometry.map_box(selected[index].box));
        const float left = map_to_cell(geometry.x, pixels.x, mask.width, head.input_width);
        const float right = map_to_cell(geometry.x, pixels.z - 1, mask.width, head.input_width);
        const float top = map_to_cell(geometry.y, pixels.y, mask.height, head.input_height);
        const float bottom = map_to_cell(geometry.y, pixels.w - 1, mask.height, head.input_height);
        const int columns = int(ceilf(right)) - int(left) + 1;
        const int rows = int(ceilf(bottom)) - int(top) + 1;
        const int count = pixels.x < pixels.z && pixels.y < pixels.w ? columns * rows : 0;
        bool has_pixel = false;
        for (int start = 0; start < count && !has_pixel; start += BLOCK_THREADS) {
            // From the middle row, where an object is most likely to be.
            const int point = (start + threadIdx.x + count / 2) % count;
            const float x = fminf(fmaxf(int(left) + point % columns, left), right);
            const float y = fminf(fmaxf(int(top) + point / columns, top), bottom);
            float logit = mask.interpolate_column(x, y);
            if (x != int(x))
                logit += (mask.interpolate_column(int(x) + 1, y) - logit) * (x - int(x));
            has_pixel = __syncthreads_or(logit > 0.f);
        }
        if (!has_pixel && threadIdx.x == 0) selected[index].score = -1.f;
    }
}

// The left, top, width and height of a box's mask.
__device__ inline int4 get_mask_rectangle(float4 box) {
    const int left = floorf(box.x), top = floorf(box.y);  // They can be negative in a rotated crop.
    return make_int4(left, top, max(int(ceilf(box.z)) - left, 0), max(int(ceilf(box.w)) - top, 0));
}

// Writes the centre, size and angle of `box` in the image, and returns the box that encloses it.
__device__ float4 map_oriented_box(const Head& head, const Geometry& geometry,
                                   const Candidate& candidate, float* output) {
    const float scale_x = geometry.x.get_scale(), scale_y = geometry.y.get_scale();
    const float4 box = candidate.box;
    const float x = geometry.x.map_point(box.x), y = geometry.y.map_point(box.y);
    float width = box.z * scale_x, height = box.w * scale_y;
    float angle = read_angle(head, candidate.rank);
    if (head.is_stretched) {
        const float c = cosf(angle), s = sinf(angle);
        width = box.z * hypotf(c * scale_x, s * scale_y);
        height = box.w * hypotf(s * scale_x, c * scale_y);
        angle = atan2f(s * scale_y, c * scale_x);
    }
    output[0] = x, output[1] = y, output[2] = width, output[3] = height, output[4] = angle;
    const float c = cosf(angle), s = sinf(angle);
    const float dx = (fabsf(width * c) + fabsf(height * s)) / 2;
    const float dy = (fabsf(width * s) + fabsf(height * c)) / 2;
    return geometry.clip_box(make_float4(x - dx, y - dy, x + dx, y + dy));
}

// One block per sample, and one thread per selected candidate. Writes the first `k` that were not
// dropped, and replaces `selected` with their `Detection`s.
extern "C" __global__ void __launch_bounds__(WRITE_THREADS)
    write_detections(const Head head, const Sample* __restrict__ samples, Status* statuses,
                     Candidate* selected, int k, int* classes, float* scores, float* boxes,
                     float* keypoints, float* oriented_boxes) {
    __shared__ int warp_counts[WRITE_THREADS / 32];
    const size_t first = size_t(blockIdx.y) * k;
    const Status status = statuses[blockIdx.y];
    const Geometry geometry(head, samples[blockIdx.y]);
    selected += blockIdx.y * head.max_detections;
    Detection* detections = reinterpret_cast<Detection*>(selected);

    const int thread = threadIdx.x;
    Candidate own = {};
    if (thread < status.selected_count) own = selected[thread];
    const bool is_kept = own.score > 0.f;
    const unsigned votes = __ballot_sync(FULL_WARP, is_kept);
    if (thread % 32 == 0) warp_counts[thread / 32] = __popc(votes);
    __syncthreads();
    int index = __popc(votes & ((1u << thread % 32) - 1)), count = 0;
    for (int warp = 0; warp < WRITE_THREADS / 32; ++warp) {
        if (warp < thread / 32) index += warp_counts[warp];
        count += warp_counts[warp];
    }
    count = min(count, k);
    if (is_kept && index < k) {
        const size_t at = first + index;
        const float4 box = head.is_oriented
                               ? map_oriented_box(head, geometry, own, oriented_boxes + 5 * at)
                               : geometry.map_box(own.box);
        classes[at] = own.label, scores[at] = own.score;
        reinterpret_cast<float4*>(boxes)[at] = box;
        const int4 rectangle = get_mask_rectangle(box);
        const long long mask_bytes = (rectangle.z + 7ll) / 8 * rectangle.w;
        detections[index] = {mask_bytes, get_row(head, own.rank), box};
    }
    if (thread >= count && thread < k) {
        classes[first + thread] = -1, scores[first + thread] = status.not_finite ? get_nan() : 0.f;
        reinterpret_cast<float4*>(boxes)[first + thread] = make_float4(0.f, 0.f, 0.f, 0.f);
    }
    if (head.is_oriented)
        for (int i = 5 * count + thread; i < 5 * k; i += WRITE_THREADS)
            oriented_boxes[5 * first + i] = 0.f;
    __syncthreads();

    if (head.mask_width && thread == 0) {
        for (int i = 1; i < count; ++i) detections[i].mask_end += detections[i - 1].mask_end;
        statuses[blockIdx.y].selected_count = count;
    }
    const int value_count = head.keypoint_size ? head.extras.size / head.keypoint_size * 3 : 0;
    for (int i = count * value_count + thread; i < k * value_count; i += WRITE_THREADS)
        keypoints[first * value_count + i] = 0.f;
    for (int i = thread; i < count * value_count; i += WRITE_THREADS) {
        const Values values = read_columns(head, head.extras, detections[i / value_count].row);
        const int part = i % 3, column = i % value_count / 3 * head.keypoint_size + part;
        float value = part < head.keypoint_size ? values[column] : 1.f;
        if (part == 0) value = geometry.x.clip_point(geometry.x.map_point(value));
        if (part == 1) value = geometry.y.clip_point(geometry.y.map_point(value));
        keypoints[first * value_count + i] = value;
    }
}

// One thread per byte of the sample's concatenated masks at a time.
extern "C" __global__ void render_masks(const Head head, const Sample* __restrict__ samples,
                                        const Status* statuses, const Detection* detections,
                                        const RasterTarget* targets) {
    const RasterTarget target = targets[blockIdx.y];
    const Geometry geometry(head, samples[blockIdx.y]);
    detections += blockIdx.y * head.max_detections;
    for (long long byte = blockIdx.x * BLOCK_THREADS + threadIdx.x; byte < target.size;
         byte += gridDim.x * BLOCK_THREADS) {
        int index = 0;
        for (int last = statuses[blockIdx.y].selected_count - 1; index < last;) {
            const int middle = (index + last) / 2;
            if (detections[middle].mask_end > byte)
                last = middle;
            else
                index = middle + 1;
        }
        const Detection detection = detections[index];
        const int4 rectangle = get_mask_rectangle(detection.box);
        const int4 pixels = find_inner_pixels(detection.box);
        const int pitch = (rectangle.z + 7) / 8;
        const int offset = byte - (index ? detections[index - 1].mask_end : 0);
        const int left = rectangle.x + offset % pitch * 8, row = rectangle.y + offset / pitch;
        const int end = row >= pixels.y && row < pixels.w ? min(left + 8, pixels.z) : 0;

        const MaskSampler mask(head, detection.row);
        const float y = map_to_cell(geometry.y, row, mask.height, head.input_height);
        unsigned bits = 0;
        int column = -2;  // Adjacent pixels share the logits of this column and the next.
        float logit = 0.f, next_logit = 0.f;
        for (int pixel = max(left, pixels.x); pixel < end; ++pixel) {
            const float x = map_to_cell(geometry.x, pixel, mask.width, head.input_width);
            if (int(x) != column) {
                logit = int(x) == column + 1 ? next_logit : mask.interpolate_column(x, y);
                column = x;
                next_logit = mask.interpolate_column(column + 1, y);
            }
            if (logit + (next_logit - logit) * (x - column) > 0.f) bits |= 0x80 >> (pixel - left);
        }
        target.data[byte] = bits;
    }
}
