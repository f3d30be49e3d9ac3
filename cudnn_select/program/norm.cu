// Group norm on a tensor that is [samples, pixels, channels], forward or BACKWARD, in three steps:
// sums over parts of the pixels, their totals for each group, and one scale and shift.
// Every sum is of deviations, so an offset costs no precision, and is made in a fixed order.

#include "edges.cuh"

#ifndef BACKWARD
#define BACKWARD 0
#endif
#ifndef COUNTED
#define COUNTED 0  // the parts are for statistics.cu
#endif

struct Norm {
    double eps;
    int pixels, channels, groups;
    int parts, rows;  // a part has `rows` pixels, and the last maybe fewer
    int lanes;        // threads across the channels; the others lie down the pixels
};

// Rows of one value for each channel, for each sample. The forward pass leaves the first four.
enum Row { MEAN, RSTD, SCALE, SHIFT, SLOPE, DWEIGHT, DBIAS };
constexpr int ROWS = BACKWARD ? 7 : 4;

template <int COUNT> __device__ inline Wide row_at(const Norm &s, int sample, Row row) {
    return (Wide(sample) * COUNT + row) * s.channels;
}

struct Values {
    Real at[VECTOR];
};

__device__ inline Values read(const T *tensor, Wide at) {
    const Pack<VECTOR> pack = load<VECTOR>(tensor + at);
    Values values;
#pragma unroll
    for (int e = 0; e < VECTOR; ++e) values.at[e] = pack[e];
    return values;
}

// Under autocast the result, and so its gradient, is float32 beside a 16-bit x: WIDE.
struct alignas(VECTOR * sizeof(Real) < 16 ? VECTOR * sizeof(Real) : 16) Aligned : Values {};

__device__ inline Values read_gradient(const T *tensor, Wide at) {
    if (WIDE) return *(const Aligned *)((const Real *)tensor + at);
    return read(tensor, at);
}

__device__ inline Values read_row(const T *table, Wide at) { return *(const Aligned *)((const Real *)table + at); }

// A thread's channels, and its pixels of its block's part.
struct Strip {
    int sample, part, channel, lane, row, down, first, end;
    bool active;

    __device__ explicit Strip(const Norm &s) {
        sample = blockIdx.x / s.parts, part = blockIdx.x % s.parts;
        lane = threadIdx.x % s.lanes, row = threadIdx.x / s.lanes, down = THREADS / s.lanes;
        channel = (blockIdx.y * s.lanes + lane) * VECTOR;
        first = part * s.rows, end = first + min(s.rows, s.pixels - first);
        active = row < down && channel < s.channels && first + row < end;
    }

    __device__ Wide at(const Norm &s, int pixel) const { return (Wide(sample) * s.pixels + pixel) * s.channels + channel; }
    __device__ int count(int of_row) const { return (end - first - of_row + down - 1) / down; }
};

// Forward, each part's mean and sum of squared deviations. Backward, its sums of dy and dy (x - mean).
KERNEL norm_parts(Operands o, Norm s) {
    __shared__ Real firsts[VECTOR][THREADS], seconds[VECTOR][THREADS];
    const Strip t(s);
    Values centre = {}, first = {}, second = {};
    if (t.active) {
        centre = BACKWARD ? read_row(o.sums, row_at<4>(s, t.sample, MEAN) + t.channel) : read(o.in, t.at(s, t.first + t.row));
#pragma unroll 4
        for (int pixel = t.first + t.row; pixel < t.end; pixel += t.down) {
            const Values x = read(o.in, t.at(s, pixel)), dy = BACKWARD ? read_gradient(o.other, t.at(s, pixel)) : x;
#pragma unroll
            for (int e = 0; e < VECTOR; ++e) {
                const Real deviation = x.at[e] - centre.at[e], factor = BACKWARD ? dy.at[e] : deviation;
                first.at[e] += factor, second.at[e] += factor * deviation;
            }
        }
    }
#pragma unroll
    for (int e = 0; e < VECTOR; ++e) {
        const Real offset = BACKWARD || !t.active ? 0 : first.at[e] / t.count(t.row);
        firsts[e][threadIdx.x] = BACKWARD ? first.at[e] : centre.at[e] + offset;
        seconds[e][threadIdx.x] = BACKWARD ? second.at[e] : second.at[e] - offset * first.at[e];
    }
    __syncthreads();
    if (!t.active) return;
    const int rows = min(t.down, t.end - t.first);
    for (int e = t.row; e < VECTOR; e += rows) {
        Real one = firsts[e][t.lane], other = seconds[e][t.lane], seen = t.count(0);
        for (int r = 1; r < rows; ++r) {
            const Real next = firsts[e][r * s.lanes + t.lane], count = t.count(r);
            const Real step = next - one, share = count / (seen + count);
            other += seconds[e][r * s.lanes + t.lane] + (BACKWARD ? 0 : step * step * seen * share);
            one += BACKWARD ? next : step * share;
            seen += count;
        }
        Real *part = (Real *)o.out + (COUNTED ? 4 : 2) * (Wide(blockIdx.x) * s.channels + t.channel + e);
        part[0] = one, part[1] = other;
        if (COUNTED) part[2] = seen;
    }
}

// A block takes one group of one sample. The weight and the bias may be missing.
KERNEL norm_totals(Operands o, Norm s) {
    __shared__ double sums[2][THREADS];
    const int width = s.channels / s.groups, sample = blockIdx.x / s.groups, start = blockIdx.x % s.groups * width;
    const Real *pairs = (const Real *)o.in + 2 * (Wide(sample) * s.parts * s.channels + start);
    const auto pair = [&](int part, int channel) { return pairs + 2 * (Wide(part) * s.channels + channel); };
    const auto row = [&](Row name) { return (Real *)o.out + row_at<ROWS>(s, sample, name) + start; };
    const double total = double(s.pixels) * width;
#if BACKWARD
    const auto saved = [&](Row name) { return (const Real *)o.sums + row_at<4>(s, sample, name) + start; };
    const Real rstd = *saved(RSTD);
    // Some threads share each channel, since a narrow group has few channels and many parts.
    const int across = min(width, THREADS), down = THREADS / across;
    double shift = 0, slope = 0;
    for (int base = 0; base < width; base += across) {
        const int c = base + threadIdx.x % across, r = threadIdx.x / across;
        double dy = 0, product = 0;
        for (int part = r; part < s.parts && r < down && c < width; part += down)
            dy += pair(part, c)[0], product += pair(part, c)[1];
        sums[0][threadIdx.x] = dy, sums[1][threadIdx.x] = product;
        __syncthreads();
        if (r == 0 && c < width) {
            for (int i = 1; i < down; ++i) dy += sums[0][threadIdx.x + i * across], product += sums[1][threadIdx.x + i * across];
            row(DBIAS)[c] = dy, row(DWEIGHT)[c] = product * rstd;
            shift += dy * saved(SCALE)[c], slope += product * rstd * saved(SCALE)[c];
        }
        __syncthreads();
    }
    shift = block_sum(shift, sums[0]) / total, slope = block_sum(slope, sums[1]) * rstd / total;
    for (int c = threadIdx.x; c < width; c += THREADS)
        row(MEAN)[c] = saved(MEAN)[c], row(SCALE)[c] = saved(SCALE)[c], row(SHIFT)[c] = -shift, row(SLOPE)[c] = -slope;
#else
    const double centre = *pairs;
    double first = 0, second = 0;
    for (int i = threadIdx.x; i < s.parts * width; i += THREADS) {
        const int part = i / width;
        const Real *own = pair(part, i % width);
        const double count = min(s.rows, s.pixels - part * s.rows), deviation = own[0] - centre;
        first += count * deviation, second += own[1] + count * deviation * deviation;
    }
    const double offset = block_sum(first, sums[0]) / total;
    const double variance = block_sum(second, sums[1]) / total - offset * offset;
    const Real rstd = 1 / sqrt((variance < 0 ? 0 : variance) + s.eps);
    for (int c = threadIdx.x; c < width; c += THREADS) {
        row(MEAN)[c] = centre + offset, row(RSTD)[c] = rstd;
        row(SCALE)[c] = o.other ? rstd * read_as<WEIGHTS>(o.other, start + c) : rstd;
        row(SHIFT)[c] = o.sums ? read_as<WEIGHTS>(o.sums, start + c) : 0;
    }
#endif
}

// y = (x - mean) scale + shift, or dx = dy scale + (x - mean) slope + shift.
KERNEL norm_apply(Operands o, Norm s) {
    const Strip t(s);
    if (!t.active) return;
    const auto row = [&](Row name) { return read_row(o.sums, row_at<ROWS>(s, t.sample, name) + t.channel); };
    const Values mean = row(MEAN), scale = row(SCALE), shift = row(SHIFT), slope = row(BACKWARD ? SLOPE : SCALE);
    constexpr int AHEAD = 4;  // loads in flight, which the compiler would not move past a store
    for (int pixel = t.first + t.row; pixel < t.end; pixel += AHEAD * t.down) {
        Values x[AHEAD], dy[AHEAD];
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) {
            const Wide at = t.at(s, min(pixel + i * t.down, t.end - 1));
            x[i] = read(o.in, at), dy[i] = BACKWARD ? read_gradient(o.other, at) : x[i];
        }
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) {
            if (pixel + i * t.down >= t.end) break;
            Aligned result;
#pragma unroll
            for (int e = 0; e < VECTOR; ++e) {
                result.at[e] = (x[i].at[e] - mean.at[e]) * slope.at[e] + shift.at[e];
                if (BACKWARD) result.at[e] += dy[i].at[e] * scale.at[e];
            }
            const Wide at = t.at(s, pixel + i * t.down);
            if (WIDE && !BACKWARD) *(Aligned *)((Real *)o.out + at) = result;
            else store(o.out + at, narrow(result.at));
        }
    }
}
