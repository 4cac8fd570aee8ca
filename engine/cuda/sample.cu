// Sampling, as engine/sampling.h defines it. The first kernel sums up each slice of 256 logits, a warp for each. The
// second, a block for each draw, finds the thresholds by radix selection and reads only the slices that reach them.
// Bound by latency. Masses are integers, so that no result depends on the order of atomics.
#include "engine/cuda/device.cuh"

constexpr int SLICE_WARPS = 8, THREADS = 1024, WARPS = THREADS / WARP, EACH = SLICE_TOKENS / WARP;
constexpr TokenValue NO_TOKEN = {-1, -INFINITY};

static __device__ TokenValue better(TokenValue a, TokenValue b) {
    return b.value > a.value || (b.value == a.value && b.token < a.token) ? b : a;
}

static __device__ TokenValue warp_best(TokenValue own) {
    for (int bit = 1; bit < WARP; bit *= 2)
        own = better(own, {__shfl_xor_sync(ALL_LANES, own.token, bit), __shfl_xor_sync(ALL_LANES, own.value, bit)});
    return own;
}

static __device__ TokenValue block_best(TokenValue own) {
    __shared__ TokenValue of_warps[WARPS];
    own = warp_best(own);
    __syncthreads();
    if (lane_index() == 0)
        of_warps[warp_index()] = own;
    __syncthreads();
    return warp_best(of_warps[lane_index()]);
}

struct Scores {
    const SampleJob &job;
    Draw draw;
    int slice_count;
    const float *logits;
    Slice *slices;

    __device__ Scores(const SampleJob &job, size_t index)
        : job(job), draw(job.draws[index]), slice_count(divide_up(job.vocabulary, SLICE_TOKENS)),
          logits(job.logits + index * job.stride), slices(job.slices + index * slice_count) {}

    __device__ static int token(int slice, int i) { return slice * SLICE_TOKENS + i * WARP + lane_index(); }
    __device__ float logit(int token) const { return token < job.vocabulary ? logits[token] : -INFINITY; }
    __device__ TokenHistory *history(int token) const {
        return job.histories + (size_t)draw.history * job.history_stride + token;
    }

    __device__ bool has_thresholds() const {
        return draw.sampling.temperature > 0 &&
               (draw.sampling.top_k > 0 || draw.sampling.top_p < 1 || draw.sampling.min_p > 0);
    }

    __device__ float score(int token) const {
        int within = min(token, job.vocabulary - 1);
        uint32_t allowed = job.usable[within / 32];
        if (draw.mask >= 0)
            allowed &= job.masks[draw.mask + within / 32];
        float value = logits[within];
        if (draw.history >= 0) {
            TokenHistory seen = *history(within);
            for (int back = 0; back < draw.drafts; back++)
                seen.seen += job.step.tokens[draw.token - back] == within ? 2 : 0;
            value = sampling_adjust(&draw.sampling, value, seen);
        }
        if (draw.sampling.temperature > 0)
            value /= draw.sampling.temperature;
        return token == within && allowed >> token % 32 & 1 ? value : -INFINITY;
    }

    __device__ TokenValue with_noise(int token, float score) const {
        return {token, score + sampling_noise(draw.sampling.seed, draw.position, token)};
    }
};

static __global__ void __launch_bounds__(SLICE_WARPS *WARP) sample_slices(KERNEL_JOB(SampleJob) job) {
    release_next_kernel();
    Scores scores(job, blockIdx.y);
    int index = (int)blockIdx.x * SLICE_WARPS + warp_index();
    await_earlier_kernels();
    if (index >= scores.slice_count)
        return;
    float logits[EACH], own[EACH];
    Slice slice = {-INFINITY, 0, -INFINITY, NO_TOKEN};
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        logits[i] = scores.logit(Scores::token(index, i)), own[i] = scores.score(Scores::token(index, i));
        slice.logit_max = fmaxf(slice.logit_max, logits[i]), slice.score_max = fmaxf(slice.score_max, own[i]);
    }
    slice.logit_max = lanes_max(slice.logit_max), slice.score_max = lanes_max(slice.score_max);
    bool noisy = scores.draw.sampling.temperature > 0 && !scores.has_thresholds();
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        int token = Scores::token(index, i);
        slice.logit_sum += token >= job.vocabulary || isfinite(logits[i]) ? expf(logits[i] - slice.logit_max) : NAN;
        slice.best = better(slice.best, noisy ? scores.with_noise(token, own[i]) : TokenValue{token, own[i]});
    }
    slice.logit_sum = lanes_sum(slice.logit_sum), slice.best = warp_best(slice.best);
    if (lane_index() == 0)
        scores.slices[index] = slice;
}

// The highest threshold that keeps a weight of `wanted`, or minus infinity if all together weigh less.
// for_each(add) calls add(value, weight) for every candidate.
template <class ForEach>
static __device__ float select_threshold(uint32_t wanted, ForEach for_each) {
    constexpr int BINS = 256, OWN = BINS / WARP;
    __shared__ uint32_t bins[4][BINS];
    static_assert(4 * BINS == THREADS);
    __syncthreads();
    bins[threadIdx.x / BINS][threadIdx.x % BINS] = 0;
    __syncthreads();
    uint32_t prefix = 0;
    for (int pass = 0; pass < 4; pass++) {
        int shift = 24 - 8 * pass;
        for_each([&](float value, uint32_t weight) {
            uint32_t key = sort_key(value) >> shift;
            if (key >> 8 == prefix)
                atomicAdd(&bins[pass][BINS - 1 - key % BINS], weight);
        });
        __syncthreads();
        // Every warp finds the bin for itself.
        const uint32_t *own = bins[pass] + lane_index() * OWN;
        uint32_t sum = 0, bin = 0;
        for (int i = 0; i < OWN; i++)
            sum += own[i];
        uint32_t through = sum;
        for (int distance = 1; distance < WARP; distance *= 2) {
            uint32_t before = __shfl_up_sync(ALL_LANES, through, distance);
            through += lane_index() >= distance ? before : 0;
        }
        int finder = __ffs((int)__ballot_sync(ALL_LANES, through >= wanted)) - 1;
        if (finder < 0)
            return -INFINITY;
        uint32_t left = wanted - (through - sum);
        for (; bin < OWN - 1 && own[bin] < left; bin++)
            left -= own[bin];
        wanted = __shfl_sync(ALL_LANES, left, finder);
        prefix = prefix << 8 | (BINS - 1 - (finder * OWN + __shfl_sync(ALL_LANES, bin, finder)));
    }
    return sort_value(prefix);
}

// The tokens whose score is at least `threshold`. While they are few, each thread keeps its share in a register.
struct Candidates {
    const Scores &scores;
    const float *slice_maxima;
    float threshold = -3.4e38f;
    bool gathered = false;
    TokenValue own = NO_TOKEN;

    template <class Visit>
    __device__ void for_each(Visit visit) const {
        if (gathered) {
            if (own.value >= threshold)
                visit(own.token, own.value);
            return;
        }
        for (int first = warp_index(); first < scores.slice_count; first += THREADS) {
            int checked = first + lane_index() * WARPS;
            bool reaches = checked < scores.slice_count && slice_maxima[checked] >= threshold;
            for (unsigned left = __ballot_sync(ALL_LANES, reaches); left; left &= left - 1) {
                int slice = first + (__ffs((int)left) - 1) * WARPS;
                float values[EACH];
#pragma unroll
                for (int i = 0; i < EACH; i++)
                    values[i] = scores.score(Scores::token(slice, i));
#pragma unroll
                for (int i = 0; i < EACH; i++)
                    if (values[i] >= threshold)
                        visit(Scores::token(slice, i), values[i]);
            }
        }
    }

    __device__ void raise(float value) {
        threshold = fmaxf(threshold, value);
    }

    __device__ void gather() {
        __shared__ TokenValue found[THREADS];
        __shared__ int count;
        if (threadIdx.x == 0)
            count = 0;
        __syncthreads();
        for_each([&](int token, float value) {
            if (int index = atomicAdd(&count, 1); index < THREADS)
                found[index] = {token, value};
        });
        __syncthreads();
        gathered = count <= THREADS;
        own = (int)threadIdx.x < count ? found[threadIdx.x] : NO_TOKEN;
    }

    __device__ void keep_top_k(int count) {
        // As many slices reach this bound, so as many tokens do.
        raise(select_threshold(count, [&](auto add) {
            for (int slice = (int)threadIdx.x; slice < scores.slice_count; slice += THREADS)
                add(slice_maxima[slice], 1);
        }));
        gather();
        raise(select_threshold(count, [&](auto add) { for_each([&](int, float value) { add(value, 1); }); }));
    }

    __device__ void keep_top_p(float share, float top) {
        __shared__ unsigned long long total;
        if (threadIdx.x == 0)
            total = 0;
        __syncthreads();
        unsigned long long mass = 0;
        for_each([&](int, float value) { mass += (unsigned long long)(expf(value - top) * 0x1p40f); });
        for (int bit = 1; bit < WARP; bit *= 2)
            mass += __shfl_xor_sync(ALL_LANES, mass, bit);
        if (lane_index() == 0 && mass)
            atomicAdd(&total, mass);
        __syncthreads();
        float scale = 0x1p71f / (float)total; // all together then weigh 2^31
        raise(select_threshold(max((uint32_t)(share * 0x1p31f), 1u), [&](auto add) {
            for_each([&](int, float value) { add(value, (uint32_t)rintf(expf(value - top) * scale)); });
        }));
    }
};

static __device__ TokenValue choose_within_thresholds(const Scores &scores, const float *slice_maxima, float top) {
    const Sampling &sampling = scores.draw.sampling;
    Candidates candidates = {scores, slice_maxima};
    if (sampling.min_p > 0)
        candidates.raise(top + logf(sampling.min_p));
    if (sampling.top_k > 0)
        candidates.keep_top_k(sampling.top_k);
    if (sampling.top_p < 1)
        candidates.keep_top_p(sampling.top_p, top);
    TokenValue best = NO_TOKEN;
    candidates.for_each([&](int token, float value) { best = better(best, scores.with_noise(token, value)); });
    return best;
}

// By one warp. `maxima` has each slice's largest logit that is not yet listed.
static __device__ void list_likeliest(const Scores &scores, float *maxima, float log_sum, Sample &sample) {
    TokenValue last = {-1, INFINITY};
    auto best_after_last = [&](int slice) {
        TokenValue best = NO_TOKEN;
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            TokenValue own = {Scores::token(slice, i), scores.logit(Scores::token(slice, i))};
            if (own.token != last.token && better(last, own).token == last.token)
                best = better(best, own);
        }
        return warp_best(best);
    };
    for (int rank = 0; rank < scores.draw.sampling.top_logprobs; rank++) {
        TokenValue slice = {0, -INFINITY};
        for (int index = lane_index(); index < scores.slice_count; index += WARP)
            slice = better(slice, {index, maxima[index]});
        slice = warp_best(slice);
        last = best_after_last(slice.token);
        float runner_up = best_after_last(slice.token).value;
        if (lane_index() == 0) {
            maxima[slice.token] = runner_up;
            sample.top[rank] = {last.token, last.value - log_sum};
        }
        __syncwarp();
    }
}

static __global__ void __launch_bounds__(THREADS) sample_choose(KERNEL_JOB(SampleJob) job) {
    __shared__ float logit_maxima[MAX_SLICES], score_maxima[MAX_SLICES];
    release_next_kernel();
    Scores scores(job, blockIdx.x);
    await_earlier_kernels();
    Slice own[MAX_SLICES / THREADS], all = {-INFINITY, 0, -INFINITY, NO_TOKEN};
#pragma unroll
    for (int i = 0; i < MAX_SLICES / THREADS; i++) {
        int index = i * THREADS + (int)threadIdx.x;
        own[i] = index < scores.slice_count ? scores.slices[index] : Slice{-INFINITY, 0, -INFINITY, NO_TOKEN};
        all.logit_max = fmaxf(all.logit_max, logit_maxima[index] = own[i].logit_max);
        all.score_max = fmaxf(all.score_max, score_maxima[index] = own[i].score_max);
        all.best = better(all.best, own[i].best);
    }
    all.logit_max = block_max(all.logit_max);
#pragma unroll
    for (const Slice &slice : own)
        all.logit_sum += slice.logit_sum * expf(slice.logit_max - all.logit_max);
    float log_sum = all.logit_max + logf(block_sum(all.logit_sum));
    if (scores.has_thresholds() && isfinite(log_sum))
        all.best = choose_within_thresholds(scores, score_maxima, block_max(all.score_max));
    int token = block_best(all.best).token;
    token = isfinite(log_sum) ? token : -1;

    if (!job.samples) {
        if (threadIdx.x == 0 && scores.draw.is_wanted)
            job.step.tokens[scores.draw.token + 1] = max(token, 0);
        return;
    }
    Sample &sample = job.samples[blockIdx.x];
    if (threadIdx.x == 0) {
        sample.token = job.step.drawn[blockIdx.x] = token;
        sample.logprob = token < 0 ? NAN : scores.logit(token) - log_sum;
        if (token >= 0 && scores.draw.history >= 0 && scores.draw.is_wanted)
            scores.history(token)->seen += 2;
    }
    if (warp_index() == 0 && token >= 0)
        list_likeliest(scores, logit_maxima, log_sum, sample);
}

void launch_sample(const Queue *queue, const SampleJob *job, int draws) {
    int blocks = divide_up(divide_up(job->vocabulary, SLICE_TOKENS), SLICE_WARPS);
    launch<sample_slices>(queue, dim3(blocks, draws), SLICE_WARPS * WARP, 0, *job);
    launch<sample_choose>(queue, draws, THREADS, 0, *job);
}

static __global__ void accept(KERNEL_JOB(AcceptJob) job) {
    release_next_kernel();
    int index = (int)(blockIdx.x * WARP + threadIdx.x);
    Tip tip = job.tips[min(index, job.count - 1)];
    await_earlier_kernels();
    if (index >= job.count || tip.drafts == 0)
        return;
    Scores scores(job.sample, tip.draw);
    int accepted = job.accepted[index] = accepted_drafts(&tip, &job.sample.step);
    for (int i = 0; i <= accepted && scores.draw.history >= 0; i++)
        if (int token = job.sample.step.drawn[tip.draw + i]; token >= 0)
            scores.history(token)->seen += 2;
}

void launch_accept(const Queue *queue, const AcceptJob *job) {
    launch<accept>(queue, divide_up(job->count, WARP), WARP, 0, *job);
}
