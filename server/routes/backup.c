/* GET /v1/backup */
#include "storage/folder/backup.h"
#include "routes.h"

static ssize_t read_backup(void *backup, char *buffer, size_t size)
{
    return backup_read(backup, buffer, size);
}

static void close_backup(void *backup)
{
    backup_close(backup);
}

attn_status serve_backup(struct exchange *exchange)
{
    struct storage *storage = exchange->server->service.registry.storage;
    struct backup *backup;
    if (!storage)
        return attn_fail(&exchange->error, ATTN_CONFLICT, NULL,
                         "the caches are only in memory; to back them up, start the server with "
                         "--data-dir");
    invocation_start_clock(&exchange->invocation, 0);
    attn_status status = backup_open(storage_folder(storage), &backup,
                                     &exchange->invocation.control, &exchange->error);
    if (status != ATTN_OK) {
        backup_close(backup);
        return status;
    }
    exchange->stream = (struct reply_stream){read_backup, close_backup, backup};
    exchange->invocation.reply.body = (struct bytes){NULL, (size_t)backup_bytes(backup)};
    exchange->invocation.reply.media_type = "application/x-tar";
    return ATTN_OK;
}
