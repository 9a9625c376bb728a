#include "keys.h"

#include <limits.h>
#include <locale.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

_Static_assert(sizeof(attn_dtype) == sizeof(int), "a choice is stored as an int");

const struct option_field *option_find(const struct option_field *table, unsigned kinds,
                                       const char *name)
{
    for (const struct option_field *field = table; field->name; field++)
        if (field->kinds & kinds && strcmp(field->name, name) == 0)
            return field;
    return NULL;
}

void option_list(const struct option_field *table, unsigned kinds, struct name_list *list)
{
    for (const struct option_field *field = table; field->name; field++)
        if (field->kinds & kinds)
            name_list_add(list, field->name);
}

bool option_store_number(void *object, const struct option_field *field, double value)
{
    void *place = (char *)object + field->offset;
    if (field->type == OPTION_FLAG && (value == 0 || value == 1))
        *(bool *)place = value == 1;
    else if (field->type == OPTION_NUMBER && isfinite(value))
        *(double *)place = value;
    else if (field->type == OPTION_INTEGER && isfinite(value) && value == trunc(value))
        *(int64_t *)place = (int64_t)fmax(fmin(value, 0x1p62), -0x1p62); /* sys.maxsize is common */
    else
        return false;
    return true;
}

static bool store_choice(void *place, const struct choice *choices, const char *text)
{
    attn_dtype dtype = dtype_from_name(text);
    const char *name = dtype ? arithmetic_name(dtype) : text;
    for (const struct choice *choice = choices; choice->name; choice++)
        if (strcasecmp(choice->name, name) == 0) {
            memcpy(place, &choice->value, sizeof choice->value);
            return true;
        }
    return false;
}

bool option_store_text(void *object, const struct option_field *field, const char *text)
{
    if (field->type == OPTION_TEXT)
        return memcpy((char *)object + field->offset, &text, sizeof text);
    if (field->type == OPTION_CHOICE)
        return store_choice((char *)object + field->offset, field->choices, text);
    bool yes = strcasecmp(text, "true") == 0;
    if (field->type == OPTION_FLAG && (yes || strcasecmp(text, "false") == 0))
        return option_store_number(object, field, yes);
    char *end;
    locale_t plain = newlocale(LC_ALL_MASK, "C", NULL); /* the caller's may want a decimal comma */
    double value = strtod_l(text, &end, plain);
    freelocale(plain);
    return end != text && !*end && option_store_number(object, field, value);
}

bool option_equal(const void *a, const void *b, const struct option_field *field)
{
    static const size_t sizes[] = {[OPTION_FLAG] = sizeof(bool),
                                   [OPTION_INTEGER] = sizeof(int64_t),
                                   [OPTION_NUMBER] = sizeof(double),
                                   [OPTION_CHOICE] = sizeof(int),
                                   [OPTION_TEXT] = sizeof(char *)};
    return memcmp((const char *)a + field->offset, (const char *)b + field->offset,
                  sizes[field->type]) == 0;
}

attn_status option_refuse(const struct option_field *field, const char *value, attn_error *error)
{
    static const char *const rules[] = {[OPTION_FLAG] = "true or false",
                                        [OPTION_INTEGER] = "a whole number",
                                        [OPTION_NUMBER] = "a finite number",
                                        [OPTION_CHOICE] = "one of: ",
                                        [OPTION_TEXT] = "text"};
    struct name_list valid = {0};
    for (const struct choice *choice = field->choices; choice && choice->name; choice++)
        name_list_add(&valid, choice->name);
    return attn_fail(error, ATTN_INVALID, field->name, "%s is '%.64s', but must be %s%s",
                     field->name, value, rules[field->type], valid.text);
}

attn_status option_set(void *object, const struct option_field *table, const char *name,
                       const char *text, attn_error *error)
{
    const struct option_field *field = option_find(table, UINT_MAX, name);
    if (field)
        return text && option_store_text(object, field, text)
                   ? ATTN_OK
                   : option_refuse(field, text ? text : "", error);
    struct name_list valid = {0};
    option_list(table, UINT_MAX, &valid);
    return attn_fail(error, ATTN_INVALID, name, "unknown key '%.64s'; the keys are: %s", name,
                     valid.text);
}
