/* The JSON part of a v2 inference reply, and errors. */
#include "v2.h"

#include "json_tensor.h"
#include "reply.h"
#include "report.h"
#include "values.h"

#include <string.h>

/* Triton's C++ client fails on an output that has parameters but no binary_data_size. */
static char *write_output(char *text, const struct named_tensor *named, enum output_form form,
                          struct control *control)
{
    const attn_tensor *tensor = &named->tensor;
    text += sprintf(text, "{\"name\":\"%s\",\"datatype\":\"%s\",", named->name,
                    v2_datatype(tensor->dtype));
    if (form == FORM_TEXT)
        return stpcpy(json_data_write(text, tensor, false, control), "}");
    text = write_shape(text, tensor);
    return text +
           sprintf(text, ",\"parameters\":{\"binary_data_size\":%zu}}", attn_tensor_bytes(tensor));
}

char *v2_write_reply(char *text, const struct reply *reply, const char *metrics)
{
    const struct call *call = reply->call;
    text += sprintf(text, "{\"model_name\":\"%s\",\"model_version\":\"" V2_MODEL_VERSION "\",",
                    call->v2.model);
    if (call->v2.id)
        text = stpcpy(stpcpy(stpcpy(text, "\"id\":"), call->v2.id), ",");

    /* Parameters are scalars, so the metrics go in a string. */
    text = write_quoted(stpcpy(text, "\"parameters\":{\"metrics\":"), metrics);
    text = stpcpy(text, "},\"outputs\":[");
    for (int i = 0; i < reply->count && reply->forms[i] != FORM_OMITTED; i++)
        text = write_output(stpcpy(text, i ? "," : ""), &reply->tensors[i], reply->forms[i],
                            reply->control);
    return stpcpy(text, "]}");
}

json_t *v2_error(const attn_error *error)
{
    return json_pack("{so}", "error", json_client_text(error->message));
}
