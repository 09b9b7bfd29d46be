/* The test's own arithmetic is done before the mode is set, so only the kernels run in it. */
#include "tests/ops/exercise.h"

#include <fenv.h>
#include <stdio.h>

/* The states in which a caller may have left the CPU. */
enum mode { DEFAULT, UPWARD, DOWNWARD, TOWARD_ZERO, FLUSH, TRAP, MODES };

#if defined(__x86_64__)
#include <xmmintrin.h>

static uint64_t read_mode(void)
{
    return _mm_getcsr() & ~(unsigned)_MM_EXCEPT_MASK;
}

static void flush_denormals(void)
{
    _mm_setcsr(_mm_getcsr() | 0x8040); /* FTZ and DAZ */
}
#elif defined(__aarch64__)
static uint64_t read_mode(void)
{
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static void flush_denormals(void)
{
    __asm__ volatile("msr fpcr, %0" : : "r"(read_mode() | 1U << 24)); /* FZ */
}
#else
static uint64_t read_mode(void)
{
    return (uint64_t)fegetround();
}

static void flush_denormals(void)
{
}
#endif

static void set_mode(enum mode mode)
{
    fesetenv(FE_DFL_ENV);
    if (mode == UPWARD) fesetround(FE_UPWARD);
    if (mode == DOWNWARD) fesetround(FE_DOWNWARD);
    if (mode == TOWARD_ZERO) fesetround(FE_TOWARDZERO);
    if (mode == FLUSH) flush_denormals();
    if (mode == TRAP) feenableexcept(FE_ALL_EXCEPT);
}

enum { ROWS = 6, ENTRIES = 9, BAGS = 5, MOST_DIM = 1025, SPACE_BYTES = 16 * ENTRIES * MOST_DIM };

static const int64_t KEYS[ROWS] = {0, -1, 7, INT64_MIN, INT64_MAX, 1LL << 32};

/* Each input row has its own size, down to what is denormal in float16 and in float32. */
static const float SIZES[ENTRIES] = {1, 1e-5F, 1e-39F, 300, 1e-20F, 0, 1, 0.1F, 1};

/* None of these numbers is exact in float32, and the small ones are denormal there. */
static const embtier_initializer INITIALIZERS[] = {
    {.kind = EMBTIER_CONSTANT, .value = 0.7},
    {.kind = EMBTIER_UNIFORM, .low = -1e-39, .high = 3e-39},
    {.kind = EMBTIER_TRUNCATED_NORMAL, .std = 1e-4},
    {.kind = EMBTIER_NORMAL, .mean = 0.1, .std = 0.7},
};

struct run {
    const struct kernels *set;
    size_t dim;
    const float *inputs; /* ENTRIES rows. */
    struct outcome outcome;
};

enum space { INPUTS, TABLE, OUTPUT, SPACES };

/* Bytes that end at an unreadable page. They are not zero, so that a kernel must write padding. */
static void *take(enum space space, size_t bytes)
{
    static char *starts[SPACES];
    if (!starts[space]) starts[space] = guarded(SPACE_BYTES);
    return memset(starts[space] + SPACE_BYTES - bytes, 0x3A, bytes);
}

static void note(struct run *run, enum kernel kernel, const void *data, size_t bytes)
{
    uint64_t hash = run->outcome.hashes[kernel];
    for (size_t at = 0; at < bytes; at += 4) {
        uint32_t word;
        memcpy(&word, (const char *)data + at, sizeof word);
        hash = (hash ^ word ^ hash >> 32) * 0x9E3779B97F4A7C15U + 1;
    }
    run->outcome.hashes[kernel] = hash;
}

static char *take_table(size_t row_bytes, void **rows_out)
{
    char *table = take(TABLE, ROWS * row_bytes);
    for (size_t r = 0; r < ROWS; r++) rows_out[r] = table + r * row_bytes;
    return table;
}

static void run_bags(struct run *run, const struct reading *reading, const struct bags *bags)
{
    size_t bytes = BAGS * run->dim * sizeof(float), entry_bytes = ENTRIES * sizeof(float);
    float *out = take(OUTPUT, bytes);
    run->set->pool(reading, bags, out);
    note(run, POOL, out, bytes);
    out = take(OUTPUT, entry_bytes);
    run->set->weight_gradients(reading, bags, run->inputs + (ENTRIES - BAGS) * run->dim, out);
    note(run, WEIGHT_GRADIENTS, out, entry_bytes);
    run->set->bag_factors(reading->rows, bags, out);
    note(run, BAG_FACTORS, out, entry_bytes);
}

static void run_reading(struct run *run, struct row_format format, void **table, float max_norm)
{
    static const int64_t offsets[BAGS + 1] = {0, 1, 1, 5, 7, 9};
    static const float weights[ENTRIES] = {0.7F, 0.1F, -1.3F, 2, 1e-39F, 0.3F, -0.3F, 3, 0.9F};
    const void *rows[ENTRIES] = {table[2], table[0], table[3], NULL,    table[1],
                                 table[4], table[0], table[5], table[3]};
    struct reading reading = {format, rows, ENTRIES, max_norm, run->dim};
    size_t bytes = ENTRIES * run->dim * format.value_bytes;
    void *out = take(OUTPUT, bytes);
    run->set->gather(&reading, out);
    note(run, GATHER, out, bytes);
    if (row_type_is_plain(format.type)) return;

    double squares[ENTRIES];
    run->set->squares(format, rows, ENTRIES, squares);
    note(run, SQUARES, squares, sizeof squares);
    for (int combiner = EMBTIER_SUM; combiner <= EMBTIER_SQRTN; combiner++) {
        run_bags(run, &reading, &(struct bags){offsets, BAGS, NULL, combiner});
        run_bags(run, &reading, &(struct bags){offsets, BAGS, weights, combiner});
    }
}

static void run_type(struct run *run, struct row_format format)
{
    void *rows[ROWS];
    size_t bytes = (size_t)ROWS * format.stored_bytes;
    char *table = take_table(format.stored_bytes, rows);
    if (row_type_is_plain(format.type)) {
        embtier_initializer constant = {.kind = EMBTIER_CONSTANT, .value = -16777217};
        run->set->initialize(&constant, format, 5, KEYS, rows, ROWS);
        note(run, INITIALIZE, table, bytes);
        run_reading(run, format, rows, INFINITY);
        return;
    }
    for (size_t i = 0; i < COUNT_OF(INITIALIZERS); i++) {
        run->set->initialize(&INITIALIZERS[i], format, 5, KEYS, rows, ROWS);
        note(run, INITIALIZE, table, bytes);
    }
    if (row_type_is_narrow(format.type)) {
        size_t done = run->set->narrow(format, run->inputs, ROWS, take(TABLE, bytes));
        note(run, NARROW, &done, sizeof done);
        note(run, NARROW, table, bytes);
    } else {
        memcpy(table, run->inputs, bytes);
    }
    run_reading(run, format, rows, INFINITY);
    run_reading(run, format, rows, 0.7F);
}

/* Reads rows of an attached tensor. One bit of each byte is clear, so that all are finite: CPUs
 * differ in the NaN that arithmetic makes. */
static void run_encoding(struct run *run, embtier_encoding encoding, uint32_t block_columns)
{
    if (encoding_is_gguf(encoding) && run->dim % GGUF_BLOCK) return;
    struct row_format format = encoded_format(encoding, run->dim, block_columns);
    void *rows[ROWS];
    uint8_t *table = (uint8_t *)take_table(format.stored_bytes, rows);
    for (size_t i = 0; i < (size_t)ROWS * format.stored_bytes; i++)
        table[i] = (uint8_t)((i + run->dim) * 0x9E3779B1U >> 13) & 0xBF;
    run_reading(run, format, rows, block_columns % 2 ? 0.7F : INFINITY);
}

static void run_attached(struct run *run)
{
    run_encoding(run, EMBTIER_ENCODING_FLOAT8_E4M3FN, run->dim);
    run_encoding(run, EMBTIER_ENCODING_FLOAT8_E5M2, 12);
    run_encoding(run, EMBTIER_ENCODING_Q8_0, 0);
    run_encoding(run, EMBTIER_ENCODING_Q4_0, 0);
    size_t bytes = ROWS * run->dim * sizeof(uint16_t);
    uint16_t *out = take(OUTPUT, bytes);
    run->set->to_bfloat16(run->inputs, ROWS, run->dim, run->dim, out);
    note(run, NARROW, out, bytes);
}

static void run_sums(struct run *run)
{
    static const uint32_t positions[ENTRIES] = {3, 0, 4, 8, 1, 2, 5, 6, 7};
    static const uint32_t starts[ROWS + 1] = {0, 1, 4, 5, 7, 8, 9};
    static const float factors[ENTRIES] = {0.7F, 0.1F, -1.3F, 1e-40F, 2, 0.3F, 0, 1, 0.9F};
    const float *rows[ENTRIES], *sums[ROWS];
    for (size_t i = 0; i < ENTRIES; i++) rows[i] = run->inputs + i * 4 % ENTRIES * run->dim;
    const struct gradients sources[] = {{run->inputs, NULL, NULL, run->dim},
                                        {NULL, rows, NULL, run->dim},
                                        {NULL, rows, factors, run->dim}};
    for (size_t s = 0; s < COUNT_OF(sources); s++) {
        float *spare = take(OUTPUT, (sources[s].factors ? ROWS : 2) * run->dim * sizeof(float));
        bool moderate = false;
        size_t done =
            run->set->sum(&sources[s], positions, starts, ROWS, 0.1, spare, sums, &moderate);
        note(run, SUM, &(uint32_t){moderate}, sizeof(uint32_t));
        note(run, SUM, &done, sizeof done);
        for (size_t r = 0; r < ROWS; r++) note(run, SUM, sums[r], run->dim * sizeof(float));
    }
}

static void run_steps(struct run *run, struct row_format format, const embtier_optimizer *optimizer)
{
    void *rows[ROWS];
    const float *gradients[ROWS];
    size_t row_bytes =
        format.stored_bytes + optimizer_state_floats(optimizer, format.dim) * sizeof(float);
    char *table = take_table(row_bytes, rows);
    run->set->initialize(&INITIALIZERS[2], format, 5, KEYS, rows, ROWS);
    for (size_t r = 0; r < ROWS; r++)
        optimizer_fresh_state(optimizer, format.dim, (float *)rows[r] + format.stored_bytes / 4);

    const struct step steps[] = {{optimizer, format, 1, 5, 0.1, 1, INFINITY, INFINITY, INFINITY},
                                 {optimizer, format, 1000, 5, 0.03, 0.7, 0.6, 0.3, 0.05}};
    for (size_t s = 0; s < COUNT_OF(steps); s++) {
        for (size_t r = 0; r < ROWS; r++) gradients[r] = run->inputs + (r + 3 * s) * run->dim;
        struct step wild = steps[s];
        wild.lr = 3e38;
        uint32_t verdicts[] = {
            run->set->overflows(&wild, rows[ROWS - 1], gradients[0]),
            run->set->is_moderate(format, optimizer_state_layout(optimizer, format.dim),
                                  rows[ROWS - 1],
                                  (float *)rows[ROWS - 1] + format.stored_bytes / 4),
            false};
        verdicts[2] = run->set->update(&steps[s], KEYS, rows, gradients, NULL, ROWS);
        note(run, UPDATE, verdicts, sizeof verdicts);
    }
    note(run, UPDATE, table, ROWS * row_bytes);
}

static struct outcome exercise(const struct kernels *set, enum mode mode, size_t dim)
{
    float *inputs = take(INPUTS, ENTRIES * dim * sizeof *inputs);
    uint64_t random = dim;
    for (size_t i = 0; i < ENTRIES * dim; i++) inputs[i] = random_float(&random) * SIZES[i / dim];
    struct run run = {.set = set, .dim = dim, .inputs = inputs};

    set_mode(mode);
    uint64_t mode_before = read_mode();
    run_sums(&run);
    run_attached(&run);
    for (int type = 0; row_type_name(type); type++) {
        struct row_format format = row_format(type, dim);
        run_type(&run, format);
        for (size_t o = 0; row_type_is_trained(type) && o < COUNT_OF(OPTIMIZERS); o++)
            run_steps(&run, format, &OPTIMIZERS[o]);
    }
    run.outcome.mode_kept = read_mode() == mode_before;
    set_mode(DEFAULT);
    return run.outcome;
}

static const char *outcome_fault(const struct outcome *actual, const struct outcome *expected)
{
    static const char *const names[KERNELS] = {"initialize",  "narrow", "squares",
                                               "gather",      "pool",   "weight_gradients",
                                               "bag_factors", "sum",    "update"};
    for (size_t k = 0; k < KERNELS; k++)
        if (actual->hashes[k] != expected->hashes[k]) return names[k];
    return actual->mode_kept ? NULL : "the caller's mode";
}

const char *exercise_all(size_t dim, struct outcome *expected_out)
{
    static char text[128];
    *expected_out = exercise(all_sets()[0], DEFAULT, dim);
    for (const struct kernels *const *set = all_sets(); *set; set++)
        for (enum mode mode = DEFAULT; mode < MODES; mode++) {
            struct outcome actual = exercise(*set, mode, dim);
            const char *fault = outcome_fault(&actual, expected_out);
            if (!fault) continue;
            snprintf(text, sizeof text, "%s differs: %s, mode %d, dim %zu", fault, (*set)->name,
                     mode, dim);
            return text;
        }
    return NULL;
}
