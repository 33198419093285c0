// Selects the top k classes and computes their scores, with one warp for each row of logits.

enum Activation { SOFTMAX, SIGMOID, NONE };  // As in tasks/classification.py.

// Returns the highest rank in the row that is at most `limit`.
__device__ Rank find_max_rank(const float* row, int count, Rank limit) {
    Rank max_rank = 0;
#pragma unroll 8
    for (int i = threadIdx.x; i < count; i += 32) {
        const Rank candidate = compute_rank(row[i], i);
        if (candidate <= limit) max_rank = max(max_rank, candidate);
    }
    return reduce_warp_max(max_rank);
}

// A row that contains NaN or +infinity gets NaN scores.
extern "C" __global__ void top_k(const float* __restrict__ logits, int count, int k, int activation,
                                 int* classes, float* scores) {
    const float* row = logits + size_t(blockIdx.x) * count;
    Rank rank = find_max_rank(row, count, ~0ull);
    const float max_logit = row[~unsigned(rank)];
    float total = 0.f;
#pragma unroll 8
    for (int i = threadIdx.x; i < count; i += 32) total += expf(row[i] - max_logit);
    total = reduce_warp_sum(total);

    for (int position = 0; position < k; ++position) {
        if (position) rank = find_max_rank(row, count, rank - 1);
        if (threadIdx.x == 0) {
            const unsigned index = ~unsigned(rank);
            const float logit = row[index];
            classes[blockIdx.x * k + position] = index;
            scores[blockIdx.x * k + position] =
                activation == SOFTMAX || isnan(total) ? expf(logit - max_logit) / total
                : activation == SIGMOID               ? sigmoid(logit)
                                                      : logit;
        }
    }
}
