/* Walks a tsearch tree in steps, so that its lock need not be held throughout. */
#ifndef ATTN_TREE_H
#define ATTN_TREE_H

/* The key that follows `after`, or the first if that is NULL; NULL past the last. */
void *tree_next(void *const *root, const void *after, int (*compare)(const void *, const void *));

#endif
