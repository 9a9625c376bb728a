/* The search is greedy. Each round tries every variant on a few rows, on top of the faults found so
 * far, replays the best on all probed rows, and keeps the one that leaves least. */
#include "search.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_TOGETHER = 3, ROUNDS = 4, SHORTLIST = 10 };

/* Shares of the error: to be listed, and to be worth another round. */
static const double LISTED = 0.25, PROMISING = 0.1;

/* A variant on top of the chain, and the squared errors that its replay leaves. */
struct attempt {
    const struct variant *variant; /* NULL for the chain alone */
    struct flaws flaws;
    attn_stage stage;
    double rows[MOST_PROBES], left;
    int cured; /* rows that it brings from far above their floor down to it */
};

struct search {
    const struct probing *probing;
    const attn_diagnosis *diagnosis;
    struct energies all, spread;
    struct variant chain[MOST_TOGETHER];
    int links;
    bool ambiguous; /* a fault of another family fits as well as one in the chain */
    bool blank;     /* every wrong row is zero or not finite, and so says little */
    bool scant;     /* so few keys have weight that a parameter on the scores would fit any error */
    struct proposal proposal;
    bool wanted[MOST_FAULTS];
    double settings[MOST_FAULTS][MOST_PROBES];
    struct variant variants[MOST_VARIANTS];
    struct attempt attempts[MOST_VARIANTS];
    int count;
};

/* The chain with the variant, if any, in place of link `skipped` and of its own fault's. */
static struct attempt attempt_of(const struct search *search, const struct variant *variant,
                                 int skipped)
{
    struct attempt attempt = {variant,
                              {.inputs = search->probing->allowed.inputs},
                              .stage = variant || search->links > (skipped >= 0) ? ATTN_STAGE_OUTPUT
                                                                                 : 0};
    for (int i = 0; i <= search->links; i++) {
        const struct variant *link = i < search->links ? &search->chain[i] : variant;
        if (!link || i == skipped || (variant && link != variant && link->fault == variant->fault))
            continue;
        attempt.flaws = flaws_joined(attempt.flaws, &link->flaws);
        attempt.stage = link->fault->stage < attempt.stage ? link->fault->stage : attempt.stage;
    }
    return attempt;
}

static bool replay_attempts(void *context, struct trial *trial)
{
    struct search *search = context;
    for (struct attempt *each = search->attempts;
         each < search->attempts + search->count && worker_proceed(trial->worker); each++) {
        double left = trial_replay(trial, each->stage, &each->flaws);
        /* Where a fault leaves a row no key, a kernel may give either 0 or NaN. */
        bool emptied = trial->replay.empty && isfinite(trial->probe->row.logits.max);
        each->rows[trial->number] =
            emptied && isnan(trial->candidate[0]) ? 0 : left * trial->probe->weight;
    }
    return true;
}

static double floor_of(const struct probe *probe)
{
    return probe->weight * probe->energies.replay_floor;
}

static attn_status replay(struct search *search, unsigned picks)
{
    uint64_t set = probing_set(search->probing, picks);
    TRY(probing_visit(search->probing, set, search->count, replay_attempts, search));
    for (struct attempt *each = search->attempts; each < search->attempts + search->count; each++) {
        each->left = each->cured = 0;
        for (uint64_t rest = set; rest; rest &= rest - 1) {
            int i = __builtin_ctzll(rest);
            const struct probe *probe = &search->probing->probes[i];
            each->left += each->rows[i];
            each->cured +=
                each->rows[i] <= squared(REPLAY_FACTOR) * floor_of(probe) &&
                search->attempts->rows[i] > squared(2 * WORST_FACTOR) * floor_of(probe) &&
                isfinite(probe->row.error) && !probe->row.zero;
        }
    }
    return ATTN_OK;
}

static bool fit_parameters(void *context, struct trial *trial)
{
    struct search *search = context;
    for (const struct fault *fault = faults; fault->name; fault++) {
        if (!is_fitted(fault) || !search->wanted[fault - faults])
            continue;
        struct attempt attempt = attempt_of(search, &(struct variant){.fault = fault}, -1);
        trial_fit(trial, attempt.stage, &attempt.flaws, &fault->parameter);
        search->settings[fault - faults][trial->number] =
            *parameter_of(&attempt.flaws, &fault->parameter);
    }
    return true;
}

/* A stage that was not given is judged along with the next that was. */
static bool is_cleared(const attn_diagnosis *diagnosis, attn_stage stage)
{
    while (stage < ATTN_STAGE_OUTPUT && !diagnosis->stages[stage].judged)
        stage++;
    return diagnosis->stages[stage].judged && diagnosis->stages[stage].passed;
}

static int link_of(const struct search *search, const struct fault *fault)
{
    int link = 0;
    while (link < search->links && search->chain[link].fault != fault)
        link++;
    return link;
}

/* Many faults could turn a row into zeros or NaN by the way. These do just that. The zeros that
 * fill a last tile do, if all logits lie far below them. */
static bool blanks_rows(const struct variant *variant)
{
    double zeros = is_fitted(variant->fault) ? 0 : exp2(variant->flaws.zero_keys) - 1;
    return variant->family == RANGE || variant->family == GARBAGE || variant->family == ROUNDING ||
           variant->flaws.empty || (zeros > 0 && zeros < KEY_TILE);
}

/* Makes an attempt of every variant. A fitted fault of the chain may get a better setting. */
static attn_status propose(struct search *search)
{
    struct proposal *proposal = &search->proposal;
    uint64_t screen = probing_set(search->probing, SCREEN);
    for (const struct fault *fault = faults; fault->name; fault++) {
        bool linked = link_of(search, fault) < search->links;
        proposal->fault = fault;
        proposal->count = 0;
        proposal->setting = fault->parameter.high;
        fault->propose(proposal);
        search->wanted[fault - faults] =
            proposal->count &&
            !(search->scant && is_fitted(fault) && fault->stage == ATTN_STAGE_SCORES) &&
            !is_cleared(search->diagnosis, fault->stage) &&
            (linked ? is_fitted(fault) : search->links < MOST_TOGETHER);
    }
    TRY(probing_visit(search->probing, screen, 160, fit_parameters, search));
    proposal->count = 0;
    for (const struct fault *fault = faults; fault->name; fault++)
        for (uint64_t rest = is_fitted(fault) ? screen : 1; search->wanted[fault - faults] && rest;
             rest &= rest - 1) {
            proposal->fault = fault;
            proposal->setting = search->settings[fault - faults][__builtin_ctzll(rest)];
            fault->propose(proposal);
        }
    search->attempts[0] = attempt_of(search, NULL, -1);
    search->count = 1;
    for (const struct variant *each = search->variants; each < search->variants + proposal->count;
         each++)
        if (!search->blank || blanks_rows(each))
            search->attempts[search->count++] = attempt_of(search, each, -1);
    return ATTN_OK;
}

/* Keeps, in their order, the attempts that did best, but only a few of each fault. */
static void shorten(struct search *search)
{
    enum { OF_EACH = 2 };
    struct attempt *attempts = search->attempts;
    bool kept[MOST_VARIANTS] = {true};
    int taken[MOST_FAULTS] = {0};
    for (int count = 0; count < SHORTLIST; count++) {
        int best = 0;
        double least = attempts[0].left * (1 - PROMISING / 2);
        for (int i = 1; i < search->count; i++)
            if (!kept[i] && taken[attempts[i].variant->fault - faults] < OF_EACH &&
                attempts[i].left < least)
                least = attempts[best = i].left;
        kept[best] = true;
        taken[best ? attempts[best].variant->fault - faults : 0]++;
    }
    int count = 0;
    for (int i = 0; i < search->count; i++)
        if (kept[i] || attempts[i].cured)
            attempts[count++] = attempts[i];
    search->count = count;
}

/* The squared error that is left, with that of the device's stages which the replay took as given.
 * It is all of the error if the attempt would spoil typical rows that are in fact right: then it
 * fits the worst rows by chance. So too if it only takes the right answer away, and predicts
 * nothing. */
static double remainder_of(const struct search *search, const struct attempt *attempt)
{
    double spread = 0;
    for (uint64_t rest = probing_set(search->probing, SPREAD); rest; rest &= rest - 1)
        spread += attempt->rows[__builtin_ctzll(rest)];
    if (!(spread <= search->spread.open[attempt->stage] + 4 * search->spread.floor))
        return search->all.error;
    if (attempt->left > 0.7 * search->all.size && !search->blank && !search->proposal.nonfinite)
        return search->all.error;
    return attempt->left + fmax(search->all.error - search->all.open[attempt->stage], 0);
}

static double share_of(const struct search *search, double removed)
{
    double share = removed / search->all.error;
    return share > 0 ? fmin(share, 1) : 0; /* not NaN */
}

static bool reaches_floor(const struct search *search, const struct attempt *attempt)
{
    const struct probing *probing = search->probing;
    double left = attempt->left, typical = search->all.replay_floor / probing->count;
    for (attn_stage stage = 0; stage < attempt->stage; stage++)
        left += search->all.effect[stage];
    for (int i = 0; i < probing->count; i++)
        if (attempt->rows[i] > squared(WORST_FACTOR) * fmax(floor_of(&probing->probes[i]), typical))
            return false;
    return left <= squared(REPLAY_FACTOR) * search->all.replay_floor &&
           left <= search->all.error / 4;
}

/* Beside another fault, the true setting leaves more than a compromise does, but it cures the rows
 * that the other fault spares. */
static bool cures(const struct attempt *attempt)
{
    return attempt->cured >= 4;
}

/* Of those that do about as well as the best, the first: a special fault precedes a general one. */
static const struct attempt *choose(struct search *search)
{
    const struct attempt *first = search->attempts + 1, *end = search->attempts + search->count,
                         *chosen = NULL;
    double least = INFINITY;
    bool any_cures = false;
    for (const struct attempt *each = first; each < end; each++)
        any_cures |= cures(each);
    for (const struct attempt *each = first; each < end; each++)
        least = cures(each) == any_cures ? fmin(least, remainder_of(search, each)) : least;
    double near =
        fmin(1.2 * least, least + search->all.error / 100) + search->all.replay_floor / 10;
    for (const struct attempt *each = first; each < end; each++) {
        if (cures(each) != any_cures || remainder_of(search, each) > near)
            continue;
        if (!chosen ||
            (each->variant->fault == chosen->variant->fault && each->left < chosen->left))
            chosen = each;
        else if (each->variant->family != chosen->variant->family && reaches_floor(search, each))
            search->ambiguous |=
                is_fitted(each->variant->fault) <= is_fitted(chosen->variant->fault);
    }
    return chosen;
}

static struct finding finding_of(const struct search *search, const struct variant *variant,
                                 double share)
{
    struct finding finding = {{variant->fault->name, variant->fault->fix, .explains = share},
                              .family = variant->family};
    memcpy(finding.cause.detail, variant->detail, sizeof variant->detail);
    if (finding.family == ROUNDING &&
        (search->proposal.nonfinite || search->blank)) /* too few bits of exponent */
        finding.family = RANGE;
    return finding;
}

/* Lists each fault that would explain a fair share by itself, best first. */
static void list_singles(const struct search *search, struct finding_list *list)
{
    for (const struct fault *fault = faults; fault->name; fault++) {
        const struct attempt *best = NULL;
        for (const struct attempt *each = search->attempts + 1;
             each < search->attempts + search->count; each++)
            if (each->variant->fault == fault && (!best || each->left < best->left))
                best = each;
        double share = best ? share_of(search, search->all.error - remainder_of(search, best)) : 0;
        int place = 0;
        while (place < list->count && list->at[place].cause.explains >= share)
            place++;
        if (best && share >= LISTED)
            findings_insert(list, place, finding_of(search, best->variant, share));
    }
}

static attn_status grow_chain(struct search *search, struct finding_list *singles)
{
    double left = search->all.error;
    for (int round = 0; round < ROUNDS; round++) {
        TRY(propose(search));
        TRY(replay(search, SCREEN));
        shorten(search);
        TRY(replay(search, ANY_PICK));
        if (round == 0)
            list_singles(search, singles);
        const struct attempt *chosen = choose(search);
        if (!chosen || !(cures(chosen) || remainder_of(search, chosen) < left * (1 - PROMISING)))
            break;
        int link = link_of(search, chosen->variant->fault);
        if (link < search->links && search->chain[link].proven && !cures(chosen))
            break;
        search->chain[link] = *chosen->variant;
        search->chain[link].proven = cures(chosen);
        search->links += link == search->links;
        left = remainder_of(search, chosen);
        /* Any fitted fault removes a little of a large error, and a second would do the same. */
        if (reaches_floor(search, chosen) ||
            (!cures(chosen) && left > search->all.error * (1 - LISTED)))
            break;
    }
    return ATTN_OK;
}

/* Replays the chain, and the chain without each link. An early guess may have become needless. */
static attn_status prune_chain(struct search *search)
{
    for (int needless = 0; needless >= 0;) {
        for (search->count = 0; search->count <= search->links; search->count++)
            search->attempts[search->count] = attempt_of(search, NULL, search->count - 1);
        TRY(replay(search, ANY_PICK));
        bool complete = reaches_floor(search, search->attempts);
        for (needless = search->links - 1; needless >= 0; needless--) {
            const struct attempt *without = &search->attempts[needless + 1];
            if (complete ? reaches_floor(search, without)
                         : !search->chain[needless].proven &&
                               remainder_of(search, without) <
                                   1.5 * remainder_of(search, search->attempts))
                break;
        }
        search->links -= needless >= 0;
        for (int i = needless; i >= 0 && i < search->links; i++)
            search->chain[i] = search->chain[i + 1];
    }
    return ATTN_OK;
}

/* Zeros could come from anywhere, and so could NaN in a row that sees no key. */
static bool is_circumstantial(const struct search *search, const struct variant *variant)
{
    return (search->blank && !search->proposal.nonfinite) || variant->flaws.empty == EMPTY_NAN;
}

static void conclude(const struct search *search, const struct finding_list *singles,
                     struct explanation *explanation)
{
    const struct attempt *whole = search->attempts;
    double left = search->links ? remainder_of(search, whole) : search->all.error, needs = 0;
    *explanation = (struct explanation){.together = search->links,
                                        .flaws = whole->flaws,
                                        .explains = share_of(search, search->all.error - left),
                                        .complete = search->links && reaches_floor(search, whole)};
    struct finding_list *list = &explanation->findings;
    for (int i = 0; i < search->links; i++) {
        needs += fmax(whole[i + 1].left - whole->left, 0);
        explanation->loose |= is_fitted(search->chain[i].fault) && !search->chain[i].proven;
    }
    for (int i = 0; i < search->links; i++) {
        double part = needs > 0 ? fmax(whole[i + 1].left - whole->left, 0) / needs : 1;
        struct finding finding =
            finding_of(search, &search->chain[i], explanation->explains * part);
        finding.confirmed = explanation->complete && !search->ambiguous &&
                            !is_circumstantial(search, &search->chain[i]);
        int place = 0;
        while (place < i && list->at[place].cause.explains >= finding.cause.explains)
            place++;
        findings_insert(list, place, finding);
    }
    for (const struct finding *single = singles->at; single < singles->at + singles->count;
         single++) {
        bool listed = false;
        for (int i = 0; i < search->links; i++)
            listed |= search->chain[i].fault->name == single->cause.name;
        if (!listed)
            findings_insert(list, list->count, *single);
    }
}

/* Whether the mask adds anything but zero to a key that the worst row sees. */
static bool mask_is_a_bias(const struct probing *probing)
{
    const struct problem *problem = probing->run->problem;
    const struct view *mask = &problem->mask;
    const struct row_report *row = &probing->probes->row;
    for (int64_t j = 0; attn_dtype_is_float(mask->dtype) && j < problem->kv_rows; j++) {
        double entry = attn_load(view_row(mask, row->batch, row->id.head, row->id.index) +
                                     j * mask->stride[COLUMN],
                                 mask->dtype, 0);
        if (entry != 0 && entry > -1e3)
            return true;
    }
    return false;
}

attn_status search_faults(const struct probing *probing, const attn_diagnosis *diagnosis,
                          struct explanation *explanation)
{
    struct search *search = calloc(1, sizeof *search);
    struct finding_list singles = {0};
    if (!search)
        return ATTN_NO_MEMORY;
    search->probing = probing;
    search->diagnosis = diagnosis;
    search->all = probing_weighed(probing, ANY_PICK);
    search->spread = probing_weighed(probing, SPREAD);
    double lesser_keys = 0; /* their weight, in units of each row's heaviest key's */
    for (uint64_t rest = probing_set(probing, WORST | SPREAD); rest; rest &= rest - 1) {
        const struct row_report *row = &probing->probes[__builtin_ctzll(rest)].row;
        lesser_keys += isfinite(row->logits.max) ? expm1(row->lse - row->logits.max) : 0;
    }
    search->scant = lesser_keys < 4 && probing->run->problem->kv_rows <= 4;
    search->blank = true;
    for (const struct probe *probe = probing->probes; probe < probing->probes + probing->count;
         probe++)
        search->blank &= probe->row.zero || isinf(probe->row.error) ||
                         probe->energies.error <= squared(FLOOR_FACTOR) * probe->energies.floor;
    search->blank &= probing->probes->row.zero || isinf(probing->probes->row.error);
    search->proposal = (struct proposal){
        probing->run->problem, .biased = mask_is_a_bias(probing),
        .roundoff = fmin(roundoff(probing->allowed.weights), roundoff(ATTN_BF16)),
        .nonfinite = isinf(diagnosis->accuracy.rel_l2), .variants = search->variants};
    attn_status status = grow_chain(search, &singles);
    if (status == ATTN_OK)
        status = prune_chain(search);
    if (status == ATTN_OK) {
        conclude(search, &singles, explanation);
        explanation->biased = search->proposal.biased;
    }
    free(search);
    return status;
}
