/* The fake engine. It reads exactly what batch.h allows, and checks the batch's promises. */
#include <math.h>

#include "tests/unit/worker/fake_gpu.h"

const struct fake_family fake_families[6] = {
    {"plain", 0, true, false}, {"windowed", 98, true, false},  {"recurrent", 0, false, true},
    {"hybrid", 0, true, true}, {"everything", 33, true, true}, {"window alone", 64, false, false},
};

enum {
    PAGE_BYTES = BH_PAGE_TOKENS * sizeof(uint64_t),
    STATE_BYTES = 3 * 4096,
};

uint64_t fake_mix(uint64_t value)
{
    value = (value ^ (value >> 31) ^ 0x1234567) * 0x9e3779b97f4a7c15;
    value = (value ^ (value >> 29)) * 0xd1342543de82ef95;
    return value ^ (value >> 32);
}

uint64_t fake_row(const struct bh_engine_facts *facts, struct fake_view view, int32_t token,
                  uint32_t position)
{
    uint64_t value = fake_mix((uint32_t)token + ((uint64_t)position << 32));
    value = fake_mix(value + (facts->page_bytes[BH_PAGES_FULL] ? view.all : 0));
    value = fake_mix(value + (facts->window ? view.window : 0));
    return fake_mix(value + (facts->state_bytes ? view.state : 0));
}

void fake_engine_init(struct bh_engine *engine, const struct fake_family *family, uint32_t max_rows,
                      uint32_t max_logits)
{
    static const struct bh_vision_facts vision = {.settings.max_tokens = 42};
    *engine = (struct bh_engine){
        .facts = {.vocabulary_size = FAKE_VOCABULARY,
                  .window = family->window,
                  .page_bytes = {family->has_pages ? PAGE_BYTES : 0,
                                 family->window ? PAGE_BYTES : 0},
                  .state_bytes = family->has_state ? STATE_BYTES : 0,
                  .numerics = {1, 2},
                  .width = 1,
                  .embedding.width = FAKE_VOCABULARY,
                  .vision = &vision},
        .max_rows = max_rows,
        .max_logits = max_logits,
        .logits = bh_allocate(max_logits, FAKE_VOCABULARY * sizeof(float)),
        .hidden = bh_allocate(max_rows, FAKE_VOCABULARY * sizeof(float)),
    };
}

const struct bh_engine_facts *bh_engine_facts(const struct bh_engine *engine)
{
    return &engine->facts;
}

static uint64_t *place(const struct bh_engine *engine, const struct bh_batch *batch,
                       const struct bh_sequence *sequence, int group, uint32_t token)
{
    uint32_t entry = sequence->page_table[group] + token / BH_PAGE_TOKENS;
    BH_ASSERT(entry < batch->page_table_count);
    const struct bh_engine_array *pages = &engine->memory.pages[group];
    char *page = (char *)pages->base + batch->page_tables[entry] * pages->stride;
    if (engine->gpu)
        page = fake_gpu_page(engine->gpu, group, batch->page_tables[entry]);
    return (uint64_t *)page + token % BH_PAGE_TOKENS;
}

static void write_logits(float *logits, uint64_t value, int32_t token)
{
    for (int at = 0; at < FAKE_VOCABULARY; at++)
        logits[at] = token == FAKE_NAN_TOKEN ? NAN : (float)(uint16_t)(value >> (16 * at));
}

static void run_sequence(struct bh_engine *engine, const struct bh_batch *batch,
                         const struct bh_sequence *sequence)
{
    const struct bh_engine_facts *facts = &engine->facts;
    bool has_pages = facts->page_bytes[BH_PAGES_FULL] > 0;
    uint64_t unused = 0;
    /* The state's last word, so that a copy that is too short shows. */
    uint64_t *state = facts->state_bytes
                          ? (uint64_t *)((char *)engine->memory.states.base +
                                         (sequence->state_slot + 1) * facts->state_bytes) -
                                1
                          : &unused;
    struct fake_view view = {.state = sequence->start ? *state : 0};
    for (uint32_t token = 0; has_pages && token < sequence->start; token++)
        view.all += *place(engine, batch, sequence, BH_PAGES_FULL, token);
    for (uint32_t back = 1; back < facts->window && back <= sequence->start; back++)
        view.window += *place(engine, batch, sequence, BH_PAGES_WINDOW, sequence->start - back);

    for (uint32_t row = 0; row < sequence->row_count; row++) {
        uint32_t position = sequence->start + row;
        int32_t token = batch->tokens[sequence->first_row + row];
        if (token < 0)
            token = (int32_t)batch->given[-1 - token];
        const int32_t *axes =
            batch->positions
                ? batch->positions + (size_t)(sequence->first_row + row) * BH_POSITION_AXES
                : NULL;
        uint32_t place_code =
            axes ? (uint32_t)(axes[0] + 1000 * axes[1] - 1000 * axes[2]) : position;
        uint64_t value = fake_row(facts, view, token, place_code) + engine->dies;
        *state = view.state = value;
        if (has_pages)
            view.all += *place(engine, batch, sequence, BH_PAGES_FULL, position) = value;
        if (facts->window)
            view.window += *place(engine, batch, sequence, BH_PAGES_WINDOW, position) = value;
        if (facts->window && position + 1 >= facts->window)
            view.window -=
                *place(engine, batch, sequence, BH_PAGES_WINDOW, position + 1 - facts->window);
        uint32_t from_end = sequence->row_count - row;
        if (from_end <= sequence->logit_count)
            write_logits(engine->logits +
                             (size_t)FAKE_VOCABULARY *
                                 (sequence->first_logit + sequence->logit_count - from_end),
                         value, token);
        if (from_end <= sequence->hidden_count)
            write_logits(engine->hidden +
                             (size_t)FAKE_VOCABULARY *
                                 (sequence->first_hidden + sequence->hidden_count - from_end),
                         value, token);
    }
}

float *bh_engine_step(struct bh_engine *engine, const struct bh_batch *batch,
                      struct bh_error *error)
{
    assert_in_range(batch->row_count, 1, engine->max_rows);
    assert_in_range(batch->logit_count, 0, engine->max_logits);
    uint32_t rows = 0;
    uint32_t logits = 0;
    for (uint32_t at = 0; at < batch->sequence_count; at++) {
        const struct bh_sequence *sequence = &batch->sequences[at];
        assert_int_equal(sequence->first_row, rows);
        assert_int_equal(sequence->first_logit, logits);
        assert_in_range(sequence->row_count, BH_MAX(sequence->logit_count, 1), batch->row_count);
        rows += sequence->row_count;
        logits += sequence->logit_count;
        run_sequence(engine, batch, sequence);
    }
    assert_int_equal(rows, batch->row_count);
    assert_int_equal(logits, batch->logit_count);
    engine->last_rows = rows;
    engine->last_sequences = batch->sequence_count;
    engine->rows += rows;
    engine->steps++;
    if (engine->during)
        engine->during(engine->context);
    if (engine->dies) {
        bh_fail(error, BH_ERROR_SYSTEM, "the device is lost");
        return NULL;
    }
    return engine->logits;
}

void bh_engine_copy_state(struct bh_engine *engine, uint32_t to, uint32_t from)
{
    char *states = engine->memory.states.base;
    size_t bytes = engine->facts.state_bytes;
    memcpy(states + to * bytes, states + from * bytes, bytes);
}

void bh_engine_parallel(struct bh_engine *engine, size_t count,
                        void (*task)(void *context, size_t index), void *context)
{
    (void)engine;
    while (count-- > 0)
        task(context, count);
}

float *bh_engine_hidden(struct bh_engine *engine)
{
    return engine->hidden;
}

int32_t fake_picture_token(const struct bh_picture *picture, uint32_t row)
{
    return (int32_t)(fake_mix(fake_mix(picture->hash[0]) + row) % 50000);
}

void bh_engine_begin_picture(struct bh_engine *engine, const struct bh_picture *picture,
                             float *rows)
{
    engine->picture = picture;
    engine->picture_rows = rows;
    engine->slices_left = picture->grid.rows;
}

bool bh_engine_advance_picture(struct bh_engine *engine, double seconds, bool *done,
                               struct bh_error *error)
{
    assert_true(seconds > 0 && engine->slices_left > 0);
    engine->last_sequences = 1;
    if (engine->during)
        engine->during(engine->context);
    *done = --engine->slices_left == 0;
    for (uint32_t row = 0; *done && row < bh_picture_tokens(engine->picture->grid); row++)
        engine->picture_rows[row] = (float)fake_picture_token(engine->picture, row);
    return !engine->dies || bh_fail(error, BH_ERROR_SYSTEM, "the device is lost");
}
