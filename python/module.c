/* The module, and its one type. */
#include "binding.h"

#include <locale.h>

static attn_status open_service(struct engine_object *self, const char *const settings[],
                                const struct storage_settings *storage, attn_error *error)
{
    attn_engine *engine;
    TRY(attn_engine_open(settings, &engine, error));
    self->opened_at = self->threads_at = process_forks;
    self->open = true;
    process_add(self);
    return service_open(&self->service, engine, (struct service_limits){0}, storage, error);
}

/* Takes threads, cache_memory and backend, as the texts of attn_engine_open; then the data
 * directory, as bytes that are empty for none, and its limit. */
static PyObject *engine_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords))
{
    const char *settings[] = {"threads", NULL, "cache_memory", NULL, "backend", NULL, NULL};
    const char *folder;
    long long limit;
    if (!PyArg_ParseTuple(arguments, "sssyL", &settings[1], &settings[3], &settings[5], &folder,
                          &limit) ||
        !process_enter())
        return NULL;
    struct storage_settings storage = {.folder = *folder ? folder : NULL, .limit = limit};
    PyObject *self = type->tp_alloc(type, 0);
    attn_error error;
    if (self && open_service((struct engine_object *)self, settings, &storage, &error) != ATTN_OK) {
        Py_CLEAR(self);
        raise_error(&error);
    }
    process_leave();
    const attn_engine *engine = self ? ((struct engine_object *)self)->service.engine : NULL;
    for (int i = 0; self && attn_engine_notice(engine, i); i++)
        if (PyErr_WarnFormat(PyExc_RuntimeWarning, 3, "attnd: %s", attn_engine_notice(engine, i)))
            Py_CLEAR(self);
    return self;
}

/* A child leaves the memory of its parent's data directory alone: a thread that it lacks may have
 * been changing it. Nor can it wait for the pool's threads, unless it has started its own. */
static void engine_free(PyObject *object)
{
    struct engine_object *self = (struct engine_object *)object;
    attn_engine *engine = self->service.engine;
    if (engine)
        process_remove(self);
    if (engine && !self->open &&
        (self->threads_at == process_forks ||
         attn_engine_revive(engine, &(attn_error){0}) == ATTN_OK))
        attn_engine_destroy(engine);
    Py_TYPE(object)->tp_free(object);
}

/* Cancels the calls on caches, saves the caches and lets go of the data directory. */
static PyObject *engine_close(PyObject *object, PyObject *Py_UNUSED(arguments))
{
    struct engine_object *self = (struct engine_object *)object;
    struct session session;
    if (!session_begin(&session, object, false, Py_None))
        return NULL;
    if (process_is_nested())
        return session_end(&session, PyErr_Format(PyExc_RuntimeError,
                                                  "an Engine cannot be closed from within a call"));
    while (self->closing)
        process_wait();
    attn_status status = ATTN_OK;
    if (engine_has_caches(self)) {
        self->open = false;
        for (self->closing = true; self->cache_calls;)
            process_wait();
        session_leave(&session);
        status = session_finish(&session, service_close(&self->service, &session.error));
        self->closing = false;
    }
    return session_end(&session, status == ATTN_OK ? Py_NewRef(Py_None) : NULL);
}

static PyObject *engine_info(PyObject *object, PyObject *Py_UNUSED(arguments))
{
    json_t *info = report_engine(((struct engine_object *)object)->service.engine, json_object());
    char text[4096] = "";
    size_t size = json_dumpb(info, text, sizeof text - 1, REPORT_FORMAT);
    json_decref(info);
    return size ? PyBytes_FromString(text) : PyErr_NoMemory();
}

static PyObject *engine_counters(PyObject *object, PyObject *Py_UNUSED(arguments))
{
    const struct engine_object *self = (struct engine_object *)object;
    attn_engine_info info = attn_engine_describe(self->service.engine);
    return Py_BuildValue("{sd sL sL sL}", "flops_total", self->flops, "tokens_total",
                         (long long)self->tokens, "cache_bytes", (long long)info.cache_bytes,
                         "cache_limit_bytes", (long long)info.cache_memory);
}

/* The metrics that `attend` gave, as JSON. Most callers never look, so they are written late. */
static PyObject *report(PyObject *Py_UNUSED(module), PyObject *measured)
{
    struct metrics metrics;
    struct metrics_text out;
    if (!PyBytes_Check(measured) || PyBytes_GET_SIZE(measured) != sizeof metrics)
        return PyErr_Format(PyExc_TypeError, "report takes what attend gives");
    memcpy(&metrics, PyBytes_AS_STRING(measured), sizeof metrics);
    /* The host's locale may have a decimal comma. This sets it aside for this thread alone. */
    locale_t hosts = uselocale(newlocale(LC_ALL_MASK, "C", NULL));
    report_metrics(&out, &metrics, 0);
    freelocale(uselocale(hosts));
    return PyUnicode_FromString(out.text);
}

static PyMethodDef engine_methods[] = {
    {"attend", (PyCFunction)(void (*)(void))engine_attend, METH_FASTCALL, NULL},
    {"sdpa", (PyCFunction)(void (*)(void))engine_sdpa, METH_FASTCALL, NULL},
    {"attend_pages", (PyCFunction)(void (*)(void))engine_attend_pages, METH_FASTCALL, NULL},
    {"call", engine_call, METH_VARARGS, NULL},
    {"close", engine_close, METH_NOARGS, NULL},
    {"info", engine_info, METH_NOARGS, NULL},
    {"counters", engine_counters, METH_NOARGS, NULL},
    {0},
};

static PyTypeObject engine_type = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0) // the macro ends with a comma
                   .tp_name = "_attnd.Engine",
    .tp_basicsize = sizeof(struct engine_object),
    .tp_new = engine_new,
    .tp_dealloc = engine_free,
    .tp_methods = engine_methods,
};

PyMODINIT_FUNC PyInit__attnd(void); // NOLINT(bugprone-reserved-identifier)

PyMODINIT_FUNC PyInit__attnd(void) // NOLINT(bugprone-reserved-identifier)
{
    static PyMethodDef functions[] = {
        {"report", report, METH_O, NULL}, {"prepare", module_prepare, METH_VARARGS, NULL}, {0}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_attnd", .m_size = -1,
                                     .m_methods = functions};
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddType(module, &engine_type) != 0 || !process_watch(module)))
        Py_CLEAR(module);
    return module;
}
