// Computes zero-shot logits, with one warp for each pair of image and label.

// Writes `column_count` logits for each image. Those beyond `label_count` are minus infinity.
// The rows of `labels` have length 1.
extern "C" __global__ void score_labels(const float* __restrict__ images,
                                        const float* __restrict__ labels, int size, int label_count,
                                        int column_count, float scale, float bias, float* logits) {
    const int column = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
    if (column >= column_count) return;
    float logit = __int_as_float(0xff800000);
    if (column < label_count) {
        const float* image = images + size_t(blockIdx.y) * size;
        const float* label = labels + size_t(column) * size;
        float product = 0.f, square_sum = 0.f;
        for (int i = threadIdx.x % 32; i < size; i += 32) {
            product += image[i] * label[i];
            square_sum += image[i] * image[i];
        }
        const float norm = fmaxf(sqrtf(reduce_warp_sum(square_sum)), 1e-12f);
        logit = scale * (reduce_warp_sum(product) / norm) + bias;
    }
    if (threadIdx.x % 32 == 0) logits[size_t(blockIdx.y) * column_count + column] = logit;
}
