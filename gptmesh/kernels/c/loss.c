// The softmax over logits [tokens, ids], for a range of ids that may be part of the vocabulary.
#include <math.h>

#include "soft_cap.h"

// A float32 sum of many small terms loses digits, so runs of this many are added up as doubles.
enum { RUN = 64 * LANES, LOGITS_PER_TASK = 8192 };

typedef struct {
    Floats logits;
    int64_t tokens, width;
    int64_t first_id, n_real; // The ids from `n_real` on only pad the vocabulary.
    const int32_t *labels;    // Negative where a token is not scored.
    float soft_cap;
    int64_t tokens_per_task;
} Logits;

static Logits read_logits(Call *call, Tensor logits) {
    Logits job = {floats(logits), logits.shape.axes[0], logits.shape.axes[1],
                  .soft_cap = read_soft_cap(call)};
    job.tokens_per_task = divide_up(LOGITS_PER_TASK, job.width);
    const int64_t n_vocab = integer_setting(call, "n_vocab", 1, INT32_MAX);
    job.first_id = *(const int32_t *)input_of_size(call, "ids", INT32, job.width).data;
    REQUIRE(call, job.first_id >= 0, "ids are negative");
    job.n_real = larger(0, smaller(job.width, n_vocab - job.first_id));
    job.labels = input_of_size(call, "labels", INT32, job.tokens).data;
    for (int64_t token = 0; token < job.tokens; token++) {
        REQUIRE(call, job.labels[token] < n_vocab, "label %d is outside a vocabulary of %lld",
                job.labels[token], (long long)n_vocab);
    }
    return job;
}

// A token's logits. If there is a cap, they are capped into `scratch`.
INLINE Floats capped_row(const Logits *job, int64_t token, float *scratch) {
    const Floats row = offset(job->logits, token * job->width);
    const float cap = job->soft_cap;
    if (cap == 0) {
        return row;
    }
    FOR_VECTORS(i, n, job->n_real,
                { store_some(scratch + i, soft_capped(get(row, i, n), cap), n); });
    return float32s(scratch);
}

INLINE int64_t capped_floats(const Logits *job) { return job->soft_cap > 0 ? job->width : 0; }

INLINE Floats next_raw_row(const Logits *job, int64_t token) {
    return offset(job->logits, (token + 1) * job->width);
}

// Where a token's label lies among these logits, or -1.
INLINE int64_t label_column(const Logits *job, int64_t token) {
    int64_t column = job->labels[token] - job->first_id;
    return column >= 0 && column < job->n_real ? column : -1;
}

INLINE float top_logit(Floats row, int64_t count) {
    Vector tops[2] = {splat(HIDDEN), splat(HIDDEN)};
    FOR_VECTORS(i, n, count, {
        // Two maxima take turns, so that neither waits for the one before.
        Vector top = at_least(first_lanes(get(row, i, n), n, HIDDEN), tops[0]);
        tops[0] = tops[1];
        tops[1] = top;
    });
    return max_lanes(at_least(tops[0], tops[1]));
}

// The sum of exp(logit - top). The terms are written to `terms`, unless that is null.
INLINE double sum_exponentials(Floats row, int64_t count, float top, float *terms,
                               Floats next_row) {
    double total = 0;
    for (int64_t start = 0; start < count; start += RUN) {
        Vector sum = splat(0);
        FOR_VECTORS(i, n, smaller(RUN, count - start), {
            prefetch_far(offset(next_row, start + i).data);
            Vector term = first_lanes(exponential(get(row, start + i, n) - top), n, 0);
            sum += term;
            if (terms) {
                store_some(terms + start + i, term, n);
            }
        });
        total += sum_lanes(sum);
    }
    return total;
}

typedef struct {
    Logits logits;
    float *top, *total, *picked, *logit_sum;
    int32_t *best;
} Scoring;

static void score_token(const Scoring *job, int64_t token, float *scratch) {
    const Floats row = capped_row(&job->logits, token, scratch);
    const int64_t count = job->logits.n_real;
    const int64_t label = label_column(&job->logits, token);
    const float top = top_logit(row, count);
    Vector sum = splat(0);
    Integers best = lane_numbers() * 0 + INT32_MAX;
    FOR_VECTORS(i, n, count, {
        Vector logits = get(row, i, n);
        Integers is_first = (first_lanes(logits, n, HIDDEN) == top) & (best == INT32_MAX);
        best = (Integers)choose(is_first, (Vector)(lane_numbers() + (int32_t)i), (Vector)best);
        sum += logits;
    });
    int64_t lowest = INT32_MAX;
    for (int lane = 0; lane < LANES; lane++) {
        lowest = smaller(lowest, best[lane] + job->logits.first_id);
    }
    job->top[token] = top;
    job->total[token] =
        (float)sum_exponentials(row, count, top, NULL, next_raw_row(&job->logits, token));
    job->picked[token] = label >= 0 ? get(row, label, 1)[0] : 0;
    job->logit_sum[token] = sum_lanes(sum);
    job->best[token] = (int32_t)-lowest;
}

static void score_tokens(const void *untyped, int64_t index, float *scratch) {
    const Scoring *job = untyped;
    int64_t end = smaller((index + 1) * job->logits.tokens_per_task, job->logits.tokens);
    for (int64_t token = index * job->logits.tokens_per_task; token < end; token++) {
        score_token(job, token, scratch);
    }
}

// Gives each token's top logit, its sum of exp(logit - top), its label's logit or else zero, its
// sum of logits, and the negative of the lowest id that has the top logit.
void score_logits_kernel(Call *call) {
    Scoring job = {.logits = read_logits(call, input_of_rank(call, "logits", ACTIVATIONS, 2))};
    Shape tokens = SHAPE(job.logits.tokens);
    job.top = output(call, FLOAT32, tokens).data;
    job.total = output(call, FLOAT32, tokens).data;
    job.picked = output(call, FLOAT32, tokens).data;
    job.logit_sum = output(call, FLOAT32, tokens).data;
    job.best = output(call, INT32, tokens).data;
    run_tasks(call, score_tokens, &job, divide_up(job.logits.tokens, job.logits.tokens_per_task),
              capped_floats(&job.logits));
}

typedef struct {
    Logits logits;
    Floats gradient;
    const float *log_z;
    float *losses;
    float weight, z_loss;
} CrossEntropy;

static void differentiate_token(const CrossEntropy *job, int64_t token, float *scratch) {
    const int64_t width = job->logits.width;
    const int64_t count = job->logits.n_real;
    const int64_t label = label_column(&job->logits, token);
    const bool is_scored = job->logits.labels[token] >= 0;
    const float cap = job->logits.soft_cap;
    const Floats row = capped_row(&job->logits, token, scratch);
    const Floats gradient = offset(job->gradient, token * width);
    const float picked = label >= 0 ? get(row, label, 1)[0] : 0;
    const float top = job->log_z ? job->log_z[token] : top_logit(row, count);
    float *terms = gradient.is_bfloat16 ? scratch + capped_floats(&job->logits) : gradient.data;
    double total = sum_exponentials(row, count, top, terms, next_raw_row(&job->logits, token));
    total = job->log_z ? 1 : total;
    if (job->losses) {
        job->losses[token] = is_scored ? (float)((double)top - picked + log(total)) : 0;
    }
    const double weight = is_scored ? job->weight : 0;
    const double factor = weight * (1 + 2 * job->z_loss * (top + log(total))) / total;
    const double at_label = label >= 0 ? terms[label] * factor - weight : 0;
    FOR_VECTORS(i, n, count, {
        Vector d_logits = load_some(terms + i, n) * (float)factor;
        put(gradient, i, cap > 0 ? d_logits * soft_cap_slope(get(row, i, n), cap) : d_logits, n);
    });
    FOR_VECTORS(i, n, width - count, { put(gradient, count + i, splat(0), n); });
    if (label >= 0) {
        const Vector slope = cap > 0 ? soft_cap_slope(splat(picked), cap) : splat(1);
        put(gradient, label, slope * (float)at_label, 1);
    }
}

static void differentiate_tokens(const void *untyped, int64_t index, float *scratch) {
    const CrossEntropy *job = untyped;
    int64_t end = smaller((index + 1) * job->logits.tokens_per_task, job->logits.tokens);
    for (int64_t token = index * job->logits.tokens_per_task; token < end; token++) {
        differentiate_token(job, token, scratch);
    }
}

// Gives the gradient of `weight` times the tokens' cross-entropy and z-loss. Where the vocabulary
// is split, it takes each token's `log_z`. Otherwise it also gives each token's cross-entropy.
void cross_entropy_kernel(Call *call) {
    Tensor logits = input_of_rank(call, "logits", ACTIVATIONS, 2);
    CrossEntropy job = {.logits = read_logits(call, logits)};
    const int64_t tokens = job.logits.tokens;
    job.log_z = optional_input(call, "log_z", FLOAT32, tokens).data;
    job.weight = *(const float *)scalar(call, "weight", FLOAT32);
    job.z_loss = (float)setting(call, "z_loss");
    job.gradient = floats(output_over(call, logits, logits.type, logits.shape));
    if (!job.log_z) {
        REQUIRE(call,
                job.logits.first_id == 0 && (double)job.logits.n_real == setting(call, "n_vocab"),
                "a part of the vocabulary needs log_z");
        job.losses = output(call, FLOAT32, SHAPE(tokens)).data;
    }
    run_tasks(call, differentiate_tokens, &job, divide_up(tokens, job.logits.tokens_per_task),
              capped_floats(&job.logits) + (job.gradient.is_bfloat16 ? job.logits.width : 0));
}

typedef struct {
    Logits student, teacher;
    Floats gradient;
    float *losses;
    float weight;
} ReverseKl;

// The scratch holds each model's capped logits, and the student's exponentials.
static void compare_token(const ReverseKl *job, int64_t token, float *scratch) {
    const int64_t width = job->student.width;
    const int64_t count = job->student.n_real;
    const bool is_scored = job->student.labels[token] >= 0;
    const float cap = job->student.soft_cap;
    const Floats student = capped_row(&job->student, token, scratch);
    const Floats teacher = capped_row(&job->teacher, token, scratch + width);
    const Floats gradient = offset(job->gradient, token * width);
    float *terms = scratch + 2 * width;
    const float top = top_logit(student, count);
    const float teacher_top = top_logit(teacher, count);
    const double total =
        sum_exponentials(student, count, top, terms, next_raw_row(&job->student, token));
    const double teacher_total =
        sum_exponentials(teacher, count, teacher_top, NULL, next_raw_row(&job->teacher, token));
    double gaps = 0;
    for (int64_t start = 0; start < count; start += RUN) {
        Vector sum = splat(0);
        FOR_VECTORS(i, n, smaller(RUN, count - start), {
            Vector gap =
                (get(student, start + i, n) - top) - (get(teacher, start + i, n) - teacher_top);
            sum += load_some(terms + start + i, n) * gap;
        });
        gaps += sum_lanes(sum);
    }
    const float mean_gap = (float)(gaps / total);
    const float factor = is_scored ? (float)(job->weight / total) : 0;
    job->losses[token] = is_scored ? (float)(gaps / total + log(teacher_total / total)) : 0;
    FOR_VECTORS(i, n, count, {
        Vector logits = get(student, i, n);
        Vector gap = (logits - top) - (get(teacher, i, n) - teacher_top);
        Vector d_logits = load_some(terms + i, n) * factor * (gap - mean_gap);
        put(gradient, i, cap > 0 ? d_logits * soft_cap_slope(logits, cap) : d_logits, n);
    });
    FOR_VECTORS(i, n, width - count, { put(gradient, count + i, splat(0), n); });
}

static void compare_tokens(const void *untyped, int64_t index, float *scratch) {
    const ReverseKl *job = untyped;
    int64_t end = smaller((index + 1) * job->student.tokens_per_task, job->student.tokens);
    for (int64_t token = index * job->student.tokens_per_task; token < end; token++) {
        compare_token(job, token, scratch);
    }
}

// Gives the gradient of `weight` times the tokens' KL divergence of the student from the teacher,
// and each token's divergence. It takes the whole vocabulary.
void reverse_kl_kernel(Call *call) {
    Tensor logits = input_of_rank(call, "logits", ACTIVATIONS, 2);
    ReverseKl job = {.student = read_logits(call, logits)};
    REQUIRE(call,
            job.student.first_id == 0 && (double)job.student.n_real == setting(call, "n_vocab"),
            "the logits are not of the whole vocabulary");
    job.teacher = job.student;
    job.teacher.logits = floats(input_of_shape(call, "teacher_logits", ACTIVATIONS, logits.shape));
    job.teacher.soft_cap = read_cap(call, "teacher_soft_cap");
    job.weight = *(const float *)scalar(call, "weight", FLOAT32);
    job.gradient = floats(output_over(call, logits, logits.type, logits.shape));
    job.losses = output(call, FLOAT32, SHAPE(job.student.tokens)).data;
    run_tasks(call, compare_tokens, &job,
              divide_up(job.student.tokens, job.student.tokens_per_task), 3 * job.student.width);
}
