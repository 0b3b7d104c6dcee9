#include "logits_file.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base.h"

enum { HEADER_BYTES = 128, PREAMBLE_BYTES = 10 };
#define MAGIC "\x93NUMPY"

struct LogitsFile {
    FILE *stream;
    const char *path;
    char *partial;
    int vocab;
    long rows;
};

static void require(const LogitsFile *file, bool succeeded) {
    if (!succeeded) reject("cannot write the logits to %s: %s", file->path, strerror(errno));
}

/* Of fixed size, so that it can be written again once the rows are counted. */
static void write_header(const LogitsFile *file) {
    char fields[HEADER_BYTES];
    snprintf(fields, sizeof fields, "{'descr': '<f4', 'fortran_order': False, 'shape': (%ld, %d)}",
             file->rows, file->vocab);
    int length = HEADER_BYTES - PREAMBLE_BYTES;
    require(file, !fseek(file->stream, 0, SEEK_SET));
    require(file, fprintf(file->stream, MAGIC "%c%c%c%c%-*s\n", 1, 0, length, 0, length - 1,
                          fields) == HEADER_BYTES);
}

/* Only an earlier run's logits, or an empty file. */
static bool may_replace(const char *path) {
    char head[sizeof MAGIC] = "";
    FILE *stream = fopen(path, "rb");
    if (!stream) return errno == ENOENT;
    size_t length = fread(head, 1, sizeof head - 1, stream);
    fclose(stream);
    return !length || !strcmp(head, MAGIC);
}

LogitsFile *logits_open(const char *path, int vocab) {
    if (!path) return NULL;
    struct stat status;
    if (!stat(path, &status) && !S_ISREG(status.st_mode))
        reject("--logits %s is not a regular file, and would be replaced by one", path);
    if (!may_replace(path))
        reject_with("name another file, or remove it", "--logits %s exists and is not a .npy file",
                    path);
    LogitsFile *file = NEW(LogitsFile, 1);
    size_t size = strlen(path) + 32;
    *file = (LogitsFile){.path = path, .partial = NEW(char, size), .vocab = vocab};
    snprintf(file->partial, size, "%s.%d.partial", path, (int)getpid());
    require(file, (file->stream = fopen(file->partial, "wbx")));
    delete_on_failure(file->partial);
    write_header(file);
    return file;
}

void logits_append(LogitsFile *file, const float *rows, int count) {
    if (!file) return;
    size_t row_size = (size_t)file->vocab * sizeof *rows;
    require(file, fwrite(rows, row_size, (size_t)count, file->stream) == (size_t)count);
    file->rows += count;
}

void logits_close(LogitsFile *file) {
    if (!file) return;
    write_header(file);
    require(file, !fclose(file->stream) && !rename(file->partial, file->path));
    delete_on_failure(NULL);
    free(file->partial);
    free(file);
}
