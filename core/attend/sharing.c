#include "sharing.h"

#include <stdlib.h>
#include <string.h>

enum {
    LEAST_TILES = 4, /* a shorter run saves less than merging its results costs */
    MOST_DEPTH = 32,
};

static int64_t whole_tiles(const struct problem *problem, int64_t batch)
{
    return problem->sequences[batch].kv_len / KEY_TILE;
}

/* Orders sequences by a tile. Those that do not fill it come first, and are equal to no other. */
static int compare_tiles(const struct problem *problem, int64_t a, int64_t b, int64_t tile)
{
    bool has_a = tile < whole_tiles(problem, a), has_b = tile < whole_tiles(problem, b);
    if (has_a && has_b)
        return problem->source.compare(problem->source.context, a, b, tile);
    return has_a || has_b ? has_a - has_b : (a > b) - (a < b);
}

/* How many tiles two sequences have in common, given that they have the first `tiles`. */
static int64_t common_tiles(const struct problem *problem, int64_t a, int64_t b, int64_t tiles)
{
    while (compare_tiles(problem, a, b, tiles) == 0)
        tiles++;
    return tiles;
}

struct fork {
    const struct problem *problem;
    int64_t tile;
};

static int by_tile(const void *left, const void *right, void *context)
{
    const struct fork *fork = context;
    int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    int order = compare_tiles(fork->problem, a, b, fork->tile);
    return order ? order : (a > b) - (a < b);
}

/* The run gets a copy of its members, which are in the batch's order. Sorting by address goes on
 * in the original, and addresses must not decide which rows meet in a tile. */
static bool add_run(struct sharing *sharing, const int64_t *members, int64_t count,
                    struct span keys)
{
    int64_t *copy = malloc((size_t)count * sizeof *copy);
    if (copy)
        sharing->runs[sharing->count++] =
            (struct shared_run){memcpy(copy, members, (size_t)count * sizeof *copy), count, keys};
    return copy;
}

/* The members have `tiles` tiles in common, of which `covered` belong to runs already. False if
 * memory ran out. */
static bool branch(struct sharing *sharing, const struct problem *problem, int64_t *members,
                   int64_t count, int64_t tiles, int64_t covered, int depth)
{
    qsort_r(members, (size_t)count, sizeof *members, by_tile, &(struct fork){problem, tiles});
    for (int64_t first = 0, end; first < count; first = end) {
        int64_t common = INT64_MAX;
        for (end = first + 1; end < count; end++) {
            int64_t pair = common_tiles(problem, members[first], members[end], tiles);
            if (pair == tiles)
                break;
            common = min64(common, pair);
        }
        if (end - first < 2)
            continue;
        bool pays = common - covered >= LEAST_TILES;
        if (pays && !add_run(sharing, members + first, end - first,
                             (struct span){covered * KEY_TILE, common * KEY_TILE}))
            return false;
        if (depth < MOST_DEPTH && !branch(sharing, problem, members + first, end - first, common,
                                          pays ? common : covered, depth + 1))
            return false;
    }
    return true;
}

attn_status sharing_find(struct sharing *sharing, const struct problem *problem, int64_t most_rows)
{
    *sharing = (struct sharing){0};
    if (!problem->source.compare || problem->batch < 2)
        return ATTN_OK;
    int64_t *candidates = malloc((size_t)problem->batch * sizeof *candidates), count = 0;
    sharing->runs = malloc((size_t)problem->batch * sizeof *sharing->runs);
    for (int64_t b = 0; candidates && b < problem->batch; b++) {
        int64_t rows = problem->sequences[b].q_len * problem->group;
        if (rows > 0 && rows <= most_rows && whole_tiles(problem, b) >= LEAST_TILES)
            candidates[count++] = b;
    }
    bool found =
        candidates && sharing->runs && branch(sharing, problem, candidates, count, 0, 0, 0);
    free(candidates);
    return found ? ATTN_OK : ATTN_NO_MEMORY;
}

void sharing_free(struct sharing *sharing)
{
    while (sharing->count)
        free(sharing->runs[--sharing->count].members);
    free(sharing->runs);
}
