/* Writes rows of logits as a NumPy .npy file, which appears only once it is whole. */
#ifndef GPUREADY_LOGITS_FILE_H
#define GPUREADY_LOGITS_FILE_H

typedef struct LogitsFile LogitsFile;

/* A NULL path gives a NULL file, which the other two accept and ignore. */
LogitsFile *logits_open(const char *path, int vocab);
void logits_append(LogitsFile *file, const float *rows, int count);
void logits_close(LogitsFile *file);

#endif
