#include "json_line.h"

#include <stdbool.h>
#include <string.h>

#define BETWEEN_TOKENS " \t\r\n,:]}"

struct search {
    const json_t *parent, *value; /* both, since all nulls are one value */
    size_t tokens;                /* keys and values that come before it */
};

/* jansson keeps an object's members in the order of the text, and bounds the depth. */
// NOLINTNEXTLINE(misc-no-recursion)
static bool find(struct search *search, const json_t *parent, json_t *value)
{
    if (parent == search->parent && value == search->value)
        return true;
    search->tokens++;
    for (size_t i = 0; i < json_array_size(value); i++)
        if (find(search, value, json_array_get(value, i)))
            return true;
    for (void *at = json_object_iter(value); at; at = json_object_iter_next(value, at)) {
        search->tokens++;
        if (find(search, value, json_object_iter_value(at)))
            return true;
    }
    return false;
}

static const char *skip_token(const char *text)
{
    if (*text == '{' || *text == '[')
        return text + 1;
    if (*text != '"')
        return text + strcspn(text, BETWEEN_TOKENS);
    for (text++; *text != '"'; text++)
        text += *text == '\\';
    return text + 1;
}

int json_line_of(const char *text, json_t *root, const json_t *parent, const json_t *value)
{
    struct search search = {parent, value, 0};
    const char *at = text + strspn(text, BETWEEN_TOKENS);
    for (bool found = find(&search, NULL, root); found && search.tokens; search.tokens--) {
        at = skip_token(at);
        at += strspn(at, BETWEEN_TOKENS);
    }
    int line = 1;
    for (; text < at; text++)
        line += *text == '\n';
    return line;
}
