/* A call: a request, and how its reply is to be encoded. Every encoding gives one. */
#ifndef PROTO_FIELDS_H
#define PROTO_FIELDS_H

#include "core/problem/request.h"

#include <jansson.h>

enum encoding { ENCODING_JSON, ENCODING_SAFETENSORS, ENCODING_V2 };

enum output_form { FORM_RAW, FORM_TEXT, FORM_OMITTED };

/* What a v2 request says beyond its tensors and options. */
struct inference {
    const char *model;
    attn_dtype lean; /* the dtype of a lean model */
    char *id;        /* as JSON text, or NULL; owned */
    struct output_choice {
        const struct output_field *field;
        enum output_form form;
    } outputs[MAX_CALL_OUTPUTS]; /* in the order of the reply, with the omitted last */
};

/* A decoded request. Its tensors point into the body, or into `owned`. */
struct call {
    struct request request;
    enum call_kind kind;
    enum encoding encoding;
    int base64;               /* a JSON reply carries base64 instead of numbers */
    bool return_html;         /* a diagnosis in JSON carries its page too */
    struct options misplaced; /* what the file's other metadata would set, were it options */
    struct inference v2;
    void *owned[MAX_CALL_TENSORS];
    int owned_count;
};

void call_init(struct call *call, enum call_kind kind);
void call_free(struct call *call);

/* NULL, with an error that lists the valid names, if the call takes no such tensor. */
const struct tensor_field *call_find_tensor(const struct call *call, const char *name,
                                            attn_error *error);

static inline attn_tensor *call_tensor(struct call *call, const struct tensor_field *field)
{
    return request_tensor(&call->request, field);
}

/* The library's options and then the reply's, with their offsets in struct call; NULL past the
 * last. */
const struct option_field *call_option(size_t index);

/* Notes a member of a file's metadata, other than `options`. Once all options are read, the check
 * fails if such a member says what no option does, since it was probably meant as one. */
void call_note_metadata(struct call *call, const char *name, const json_t *value);
attn_status call_check_metadata(const struct call *call, attn_error *error);

bool call_returns(const struct call *call, const struct output_field *field);

/* Sets an option from its text in a query string, where it may have none. */
attn_status call_set_option(struct call *call, const char *name, const char *text,
                            attn_error *error);

/* Sets one for each member of a JSON object, which errors call `what`. A null leaves the default.
 */
attn_status call_set_options(struct call *call, json_t *options, const char *what,
                             attn_error *error);

#endif
