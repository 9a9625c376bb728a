/* The tables of a call's tensors, options and outputs. Every encoding goes through them. */
#ifndef PROTO_FIELDS_H
#define PROTO_FIELDS_H

#include "core/base/base.h"

#include <jansson.h>

enum encoding { ENCODING_JSON, ENCODING_SAFETENSORS, ENCODING_V2 };

/* The kinds of call, as bits: a field belongs to some of them. */
enum call_kind { CALL_ATTENTION = 1, CALL_CACHED = 2, CALL_DIAGNOSIS = 4 };

enum { MAX_CALL_TENSORS = 16, MAX_CALL_OUTPUTS = 3 };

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
    enum call_kind kind;
    enum encoding encoding;
    attn_request request;
    int base64; /* a JSON reply carries base64 instead of numbers */
    struct inference v2;
    void *owned[MAX_CALL_TENSORS];
    int owned_count;
};

void call_init(struct call *call, enum call_kind kind);
void call_free(struct call *call);

struct tensor_field {
    const char *name;
    size_t offset;   /* of its attn_tensor in struct call */
    attn_dtype bare; /* what JSON numbers without a dtype are */
    unsigned kinds;
    int rank;     /* in full */
    bool operand; /* q, k or v */
};

struct output_field {
    const char *name;
    size_t offset;    /* of its attn_tensor in attn_outputs */
    attn_dtype dtype; /* if that is fixed */
    int rank;
    const char *option; /* the flag that asks for it, if one must */
};

enum option_type { OPTION_FLAG, OPTION_INTEGER, OPTION_NUMBER, OPTION_CHOICE };

struct choice {
    const char *name;
    int value;
};

struct option_field {
    const char *name;
    size_t offset; /* in struct call, of a bool, an int64_t, a double or an enum */
    enum option_type type;
    unsigned kinds;
    const struct choice *choices;
};

/* Each ends with an entry whose name is NULL. */
extern const struct tensor_field tensor_fields[];
extern const struct output_field output_fields[];
extern const struct option_field option_fields[];

/* NULL, with an error that lists the valid names, if the call takes no such tensor. */
const struct tensor_field *call_find_tensor(const struct call *call, const char *name,
                                            attn_error *error);

static inline attn_tensor *call_tensor(struct call *call, const struct tensor_field *field)
{
    return (attn_tensor *)((char *)call + field->offset);
}

static inline attn_tensor *output_tensor(const attn_outputs *outputs,
                                         const struct output_field *field)
{
    return (attn_tensor *)((char *)outputs + field->offset);
}

bool call_returns(const struct call *call, const struct output_field *field);

/* Sets an option from its text in a query string, where it may have none. */
attn_status call_set_option(struct call *call, const char *name, const char *text,
                            attn_error *error);

/* Sets one for each member of a JSON object, which errors call `what`. A null leaves the default.
 */
attn_status call_set_options(struct call *call, json_t *options, const char *what,
                             attn_error *error);

#endif
