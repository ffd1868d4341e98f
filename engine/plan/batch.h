/* All that changes from one step to the next. A step mixes rows of replies with chunks of prompts.
 * The batch is flat arrays of integers, so that a GPU back end can copy it as it is. */
#pragma once

#include <stdint.h>

enum {
    BH_USUAL_STEP_ROWS = 512, /* where -ub is not given */
    BH_PAGE_TOKENS = 32,
    BH_POSITION_AXES = 4,
    BH_MOST_WHOLE_SEQUENCES = 256, /* in one step of an encoder */
    BH_MOST_BEST = 64,
};

/* Layers that attend to everything and layers with a sliding window keep their keys and values in
 * separate pages, so that the latter can be let go. */
enum bh_page_group {
    BH_PAGES_FULL,
    BH_PAGES_WINDOW,
    BH_PAGE_GROUPS,
};

/* Consecutive tokens of one sequence. Sequences lie in the batch's rows in order, with no gap.
 * An encoder takes each sequence whole: `start` is 0, and there are no pages and no state. */
struct bh_sequence {
    uint32_t first_row;
    uint32_t row_count; /* at least 1 */
    uint32_t start;     /* the tokens before the first row, all of which are in its pages */
    /* Token t lies in page page_tables[page_table[group] + t / BH_PAGE_TOKENS]. The table reaches
     * the last row. Entries that are wholly before the first row's window are never read. A step
     * writes its rows' places alone, and no result depends on what later places hold. */
    uint32_t page_table[BH_PAGE_GROUPS];
    uint32_t state_slot; /* its recurrent state, which the step zeroes first if `start` is 0 */
    /* Its last `logit_count` rows yield logits, in rows `first_logit` and on of the step's result.
     */
    uint32_t first_logit;
    uint32_t logit_count;
    /* Likewise, its last `hidden_count` rows yield hidden rows, which cost no logits. */
    uint32_t first_hidden;
    uint32_t hidden_count;
    uint32_t second_part; /* in a pair of texts, the first token of type 1; else 0 */
    /* Only the BH_MOST_BEST largest logits of each row matter, so all others may come back as
     * -INFINITY. That saves a GPU their copy. */
    uint32_t best_suffice;
};

/* Some tokens of a sequence, counted from its start. */
struct bh_span {
    uint32_t start;
    uint32_t end;
};

struct bh_batch {
    uint32_t row_count;
    uint32_t sequence_count;
    uint32_t logit_count;
    uint32_t page_table_count;
    const struct bh_sequence *sequences;
    const uint32_t *page_tables;
    /* [row_count], each below the model's vocabulary size. A token of -1 - n stands for row n of
     * `given`. */
    const int32_t *tokens;
    /* [row_count][BH_POSITION_AXES], or NULL where a token's position is its index. */
    const int32_t *positions;

    uint32_t hidden_count;
    uint32_t given_count;
    uint32_t given_width;
    const float *given; /* [given_count][given_width]: a picture's patches, or its embeddings */
    /* [row_count], for a plan with local attention: what each row sees there, itself included.
     * Within a sequence, neither end ever goes down. */
    const struct bh_span *spans;
};
