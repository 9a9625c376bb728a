/* Preloaded into the server, this fails one allocation of a test's choosing and counts live blocks.
 * The test shares the file that FAILING_MALLOC names. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

// NOLINTBEGIN: these are glibc's own names
void *__libc_memalign(size_t alignment, size_t size);
void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *memory, size_t size);
void __libc_free(void *memory);

static struct counts {
    atomic_long countdown; /* the allocation that takes it to 0 fails */
    atomic_long live;
} early, *counts = &early;

__attribute__((constructor)) static void share(void)
{
    int file = open(getenv("FAILING_MALLOC"), O_RDWR);
    counts = mmap(NULL, sizeof *counts, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
}

/* OpenBLAS does not check its own allocations, so those never fail. */
static bool fails(void *caller)
{
    Dl_info library;
    if (counts->countdown <= 0 || (dladdr(caller, &library) && strstr(library.dli_fname, "blas")) ||
        --counts->countdown != 0)
        return false;
    errno = ENOMEM;
    return true;
}

static void *counted(void *memory)
{
    counts->live += memory != NULL;
    return memory;
}

#define FAILS fails(__builtin_return_address(0))

void *malloc(size_t size)
{
    return FAILS ? NULL : counted(__libc_malloc(size));
}
void *calloc(size_t count, size_t size)
{
    return FAILS ? NULL : counted(__libc_calloc(count, size));
}
void *aligned_alloc(size_t alignment, size_t size)
{
    return FAILS ? NULL : counted(__libc_memalign(alignment, size));
}

void *realloc(void *memory, size_t size)
{
    return FAILS ? NULL : memory ? __libc_realloc(memory, size) : counted(__libc_malloc(size));
}

void free(void *memory)
{
    counts->live -= memory != NULL;
    __libc_free(memory);
}

void *mmap(void *address, size_t size, int protection, int flags, int file, off_t offset)
{
    return FAILS ? MAP_FAILED
                 : (void *)syscall(SYS_mmap, address, size, protection, flags, file, offset);
}
// NOLINTEND
