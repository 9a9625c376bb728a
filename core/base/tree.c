#include "tree.h"

#include <search.h>
#include <stddef.h>

struct descent {
    const void *after;
    int (*compare)(const void *, const void *);
    const void **least; /* of the greater keys so far */
};

/* It never finds its key, and so descends to the place just after `after`. */
static int steer(const void *context, const void *key)
{
    const struct descent *descent = context;
    if (descent->after && descent->compare(descent->after, key) >= 0)
        return 1;
    *descent->least = key;
    return -1;
}

void *tree_next(void *const *root, const void *after, int (*compare)(const void *, const void *))
{
    const void *least = NULL;
    tfind(&(struct descent){after, compare, &least}, root, steer);
    return (void *)least;
}
