/* With LD_PRELOAD, counts the allocations that libattnd-ggml.so makes. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

// NOLINTBEGIN(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp): glibc's names
void *__libc_malloc(size_t size), *__libc_calloc(size_t nmemb, size_t size),
    *__libc_realloc(void *ptr, size_t size), *__libc_memalign(size_t alignment, size_t size);
// NOLINTEND(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp)

int counting; /* set by the test */
_Atomic int allocations;

static void count(const void *caller)
{
    Dl_info library;
    if (counting && dladdr(caller, &library) && strstr(library.dli_fname, "libattnd-ggml"))
        allocations++;
}

void *malloc(size_t size)
{
    count(__builtin_return_address(0));
    return __libc_malloc(size);
}

void *calloc(size_t nmemb, size_t size)
{
    count(__builtin_return_address(0));
    return __libc_calloc(nmemb, size);
}

void *realloc(void *ptr, size_t size)
{
    count(__builtin_return_address(0));
    return __libc_realloc(ptr, size);
}

void *aligned_alloc(size_t alignment, size_t size)
{
    count(__builtin_return_address(0));
    return __libc_memalign(alignment, size);
}
