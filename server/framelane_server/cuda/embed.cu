// Pools and L2-normalises embeddings, with one block for each row.

constexpr int THREADS = 256;

// Element i is the mean of `terms` values that start at i * `element_stride`, `term_stride` apart.
extern "C" __global__ void embed(const float* __restrict__ outputs, int row_size, int size,
                                 int terms, int term_stride, int element_stride, int normalise,
                                 float* scratch, float* embeddings) {
    __shared__ float warp_totals[THREADS / 32];
    const float* row = outputs + size_t(blockIdx.x) * row_size;
    float* pooled = scratch + size_t(blockIdx.x) * size;
    float square_sum = 0.f;
    for (int i = threadIdx.x; i < size; i += THREADS) {
        float sum = 0.f;
        for (int j = 0; j < terms; ++j) sum += row[i * element_stride + j * term_stride];
        pooled[i] = sum / terms;
        square_sum += pooled[i] * pooled[i];
    }
    square_sum = reduce_warp_sum(square_sum);
    if (threadIdx.x % 32 == 0) warp_totals[threadIdx.x / 32] = square_sum;
    __syncthreads();
    float total = 0.f;
    for (float warp_total : warp_totals) total += warp_total;
    const float norm = normalise ? fmaxf(sqrtf(total), 1e-12f) : 1.f;
    for (int i = threadIdx.x; i < size; i += THREADS)
        embeddings[size_t(blockIdx.x) * size + i] = pooled[i] / norm;
}
