/* Pages come from slabs, each of one page size, which caches of the same geometry share. Slabs
 * double in size up to a bound, so small caches stay small and large ones lie on huge pages.
 * The budget is charged for the memory that a slab has touched, which is what the system sees. */
#include "store.h"

#include "core/runtime/numa.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum {
    SMALL_PAGE = 4096,
    HUGE_PAGE = 2 << 20,
    LEAST_HUGE_SLAB = 8 << 20,
    MOST_SLAB_BYTES = 64 << 20,
    MOST_SLAB_PAGES = 4096,
    MALLOC_OVERHEAD = 64, /* a block's header, and the node of the tree that may index it */
};

struct slab {
    char *data;
    int64_t page_bytes, capacity;
    int64_t touched, live; /* pages */
    struct page *free;
    struct slab *next;
    struct page pages[];
};

void store_init(struct store *store, int64_t limit)
{
    *store = (struct store){.lock = PTHREAD_MUTEX_INITIALIZER, .limit = limit};
}

static bool is_huge(const struct slab *slab)
{
    return slab->capacity * slab->page_bytes >= LEAST_HUGE_SLAB;
}

/* What the slab costs with this many pages touched. */
static int64_t footprint(const struct slab *slab, int64_t touched)
{
    int64_t data = round_up(touched * slab->page_bytes, is_huge(slab) ? HUGE_PAGE : SMALL_PAGE);
    return min64(data, round_up(slab->capacity * slab->page_bytes, SMALL_PAGE)) +
           (int64_t)sizeof *slab + slab->capacity * (int64_t)sizeof *slab->pages;
}

static void trim_locked(struct store *store)
{
    for (struct slab **link = &store->slabs, *slab; (slab = *link);) {
        if (slab->live) {
            link = &slab->next;
            continue;
        }
        store->charged -= footprint(slab, slab->touched);
        *link = slab->next;
        munmap(slab->data, (size_t)(slab->capacity * slab->page_bytes));
        free(slab);
    }
}

void store_trim(struct store *store)
{
    pthread_mutex_lock(&store->lock);
    trim_locked(store);
    pthread_mutex_unlock(&store->lock);
}

static attn_status charge(struct store *store, int64_t bytes, attn_error *error)
{
    if (bytes > store->limit - store->charged)
        trim_locked(store);
    if (bytes > store->limit - store->charged)
        return attn_fail(error, ATTN_CACHE_FULL, NULL,
                         "cache memory is full: %" PRId64 " of %" PRId64
                         " bytes are taken, and %" PRId64
                         " more are needed; delete sequences or caches, or raise the limit",
                         store->charged, store->limit, bytes);
    store->charged += bytes;
    return ATTN_OK;
}

static void book(struct account *account, int64_t bytes)
{
    account->bytes += bytes;
    account->store->used += bytes;
}

attn_status account_alloc(struct account *account, size_t bytes, void *pointer, attn_error *error)
{
    struct store *store = account->store;
    int64_t cost = (int64_t)bytes + MALLOC_OVERHEAD;
    pthread_mutex_lock(&store->lock);
    attn_status status = charge(store, cost, error);
    void *memory = status == ATTN_OK ? calloc(1, bytes) : NULL;
    if (status == ATTN_OK && !memory) {
        store->charged -= cost;
        status = out_of_memory(error);
    }
    pthread_mutex_unlock(&store->lock);
    book(account, memory ? cost : 0);
    memcpy(pointer, &memory, sizeof memory);
    return status;
}

void account_free(struct account *account, void *memory, size_t bytes)
{
    if (!memory)
        return;
    struct store *store = account->store;
    book(account, -((int64_t)bytes + MALLOC_OVERHEAD));
    pthread_mutex_lock(&store->lock);
    store->charged -= (int64_t)bytes + MALLOC_OVERHEAD;
    pthread_mutex_unlock(&store->lock);
    free(memory);
}

static attn_status add_slab(struct store *store, int64_t page_bytes, int64_t wanted,
                            struct slab **added, attn_error *error)
{
    /* No larger than the budget's remainder, so that its last bytes can be used. */
    int64_t room = min64(store->limit - store->charged, MOST_SLAB_BYTES);
    int64_t capacity = clamp64(min64(wanted, room / page_bytes), 1, MOST_SLAB_PAGES);
    struct slab shape = {.page_bytes = page_bytes, .capacity = capacity};
    size_t bytes = (size_t)(capacity * page_bytes);
    TRY(charge(store, footprint(&shape, 0), error));
    struct slab *slab = malloc(sizeof *slab + (size_t)capacity * sizeof *slab->pages);
    shape.data = slab
                     ? mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                     : MAP_FAILED;
    if (shape.data == MAP_FAILED) {
        store->charged -= footprint(&shape, 0);
        free(slab);
        return out_of_memory(error);
    }
    madvise(shape.data, bytes, is_huge(&shape) ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    numa_interleave(shape.data, bytes); /* so that one long sequence is read from every node */
    *slab = shape;
    slab->next = store->slabs;
    store->slabs = slab;
    *added = slab;
    return ATTN_OK;
}

/* Adds the slab's next untouched page to its free ones. */
static attn_status touch_page(struct store *store, struct slab *slab, attn_error *error)
{
    int64_t growth = footprint(slab, slab->touched + 1) - footprint(slab, slab->touched);
    slab->live++; /* so that making room does not take this very slab */
    attn_status status = charge(store, growth, error);
    slab->live--; // NOLINT(clang-analyzer-unix.Malloc): it was live
    TRY(status);
    slab->free = &slab->pages[slab->touched];
    *slab->free =
        (struct page){.data = slab->data + slab->touched++ * slab->page_bytes, .slab = slab};
    return ATTN_OK;
}

static attn_status take_locked(struct store *store, int64_t bytes, struct page **page,
                               attn_error *error)
{
    struct slab *chosen = NULL;
    int64_t pages = 0;
    for (struct slab *slab = store->slabs; slab; slab = slab->next) {
        if (slab->page_bytes != bytes)
            continue;
        pages += slab->capacity;
        /* The oldest slab with a free page, so that newer ones can empty. */
        if (slab->free || (!chosen && slab->touched < slab->capacity))
            chosen = slab;
    }
    if (!chosen)
        TRY(add_slab(store, bytes, pages, &chosen, error));
    if (!chosen->free)
        TRY(touch_page(store, chosen, error));
    *page = chosen->free;
    chosen->free = (*page)->next_free;
    chosen->live++;
    (*page)->owners = 1;
    return ATTN_OK;
}

attn_status page_take(struct account *account, size_t bytes, struct page **page, attn_error *error)
{
    pthread_mutex_lock(&account->store->lock);
    attn_status status = take_locked(account->store, (int64_t)bytes, page, error);
    pthread_mutex_unlock(&account->store->lock);
    book(account, status == ATTN_OK ? (int64_t)bytes : 0);
    return status;
}

void pages_release(struct account *account, struct page *const pages[], int64_t count)
{
    if (count <= 0)
        return;
    pthread_mutex_lock(&account->store->lock);
    for (int64_t i = 0; i < count; i++) {
        struct slab *slab = pages[i]->slab;
        if (--pages[i]->owners > 0)
            continue;
        pages[i]->next_free = slab->free;
        slab->free = pages[i];
        slab->live--;
        book(account, -slab->page_bytes);
    }
    pthread_mutex_unlock(&account->store->lock);
}
