#include "statuses.h"

const struct status_name statuses[STATUS_COUNT] = {
    [ATTN_OK] = {200, "ok"},
    [ATTN_INVALID] = {400, "invalid_request"},
    [ATTN_DENIED] = {401, "unauthorized"},
    [ATTN_FORBIDDEN] = {403, "forbidden"},
    [ATTN_NOT_FOUND] = {404, "not_found"},
    [ATTN_BAD_METHOD] = {405, "method_not_allowed"},
    [ATTN_CONFLICT] = {409, "conflict"},
    [ATTN_DAMAGED] = {409, "damaged"},
    [ATTN_TOO_LARGE] = {413, "too_large"},
    [ATTN_CANCELLED] = {499, "cancelled"},
    [ATTN_NO_MEMORY] = {503, "out_of_memory"},
    [ATTN_BUSY] = {503, "busy"},
    [ATTN_DRAINING] = {503, "draining"},
    [ATTN_DEADLINE] = {504, "deadline_exceeded"},
    [ATTN_CACHE_FULL] = {507, "cache_full"},
};
