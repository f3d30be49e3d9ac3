// The mean and the variance of each sample's channels, from those of parts of their pixels.

#include "element.cuh"

struct Parts {
    int samples, parts, channels;
};

// A block takes two channels of a sample. Each part has its mean, its sum of squared deviations
// and its count, in four floats. The result is [2, samples, channels].
KERNEL statistics(Operands o, Parts s) {
    __shared__ double sums[3][THREADS];
    const int pairs = (s.channels + 1) / 2, sample = blockIdx.x / pairs;
    const int channel = min(2 * int(blockIdx.x % pairs) + int(threadIdx.x % 2), s.channels - 1);
    const float4 *own = (const float4 *)o.in + Wide(sample) * s.parts * s.channels + channel;
    const double centre = own->x;
    double count = 0, first = 0, second = 0;
#pragma unroll 8
    for (int i = threadIdx.x / 2; i < s.parts; i += THREADS / 2) {
        const float4 part = own[Wide(i) * s.channels];
        const double deviation = part.x - centre;
        count += part.z, first += part.z * deviation, second += part.y + part.z * deviation * deviation;
    }
    sums[0][threadIdx.x] = count, sums[1][threadIdx.x] = first, sums[2][threadIdx.x] = second;
    for (int distance = THREADS / 2; distance > 1; distance /= 2) {
        __syncthreads();
        for (int i = 0; i < 3 && threadIdx.x < distance; ++i) sums[i][threadIdx.x] += sums[i][threadIdx.x + distance];
    }
    if (threadIdx.x > 1) return;
    count = sums[0][threadIdx.x];
    const double offset = sums[1][threadIdx.x] / count, variance = sums[2][threadIdx.x] / count - offset * offset;
    o.out[sample * s.channels + channel] = centre + offset;
    o.out[(s.samples + sample) * s.channels + channel] = variance < 0 ? 0 : variance;
}
