/* Pages come from slabs, each of one page size, which caches of the same geometry share. Slabs
 * double in size up to a bound, so small caches stay small and large ones lie on huge pages.
 * The budget is charged for the memory that a slab has touched, which is what the system sees.
 * When the budget runs out, free pages go back to the system, so that any geometry can use them. */
#include "page_pool.h"

#include "core/base/tree.h"
#include "core/runtime/numa.h"

#include <inttypes.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    SMALL_PAGE = 4096,
    HUGE_PAGE = 2 << 20,
    LEAST_HUGE_SLAB = 8 << 20,
    MOST_SLAB_BYTES = 64 << 20,
    MOST_SLAB_PAGES = 4096,
    MALLOC_OVERHEAD = 64, /* a block's header, and the node of the tree that may index it */
};

struct slot {
    struct page page;               /* first */
    _Atomic int64_t *_Atomic tally; /* or NULL */
};

struct slab {
    char *data;
    int64_t page_bytes, capacity;
    int64_t touched, live; /* pages */
    int64_t returned;      /* bytes, of all pages */
    bool reclaimed;        /* no page has been freed since free ones went back to the system */
    struct page *free;
    struct slab *next;
    struct slot slots[];
};

static bool is_huge(const struct slab *slab)
{
    return slab->capacity * slab->page_bytes >= LEAST_HUGE_SLAB;
}

/* What the slab costs with this many pages touched. */
static int64_t footprint(const struct slab *slab, int64_t touched)
{
    int64_t data = round_up(touched * slab->page_bytes, is_huge(slab) ? HUGE_PAGE : SMALL_PAGE);
    return min64(data, round_up(slab->capacity * slab->page_bytes, SMALL_PAGE)) +
           (int64_t)sizeof *slab + slab->capacity * (int64_t)sizeof *slab->slots;
}

static void trim_locked(struct page_pool *pool)
{
    for (struct slab **link = &pool->slabs, *slab; (slab = *link);) {
        if (slab->live) {
            link = &slab->next;
            continue;
        }
        pool->charged -= footprint(slab, slab->touched) - slab->returned;
        *link = slab->next;
        munmap(slab->data, (size_t)(slab->capacity * slab->page_bytes));
        free(slab);
    }
}

void page_pool_trim(struct page_pool *pool)
{
    mutex_lock(&pool->mutex);
    trim_locked(pool);
    mutex_unlock(&pool->mutex);
}

/* Gives back the system's pages that lie wholly within pages `first` to `end` - 1, which are free.
 */
static void return_run(struct page_pool *pool, struct slab *slab, int64_t first, int64_t end)
{
    int64_t unit = getpagesize(), size = slab->page_bytes;
    int64_t low = round_up(first * size, unit), high = max64(end * size / unit * unit, low);
    if (madvise(slab->data + low, (size_t)(high - low), MADV_DONTNEED) != 0)
        high = low;
    for (int64_t i = end - 1; i >= first; i--) {
        struct page *page = &slab->slots[i].page;
        int64_t returned = clamp64((i + 1) * size, low, high) - clamp64(i * size, low, high);
        slab->returned += returned - page->returned;
        pool->charged -= returned - page->returned;
        page->returned = returned;
        page->next_free = slab->free;
        slab->free = page;
    }
}

static void reclaim(struct page_pool *pool)
{
    trim_locked(pool);
    for (struct slab *slab = pool->slabs; slab; slab = slab->next) {
        if (slab->reclaimed || !slab->free)
            continue;
        /* The system would fill the holes again, to make huge pages. */
        madvise(slab->data, (size_t)(slab->capacity * slab->page_bytes), MADV_NOHUGEPAGE);
        slab->reclaimed = true;
        slab->free = NULL;
        for (int64_t end = slab->touched, first; end > 0; end = first - 1) {
            for (first = end; first > 0 && slab->slots[first - 1].page.owners == 0;)
                first--;
            if (first < end)
                return_run(pool, slab, first, end);
        }
    }
}

static attn_status charge(struct page_pool *pool, int64_t bytes, int64_t credit, attn_error *error)
{
    if (bytes > pool->limit - pool->charged)
        reclaim(pool);
    if (bytes - credit > pool->limit - pool->charged)
        return attn_fail(error, ATTN_CACHE_FULL, NULL,
                         "cache memory is full: its %" PRId64 " bytes leave no room for %" PRId64
                         " more; delete sequences or caches, or raise the limit",
                         pool->limit, bytes);
    pool->charged += bytes;
    return ATTN_OK;
}

static void book(struct account *account, int64_t bytes)
{
    account->bytes += bytes;
    account->pool->used += bytes;
}

typedef attn_status taker(struct page_pool *pool, int64_t bytes, int64_t credit, void *result,
                          attn_error *error);

/* Tries for as long as room can be made. */
static attn_status take(taker *attempt, struct allocator allocator, int64_t bytes, void *result,
                        attn_error *error)
{
    struct page_pool *pool = allocator.account->pool;
    attn_error refusal;
    attn_status status;
    int64_t used;
    do {
        mutex_lock(&pool->mutex);
        used = pool->used;
        status = attempt(pool, bytes, allocator.credit, result, &refusal);
        mutex_unlock(&pool->mutex);
    } while (status == ATTN_CACHE_FULL &&
             (status = pool->make_room(pool, used, allocator.control, &refusal)) == ATTN_OK);
    if (status == ATTN_OK)
        book(allocator.account, bytes);
    else
        *error = refusal;
    return status;
}

static attn_status take_memory(struct page_pool *pool, int64_t cost, int64_t credit, void *pointer,
                               attn_error *error)
{
    TRY(charge(pool, cost, credit, error));
    void *memory = calloc(1, (size_t)cost - MALLOC_OVERHEAD);
    memcpy(pointer, &memory, sizeof memory);
    pool->charged -= memory ? 0 : cost;
    return memory ? ATTN_OK : out_of_memory(error);
}

attn_status account_alloc(struct allocator allocator, size_t bytes, void *pointer,
                          attn_error *error)
{
    memset(pointer, 0, sizeof(void *));
    return take(take_memory, allocator, (int64_t)bytes + MALLOC_OVERHEAD, pointer, error);
}

void account_free(struct account *account, void *memory, size_t bytes)
{
    if (!memory)
        return;
    struct page_pool *pool = account->pool;
    book(account, -((int64_t)bytes + MALLOC_OVERHEAD));
    mutex_lock(&pool->mutex);
    pool->charged -= (int64_t)bytes + MALLOC_OVERHEAD;
    mutex_unlock(&pool->mutex);
    free(memory);
}

static attn_status add_slab(struct page_pool *pool, int64_t page_bytes, int64_t wanted,
                            int64_t credit, struct slab **added, attn_error *error)
{
    /* No larger than the budget's remainder, so that its last bytes can be used. */
    int64_t room = min64(pool->limit - pool->charged, MOST_SLAB_BYTES);
    int64_t capacity = clamp64(min64(wanted, room / page_bytes), 1, MOST_SLAB_PAGES);
    struct slab shape = {.page_bytes = page_bytes, .capacity = capacity};
    size_t bytes = (size_t)(capacity * page_bytes);
    TRY(charge(pool, footprint(&shape, 0), credit, error));
    struct slab *slab = malloc(sizeof *slab + (size_t)capacity * sizeof *slab->slots);
    shape.data = slab
                     ? mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                     : MAP_FAILED;
    if (shape.data == MAP_FAILED) {
        pool->charged -= footprint(&shape, 0);
        free(slab);
        return out_of_memory(error);
    }
    madvise(shape.data, bytes, is_huge(&shape) ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    numa_interleave(shape.data, bytes); /* so that one long sequence is read from every node */
    *slab = shape;
    slab->next = pool->slabs;
    pool->slabs = slab;
    *added = slab;
    return ATTN_OK;
}

static void put_back(struct page *page)
{
    struct slab *slab = page->slab;
    page->owners = 0;
    page->next_free = slab->free;
    slab->free = page;
    slab->live--;
    slab->reclaimed = false;
}

/* Takes the slab's first free page, or else its next untouched one. */
static attn_status take_from(struct page_pool *pool, struct slab *slab, int64_t credit,
                             struct page **taken, attn_error *error)
{
    struct page *page = slab->free ? slab->free : &slab->slots[slab->touched].page;
    int64_t cost = slab->free ? page->returned
                              : footprint(slab, slab->touched + 1) - footprint(slab, slab->touched);
    bool untouched = !slab->free;
    if (untouched)
        *page = (struct page){.data = slab->data + slab->touched * slab->page_bytes, .slab = slab};
    /* It is live before it is paid for, so that making room does not take it or its slab. */
    slab->free = page->next_free;
    slab->live++;
    page->owners = 1;
    attn_status status = cost ? charge(pool, cost, credit, error) : ATTN_OK;
    // NOLINTBEGIN(clang-analyzer-unix.Malloc): the slab was live
    if (status == ATTN_OK) {
        slab->touched += untouched;
        slab->returned -= page->returned;
        page->returned = 0;
        atomic_store_explicit(&((struct slot *)page)->tally, NULL, memory_order_relaxed);
        pool->unplaced += slab->page_bytes;
        *taken = page;
    } else if (untouched) {
        slab->live--;
    } else {
        put_back(page);
    }
    // NOLINTEND(clang-analyzer-unix.Malloc)
    return status;
}

static attn_status take_page(struct page_pool *pool, int64_t bytes, int64_t credit, void *page,
                             attn_error *error)
{
    struct slab *chosen = NULL;
    int64_t pages = 0;
    for (struct slab *slab = pool->slabs; slab; slab = slab->next) {
        if (slab->page_bytes != bytes)
            continue;
        pages += slab->capacity;
        /* The oldest slab with a free page, so that newer ones can empty. */
        if (slab->free || (!chosen && slab->touched < slab->capacity))
            chosen = slab;
    }
    if (!chosen)
        TRY(add_slab(pool, bytes, pages, credit, &chosen, error));
    return take_from(pool, chosen, credit, page, error);
}

attn_status page_take(struct allocator allocator, size_t bytes, struct page **page,
                      attn_error *error)
{
    return take(take_page, allocator, (int64_t)bytes, page, error);
}

static int compare_places(const void *left, const void *right)
{
    const struct place *a = left, *b = right;
    if (a->segment != b->segment)
        return a->segment < b->segment ? -1 : 1;
    return (a->offset > b->offset) - (a->offset < b->offset);
}

void page_set_tally(struct page *page, _Atomic int64_t *tally)
{
    ((struct slot *)page)->tally = tally;
}

/* `sign` is 1 as the page gets a place, and -1 as it loses it. */
static void count_place(struct page_pool *pool, struct page *page, int sign)
{
    _Atomic int64_t *tally = ((struct slot *)page)->tally;
    pool->unplaced -= sign * page->slab->page_bytes;
    if (tally)
        *tally += sign * page->slab->page_bytes;
}

static void unplace(struct page_pool *pool, struct page *page)
{
    if (!page->placed)
        return;
    tdelete(page, &pool->by_place, compare_places);
    page->place = (struct place){0};
    page->placed = false;
    count_place(pool, page, -1);
}

bool page_open_for_writing(struct page_pool *pool, struct page *page)
{
    /* Only a placed page can gain an owner unasked, and only another owner can place one. */
    if (page->owners > 1)
        return false;
    if (!page->placed)
        return page->owners == 1;
    mutex_lock(&pool->mutex);
    bool alone = page->owners == 1;
    if (alone)
        unplace(pool, page);
    mutex_unlock(&pool->mutex);
    return alone;
}

struct page *page_find(struct page_pool *pool, struct place place)
{
    mutex_lock(&pool->mutex);
    struct page **node = tfind(&place, &pool->by_place, compare_places),
                *page = node ? *node : NULL;
    if (page)
        page->owners++;
    mutex_unlock(&pool->mutex);
    return page;
}

struct place page_place(struct page_pool *pool, const struct page *page, int tokens)
{
    mutex_lock(&pool->mutex);
    struct place place = page->placed_tokens == tokens ? page->place : (struct place){0};
    mutex_unlock(&pool->mutex);
    return place;
}

/* If another page has the place already, or memory runs out, this one will be written once more. */
static void place_page(struct page_pool *pool, struct page *page, struct place place, int tokens)
{
    unplace(pool, page);
    page->place = place;
    page->placed_tokens = tokens;
    struct page **node = tsearch(page, &pool->by_place, compare_places);
    page->placed = node && *node == page;
    if (page->placed)
        count_place(pool, page, 1);
    else
        page->place = (struct place){0};
}

void page_set_place(struct page_pool *pool, struct page *page, struct place place, int tokens)
{
    mutex_lock(&pool->mutex);
    if (!page->placed || page->placed_tokens <= tokens) /* other owners need the fuller copy */
        place_page(pool, page, place, tokens);
    mutex_unlock(&pool->mutex);
}

void page_pool_forget(struct page_pool *pool, uint64_t segment, int64_t first, int64_t end)
{
    struct place before = {segment, first - 1, 0};
    mutex_lock(&pool->mutex);
    for (struct page *page; (page = tree_next(&pool->by_place, &before, compare_places)) &&
                            page->place.segment == segment && page->place.offset < end;)
        unplace(pool, page);
    mutex_unlock(&pool->mutex);
}

void pages_release(struct account *account, struct page *const pages[], int64_t count)
{
    if (count <= 0)
        return;
    mutex_lock(&account->pool->mutex);
    for (int64_t i = 0; i < count; i++) {
        if (!pages[i] || --pages[i]->owners > 0)
            continue;
        unplace(account->pool, pages[i]);
        account->pool->unplaced -= pages[i]->slab->page_bytes;
        put_back(pages[i]);
        book(account, -pages[i]->slab->page_bytes);
    }
    if (account->pool->charged > account->pool->limit) /* credit is being repaid */
        reclaim(account->pool);
    mutex_unlock(&account->pool->mutex);
}
