#include "s3_xml.h"

#include "credentials.h"

#include <expat.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct parser {
    struct s3_reply *reply;
    const char *folder;
    struct s3_entry entry;
    size_t capacity, length;
    char text[sizeof((struct s3_reply *)0)->next_token]; /* of the innermost element */
    bool failed;
};

static void on_start(void *context, const char *name, const char **attributes)
{
    (void)name, (void)attributes;
    ((struct parser *)context)->length = 0;
}

static void on_text(void *context, const char *text, int length)
{
    struct parser *parser = context;
    size_t taken = (size_t)min64(length, (int64_t)(sizeof parser->text - 1 - parser->length));
    memcpy(parser->text + parser->length, text, taken);
    parser->length += taken;
}

static void add_entry(struct parser *parser)
{
    struct s3_reply *reply = parser->reply;
    if (reply->count == parser->capacity) {
        struct s3_entry *entries =
            reallocarray(reply->entries, 2 * reply->count + 16, sizeof *entries);
        parser->failed |= !entries;
        if (!entries)
            return;
        reply->entries = entries;
        parser->capacity = 2 * reply->count + 16;
    }
    if (*parser->entry.key)
        reply->entries[reply->count++] = parser->entry;
    parser->entry = (struct s3_entry){0};
}

static void copy_if_it_fits(char *to, size_t size, const char *text)
{
    if (strlen(text) < size)
        memcpy(to, text, strlen(text) + 1);
}

static void on_end(void *context, const char *name)
{
    struct parser *parser = context;
    struct s3_reply *reply = parser->reply;
    struct s3_entry *entry = &parser->entry;
    const char *text = parser->text;
    size_t skip = strlen(parser->folder);
    parser->text[parser->length] = '\0';
    if (strcmp(name, "Key") == 0 && strncmp(text, parser->folder, skip) == 0)
        copy_if_it_fits(entry->key, sizeof entry->key, text + skip);
    else if (strcmp(name, "ETag") == 0)
        copy_if_it_fits(entry->etag, sizeof entry->etag, text);
    else if (strcmp(name, "Size") == 0)
        entry->size = strtoll(text, NULL, 10);
    else if (strcmp(name, "LastModified") == 0)
        entry->modified_s = parse_timestamp(text);
    else if (strcmp(name, "Contents") == 0)
        add_entry(parser);
    else if (strcmp(name, "IsTruncated") == 0)
        reply->truncated = strcmp(text, "true") == 0;
    else if (strcmp(name, "NextContinuationToken") == 0)
        copy_if_it_fits(reply->next_token, sizeof reply->next_token, text);
    else if (strcmp(name, "Code") == 0)
        copy_if_it_fits(reply->error_code, sizeof reply->error_code, text);
    reply->is_listing = strcmp(name, "ListBucketResult") == 0;
}

bool s3_reply_parse(const char *xml, size_t size, const char *folder, struct s3_reply *reply)
{
    struct parser parser = {reply, .folder = folder};
    XML_Parser expat = XML_ParserCreate(NULL);
    *reply = (struct s3_reply){0};
    if (!expat)
        return false;
    XML_SetUserData(expat, &parser);
    XML_SetElementHandler(expat, on_start, on_end);
    XML_SetCharacterDataHandler(expat, on_text);
    bool parsed = size <= INT_MAX && XML_Parse(expat, xml, (int)size, XML_TRUE) == XML_STATUS_OK;
    XML_ParserFree(expat);
    return parsed && !parser.failed;
}
