/* From an error's code to an exit status. */
#include "tools/command/outcome.h"

#include "base/log.h"

int bh_outcome_of(const struct bh_error *error)
{
    static const enum bh_outcome outcomes[BH_ERROR_CODE_COUNT] = {
        [BH_ERROR_INVALID] = BH_OUTCOME_MISTAKE,       [BH_ERROR_UNSUPPORTED] = BH_OUTCOME_MISTAKE,
        [BH_ERROR_NOT_FOUND] = BH_OUTCOME_MISTAKE,     [BH_ERROR_DENIED] = BH_OUTCOME_MISTAKE,
        [BH_ERROR_BUSY] = BH_OUTCOME_TRY_LATER,        [BH_ERROR_DEADLINE] = BH_OUTCOME_TRY_LATER,
        [BH_ERROR_UNAVAILABLE] = BH_OUTCOME_TRY_LATER, [BH_ERROR_CONTEXT] = BH_OUTCOME_TOO_LONG,
        [BH_ERROR_TOO_LARGE] = BH_OUTCOME_TOO_LONG,
    };
    if (*error->message)
        bh_log(BH_LOG_ERROR, "%s", error->message);
    return (int)(outcomes[error->code] ? outcomes[error->code] : BH_OUTCOME_FAILED);
}
