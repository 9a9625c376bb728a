/* Members of a struct that are set by key, from text or from a number. A table of them ends with
 * an entry whose name is NULL. */
#ifndef ATTN_KEYS_H
#define ATTN_KEYS_H

#include "names.h"

enum option_type { OPTION_FLAG, OPTION_INTEGER, OPTION_NUMBER, OPTION_CHOICE, OPTION_TEXT };

struct choice {
    const char *name;
    int value;
};

// clang-format off
#define CHOICES(...) (const struct choice[]){__VA_ARGS__, {0}}
// clang-format on

struct option_field {
    const char *name;
    size_t offset; /* of a bool, an int64_t, a double, an enum or a borrowed string */
    enum option_type type;
    unsigned kinds; /* bits for the uses in which it exists */
    const struct choice *choices;
};

/* NULL if the table has no such key for these kinds. */
const struct option_field *option_find(const struct option_field *table, unsigned kinds,
                                       const char *name);
void option_list(const struct option_field *table, unsigned kinds, struct name_list *list);

/* Each is false, and changes nothing, if the member cannot hold the value. */
bool option_store_text(void *object, const struct option_field *field, const char *text);
bool option_store_number(void *object, const struct option_field *field, double value);

bool option_equal(const void *a, const void *b, const struct option_field *field);

/* Fails with what the member must be. */
attn_status option_refuse(const struct option_field *field, const char *value, attn_error *error);

/* Sets a member from text, or names the keys that there are. */
attn_status option_set(void *object, const struct option_field *table, const char *name,
                       const char *text, attn_error *error);

#endif
