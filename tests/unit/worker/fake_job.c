/* The fake job. It checks each row of logits against a pass that uses no cache. */
#include <math.h>

#include "tests/unit/worker/fakes.h"

static void expose(struct fake_choice *fake)
{
    fake->choice.tokens = fake->tokens.items;
    fake->choice.count = (uint32_t)fake->tokens.count;
}

/* Requests share pictures, in the same places and in others. */
static void place_pictures(struct fake_choice *fake, uint32_t chosen)
{
    static uint8_t pixel;
    static struct bh_picture album[24];
    uint32_t start = 3;
    for (uint32_t at = 0; chosen && at < BH_COUNT(fake->pictures); at++) {
        uint32_t number =
            (uint32_t)(fake_mix(at + 8 * (at ? chosen : chosen / 4)) % BH_COUNT(album));
        album[number] = (struct bh_picture){
            {3 + number % 5, 1 + number % 6}, .pixels = &pixel, .hash = {number, 1}};
        uint32_t end = start + bh_picture_tokens(album[number].grid);
        if (end >= fake->choice.prompt_count)
            break;
        fake->pictures[fake->choice.picture_count++] =
            (struct bh_placed_picture){&album[number], start, end};
        start = end + 2;
    }
    fake->choice.pictures = fake->pictures;
}

struct bh_job *fake_job_create(const struct bh_engine_facts *facts, uint32_t context,
                               struct fake_request request)
{
    assert_in_range(request.count, 1, context);
    struct bh_job *job = bh_allocate(1, sizeof *job);
    request.choices = BH_MAX(request.choices, 1);
    *job = (struct bh_job){.facts = facts,
                           .context = context,
                           .request = request,
                           .choices = bh_allocate(request.choices, sizeof *job->choices),
                           .credits = request.credits ?: INT32_MAX};
    for (uint32_t index = 0; index < request.choices; index++) {
        struct fake_choice *fake = &job->choices[index];
        for (uint32_t at = 0; at < request.count; at++)
            BH_LIST_PUSH(&fake->tokens, request.prompt[at]);
        fake->choice = (struct bh_choice){.prompt_count = request.count,
                                          .wanted = request.echo ? 0 : request.count - 1,
                                          .boundaries = request.boundaries,
                                          .boundary_count = request.boundary_count,
                                          .embeds = request.embeds,
                                          .use_cache = !request.cold};
        place_pictures(fake, request.pictures);
        expose(fake);
    }
    return job;
}

void fake_job_free(struct bh_job *job)
{
    for (uint32_t index = 0; index < job->request.choices; index++) {
        free(job->choices[index].tokens.items);
        free(job->choices[index].values.items);
    }
    free(job->choices);
    free(job);
}

void bh_job_destroy(struct bh_job *job)
{
    assert_true(job->in_worker);
    job->in_worker = false;
}

uint32_t bh_job_choice_count(const struct bh_job *job)
{
    return job->request.choices;
}

const struct bh_choice *bh_job_choice(const struct bh_job *job, uint32_t index)
{
    return &job->choices[index].choice;
}

struct bh_draft_wishes bh_job_draft_wishes(const struct bh_job *job, uint32_t index)
{
    const struct fake_choice *fake = &job->choices[index];
    struct bh_draft_wishes wishes = job->request.drafts;
    uint32_t room = job->context - fake->choice.count;
    wishes.most = fake->generated && room ? BH_MIN(wishes.most, room - 1) : 0;
    return wishes;
}

bool bh_job_best_suffice(const struct bh_job *job, uint32_t index, uint32_t rows)
{
    assert_true(index < job->request.choices && rows > 0);
    return false;
}

void bh_job_note_work(struct bh_job *job, uint32_t index, const struct bh_choice_work *work)
{
    struct fake_choice *fake = &job->choices[index];
    assert_in_range(work->reached, work->cached + work->computed, fake->choice.count);
    assert_in_range(work->recomputed, 0, work->computed);
    fake->cached += work->cached;
    fake->computed += work->computed;
    fake->prompt_computed += fake->generated ? 0 : work->computed;
    fake->recomputed += work->recomputed;
    fake->drafted += work->drafted;
}

static uint64_t expected_row(const struct bh_engine_facts *facts, const struct fake_choice *fake,
                             uint32_t index)
{
    uint32_t lag = 0;
    for (uint32_t at = 0; at < fake->choice.picture_count && fake->pictures[at].start <= index;
         at++) {
        const struct bh_placed_picture *place = &fake->pictures[at];
        struct bh_picture_grid grid = place->picture->grid;
        uint32_t row = index - place->start;
        if (index < place->end)
            return fake_row(facts, fake->view, fake_picture_token(place->picture, row),
                            place->start - lag + 1000 * (row / grid.columns - row % grid.columns));
        lag += bh_picture_tokens(grid) - BH_MAX(grid.columns, grid.rows);
    }
    return fake_row(facts, fake->view, fake->tokens.items[index], index - lag);
}

static uint64_t expected_value(const struct bh_engine_facts *facts, struct fake_choice *fake,
                               uint32_t wanted)
{
    for (uint32_t position = (uint32_t)fake->values.count; position <= wanted; position++) {
        uint64_t value = expected_row(facts, fake, position);
        BH_LIST_PUSH(&fake->values, value);
        fake->view = (struct fake_view){fake->view.all + value, fake->view.window + value, value};
        if (facts->window && position + 1 >= facts->window)
            fake->view.window -= fake->values.items[position + 1 - facts->window];
    }
    return fake->values.items[wanted];
}

/* Keeps the first quarter and the last third. */
static void shift(struct fake_choice *fake)
{
    size_t head = fake->tokens.count / 4;
    uint32_t *pictures = &fake->choice.picture_count;
    for (; *pictures > 0 && fake->pictures[*pictures - 1].end > head; --*pictures)
        head = BH_MIN(head, fake->pictures[*pictures - 1].start);
    size_t tail = fake->tokens.count / 3 + 1;
    memmove(fake->tokens.items + head, fake->tokens.items + fake->tokens.count - tail,
            tail * sizeof(int32_t));
    fake->tokens.count = head + tail;
    fake->choice.unchanged = (uint32_t)head;
    fake->values.count = 0;
    fake->view = (struct fake_view){0};
    fake->shifts++;
}

static int32_t sample(const struct bh_job *job, uint32_t index, const int32_t *tokens,
                      uint32_t count, uint64_t value)
{
    const struct fake_request *request = &job->request;
    uint64_t drawn = fake_mix(value + index + request->seed);
    if (request->period && request->period <= count && drawn >> 60 >= request->slips &&
        tokens[count - request->period] != FAKE_NAN_TOKEN)
        return tokens[count - request->period];
    return (int32_t)(drawn % 50000);
}

static uint64_t value_of(const float *logits)
{
    uint64_t value = 0;
    for (int at = 0; at < FAKE_VOCABULARY; at++)
        value |= (uint64_t)logits[at] << (16 * at);
    return value;
}

struct bh_guess bh_job_guess(struct bh_job *job, uint32_t index, const int32_t *drafted,
                             uint32_t count, float *logits)
{
    if (isnan(logits[0]))
        return (struct bh_guess){BH_NO_TOKEN};
    bh_token_list *tokens = &job->choices[index].tokens;
    job->choices[index].choice.tokens = BH_LIST_RESERVE(tokens, count);
    memcpy(tokens->items + tokens->count, drafted, count * sizeof *drafted);
    uint64_t value = value_of(logits);
    return (struct bh_guess){
        sample(job, index, tokens->items, (uint32_t)tokens->count + count, value),
        (float)(value % 100) / 100};
}

bool bh_job_advance(struct bh_job *job, uint32_t index, float *logits, struct bh_error *error)
{
    struct fake_choice *fake = &job->choices[index];
    struct bh_choice *choice = &fake->choice;
    assert_false(choice->finished);
    if (isnan(logits[0]))
        return bh_fail(error, BH_ERROR_SYSTEM, "the logits are not numbers");
    uint64_t value = value_of(logits);
    assert_int_equal(value, expected_value(job->facts, fake, choice->wanted));
    fake->checked++;
    job->unsent++;

    choice->unchanged = choice->count;
    if (++choice->wanted < choice->count)
        return true;
    if (fake->generated < job->request.reply) {
        int32_t token = sample(job, index, fake->tokens.items, choice->count, value);
        BH_LIST_PUSH(&fake->tokens, token);
        fake->generated++;
    }
    choice->finished = fake->generated == job->request.reply;
    if (fake->tokens.count > job->context)
        shift(fake);
    expose(fake);
    choice->wanted = choice->count - 1;
    return true;
}

bool bh_job_take_output(struct bh_job *job, struct bh_buffer *body, struct bh_buffer *record,
                        bool *last)
{
    bh_buffer_truncate(record, 0);
    bh_buffer_truncate(body, 0);
    size_t size = (size_t)job->unsent * FAKE_OUTPUT_BYTES;
    memset(bh_buffer_extend(body, size), 'x', size);
    job->unsent = 0;
    *last = true;
    for (uint32_t index = 0; index < job->request.choices; index++)
        *last = *last && job->choices[index].choice.finished;
    return size > 0;
}
