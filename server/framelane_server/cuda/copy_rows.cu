// Copies each row of one network output into that row's raster, from the element `start`.

extern "C" __global__ void copy_rows(const float* __restrict__ rows, long long start,
                                     long long length, const RasterTarget* targets) {
    const RasterTarget target = targets[blockIdx.y];
    if (!target.size) return;
    const float* source = rows + blockIdx.y * length;
    float* destination = reinterpret_cast<float*>(target.data) + start;
    for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < length;
         i += gridDim.x * blockDim.x)
        destination[i] = source[i];
}
