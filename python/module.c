/* The module, and its one type. */
#include "binding.h"

#include "proto/report.h"

PyObject *json_to_bytes(json_t *value)
{
    char *text = json_dumps(value, REPORT_FORMAT);
    PyObject *bytes = text ? PyBytes_FromString(text) : NULL;
    json_decref(value);
    free(text);
    return bytes;
}

/* Takes the settings of attn_engine_open as texts: threads, cache_memory and backend. */
static PyObject *engine_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords))
{
    const char *settings[] = {"threads", NULL, "cache_memory", NULL, "backend", NULL, NULL};
    if (!PyArg_ParseTuple(arguments, "sss", &settings[1], &settings[3], &settings[5]))
        return NULL;
    attn_engine *engine;
    attn_error error;
    if (attn_engine_open(settings, &engine, &error) != ATTN_OK) {
        raise_error(&error);
        return NULL;
    }
    struct engine_object *self = (struct engine_object *)type->tp_alloc(type, 0);
    if (!self) {
        attn_engine_destroy(engine);
        return NULL;
    }
    self->engine = engine;
    self->forks = session_forks();
    registry_open(&self->registry, engine, &(struct storage_settings){0}, &(attn_error){0});
    return &self->base;
}

static void engine_free(PyObject *object)
{
    struct engine_object *self = (struct engine_object *)object;
    registry_close(&self->registry, &(attn_error){0});
    /* A forked child cannot wait for threads that it does not have. */
    if (self->forks == session_forks() ||
        attn_engine_revive(self->engine, &(attn_error){0}) == ATTN_OK)
        attn_engine_destroy(self->engine);
    Py_TYPE(object)->tp_free(object);
}

static PyObject *engine_info(PyObject *object, PyObject *Py_UNUSED(arguments))
{
    const attn_engine *engine = ((struct engine_object *)object)->engine;
    json_t *limits = json_pack("{sI si si}", "cache_memory",
                               (json_int_t)attn_engine_describe(engine).cache_memory, "max_rank",
                               ATTN_MAX_RANK, "max_head_dim", ATTN_MAX_HEAD_DIM);
    PyObject *text = json_to_bytes(report_engine(engine, limits));
    return text ? text : PyErr_NoMemory();
}

static PyObject *engine_counters(PyObject *object, PyObject *Py_UNUSED(arguments))
{
    const struct engine_object *self = (struct engine_object *)object;
    attn_engine_info info = attn_engine_describe(self->engine);
    return Py_BuildValue("{sd sL sL sL}", "flops_total", self->flops, "tokens_total",
                         (long long)self->tokens, "cache_bytes", (long long)info.cache_bytes,
                         "cache_limit_bytes", (long long)info.cache_memory);
}

static PyObject *engine_notices(PyObject *object, PyObject *Py_UNUSED(arguments))
{
    const attn_engine *engine = ((struct engine_object *)object)->engine;
    int count = 0;
    while (attn_engine_notice(engine, count))
        count++;
    PyObject *notices = PyTuple_New(count);
    for (int i = 0; notices && i < count; i++)
        PyTuple_SET_ITEM(notices, i, PyUnicode_FromString(attn_engine_notice(engine, i)));
    return notices;
}

/* The metrics that `attend` gave, as JSON. Most callers never look, so they are written late. */
static PyObject *report(PyObject *Py_UNUSED(module), PyObject *measured)
{
    struct metrics metrics;
    struct metrics_text out;
    if (!PyBytes_Check(measured) || PyBytes_GET_SIZE(measured) != sizeof metrics)
        return PyErr_Format(PyExc_TypeError, "report takes what attend gives");
    memcpy(&metrics, PyBytes_AS_STRING(measured), sizeof metrics);
    report_metrics(&out, &metrics, 0);
    return PyUnicode_FromString(out.text);
}

static PyMethodDef engine_methods[] = {
    {"attend", (PyCFunction)(void (*)(void))engine_attend, METH_FASTCALL, NULL},
    {"sdpa", (PyCFunction)(void (*)(void))engine_sdpa, METH_FASTCALL, NULL},
    {"diagnose", engine_diagnose, METH_VARARGS, NULL},
    {"manage", engine_manage, METH_VARARGS, NULL},
    {"info", engine_info, METH_NOARGS, NULL},
    {"counters", engine_counters, METH_NOARGS, NULL},
    {"notices", engine_notices, METH_NOARGS, NULL},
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
    static PyMethodDef functions[] = {{"report", report, METH_O, NULL}, {0}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_attnd", .m_size = -1,
                                     .m_methods = functions};
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddType(module, &engine_type) != 0 || !session_watch_forks()))
        Py_CLEAR(module);
    return module;
}
