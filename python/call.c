/* Any of the service's operations, with the body and the reply that it has over HTTP. */
#include "binding.h"

/* Takes the verb, the name, the cache and the sequence or None, the body, a tuple of the arguments'
 * names and texts, and the flag of session_begin. */
PyObject *engine_call(PyObject *self, PyObject *given)
{
    static const char *const verbs[VERBS] = {
        [VERB_GET] = "get", [VERB_PUT] = "put", [VERB_DELETE] = "delete", [VERB_RUN] = "run"};
    struct argument arguments[MAX_ARGUMENTS];
    struct message message = {.arguments = arguments};
    const char *verb_name, *name;
    PyObject *pairs, *flag;
    if (!PyArg_ParseTuple(given, "sszzy#O!O", &verb_name, &name, &message.cache, &message.sequence,
                          &message.body.data, &message.body.size, &PyTuple_Type, &pairs, &flag))
        return NULL;
    if (PyTuple_GET_SIZE(pairs) > MAX_ARGUMENTS)
        return PyErr_Format(PyExc_ValueError, "there are more than %d options", MAX_ARGUMENTS);
    for (int i = 0; i < PyTuple_GET_SIZE(pairs); i = ++message.argument_count)
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(pairs, i), "ss", &arguments[i].name,
                              &arguments[i].text))
            return NULL;
    enum verb verb = 0;
    while (verb < VERBS && strcmp(verbs[verb], verb_name) != 0)
        verb++;
    enum scope scope = !message.cache ? ON_SERVICE : message.sequence ? ON_SEQUENCE : ON_CACHE;
    const struct operation *operation = operation_find(scope, verb, name);
    if (!operation)
        return PyErr_Format(PyExc_ValueError, "there is no operation '%s %s'", verb_name, name);

    struct session session;
    struct invocation *invocation = &session.invocation;
    if (!session_begin(&session, self, message.cache || !operation->call, flag))
        return NULL;
    session_leave(&session);
    message.framing = framing_detect(message.body);
    attn_status status = framing_refuse_foreign(message.body, &session.error);
    if (session_finish(&session, status ? status : operation_run(invocation, operation, message)) !=
        ATTN_OK)
        return session_end(&session, NULL);
    struct bytes reply = invocation->reply.body;
    return session_end(&session, PyBytes_FromStringAndSize(reply.data, (Py_ssize_t)reply.size));
}
