/* A conversation with a model, whose replies are printed as they arrive: their text on stdout, and
 * all else on stderr. */
#pragma once

#include "tools/command/target.h"

struct bh_conversation {
    struct bh_target target;
    json_t *messages; /* so far */
    bool raw;         /* a prompt goes to the model as it is, with no template and no history */
    bool prints_json; /* each reply once it is whole, in place of its text */
    bool shows_timings;
};

enum bh_turn {
    BH_TURN_ANSWERED,
    BH_TURN_INTERRUPTED,
    BH_TURN_FAILED,
};

/* From here on, SIGINT interrupts a reply or a wait for input instead of ending the process. */
void bh_conversation_catch_interrupts(void);

/* Adds the prompt and its reply to the messages, or neither if the turn failed or was interrupted
 * before the reply's first word. */
BH_MUST_USE enum bh_turn bh_conversation_ask(struct bh_conversation *conversation,
                                             struct bh_slice prompt, struct bh_error *error);

/* Reads prompts from the terminal until the user leaves or the server ends. */
BH_MUST_USE bool bh_conversation_chat(struct bh_conversation *conversation, struct bh_error *error);

void bh_conversation_release(struct bh_conversation *conversation);
