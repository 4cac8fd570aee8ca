#include "cli/logits_file.h"

#include "common/memory.h"
#include "common/units.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_DIMENSION = 1 << 24 };
static const char magic[8] = {'_', 'l', 'o', 'g', 'i', 't', 's', '_'};

typedef struct {
    char magic[sizeof magic];
    int32_t chunk_tokens, vocabulary_size, chunk_count;
} Header;

typedef struct {
    float scale, floor;
    uint16_t codes[]; // padded to an even number
} Record;

struct LogitsFile {
    char *path, *unfinished_path;
    int descriptor;
    int vocabulary_size;
    size_t token_bytes, record_bytes;
};

static void measure(LogitsFile *file, const Chunks *chunks) {
    file->vocabulary_size = chunks->vocabulary_size;
    file->token_bytes = (size_t)chunks->chunk_count * (size_t)chunks->chunk_tokens * sizeof(int32_t);
    file->record_bytes = sizeof(Record) + ((size_t)chunks->vocabulary_size + 1) / 2 * 2 * sizeof(uint16_t);
}

static size_t record_offset(const LogitsFile *file, size_t record) {
    return sizeof(Header) + file->token_bytes + record * file->record_bytes;
}

static bool transfer(const LogitsFile *file, bool writes, void *bytes, size_t size, size_t offset, Error *error) {
    for (size_t done = 0; done < size;) {
        ssize_t moved = writes ? pwrite(file->descriptor, (char *)bytes + done, size - done, (off_t)(offset + done))
                               : pread(file->descriptor, (char *)bytes + done, size - done, (off_t)(offset + done));
        if (moved <= 0)
            return error_set(error, ERROR_SYSTEM, "cannot %s %s: %s", writes ? "write" : "read", file->path,
                             moved < 0 ? strerror(errno) : "it is cut short");
        done += (size_t)moved;
    }
    return true;
}

static bool is_dimension(int32_t value, int least) {
    return value >= least && value <= MAX_DIMENSION;
}

static bool read_chunks(LogitsFile *file, Chunks *chunks, Error *error) {
    Header header = {0};
    struct stat status;
    if (file->descriptor < 0 || fstat(file->descriptor, &status) != 0)
        return error_set(error, ERROR_NOT_FOUND, "cannot open %s: %s", file->path, strerror(errno));
    if (!transfer(file, false, &header, sizeof header, 0, error))
        return false;
    if (memcmp(header.magic, magic, sizeof magic) != 0 || !is_dimension(header.chunk_tokens, 3) ||
        !is_dimension(header.vocabulary_size, 1) || !is_dimension(header.chunk_count, 1))
        return error_set(error, ERROR_INVALID, "%s is not from --save-logits or llama-perplexity", file->path);
    *chunks = (Chunks){header.chunk_tokens, header.vocabulary_size, header.chunk_count};
    measure(file, chunks);
    size_t size = (size_t)status.st_size, start = record_offset(file, 0);
    if (size < start ||
        (size - start) / file->record_bytes < (size_t)chunks->chunk_count * (size_t)chunk_scored_count(chunks))
        return error_set(error, ERROR_CORRUPT, "%s is cut short; save it again", file->path);
    chunks->tokens = memory_alloc(1, file->token_bytes);
    if (!transfer(file, false, chunks->tokens, file->token_bytes, sizeof header, error))
        return false;
    for (size_t i = 0; i < file->token_bytes / sizeof(int32_t); i++)
        if (chunks->tokens[i] < 0 || chunks->tokens[i] >= chunks->vocabulary_size)
            return error_set(error, ERROR_CORRUPT, "%s has a token outside its vocabulary", file->path);
    return true;
}

static LogitsFile *or_closed(LogitsFile *file, bool is_good) {
    if (!is_good)
        logits_file_close(file);
    return is_good ? file : NULL;
}

LogitsFile *logits_file_open(const char *path, Chunks *chunks, Error *error) {
    LogitsFile *file = memory_zeroed(1, sizeof *file);
    file->path = string_copy(path);
    file->descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    return or_closed(file, read_chunks(file, chunks, error));
}

// The room is taken first, so that a full disk shows before hours of work.
static bool write_chunks(LogitsFile *file, const Chunks *chunks, Error *error) {
    size_t size = record_offset(file, (size_t)chunks->chunk_count * (size_t)chunk_scored_count(chunks));
    int failure = file->descriptor < 0 ? errno : posix_fallocate(file->descriptor, 0, (off_t)size);
    if (failure)
        return error_set(error, ERROR_SYSTEM, "cannot write %s to %s: %s", units_size(size).text, file->path,
                         strerror(failure));
    Header header = {{0}, chunks->chunk_tokens, chunks->vocabulary_size, chunks->chunk_count};
    memcpy(header.magic, magic, sizeof magic);
    return transfer(file, true, &header, sizeof header, 0, error) &&
           transfer(file, true, chunks->tokens, file->token_bytes, sizeof header, error);
}

LogitsFile *logits_file_create(const char *path, const Chunks *chunks, Error *error) {
    LogitsFile *file = memory_zeroed(1, sizeof *file);
    file->path = string_copy(path);
    file->unfinished_path = string_format("%s.unfinished", path);
    measure(file, chunks);
    file->descriptor = open(file->unfinished_path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    return or_closed(file, write_chunks(file, chunks, error));
}

bool logits_file_finish(LogitsFile *file, Error *error) {
    return (fsync(file->descriptor) == 0 && rename(file->unfinished_path, file->path) == 0) ||
           error_set(error, ERROR_SYSTEM, "cannot write %s: %s", file->path, strerror(errno));
}

void logits_file_close(LogitsFile *file) {
    if (!file)
        return;
    if (file->descriptor >= 0)
        close(file->descriptor);
    if (file->unfinished_path)
        unlink(file->unfinished_path);
    free(file->path);
    free(file->unfinished_path);
    free(file);
}

bool logits_file_read(const LogitsFile *file, size_t index, float *logprobs, Error *error) {
    Record *record = memory_zeroed(1, file->record_bytes);
    bool is_read = transfer(file, false, record, file->record_bytes, record_offset(file, index), error);
    for (int i = 0; i < file->vocabulary_size; i++)
        logprobs[i] = record->codes[i] || record->scale == 0 ? record->floor + record->scale * (float)record->codes[i]
                                                             : -INFINITY;
    free(record);
    return is_read;
}

bool logits_file_write(const LogitsFile *file, size_t index, const float *logprobs, Error *error) {
    float best = -INFINITY, worst = 0;
    for (int i = 0; i < file->vocabulary_size; i++) {
        best = logprobs[i] > best ? logprobs[i] : best;
        worst = logprobs[i] < worst ? logprobs[i] : worst;
    }
    Record *record = memory_zeroed(1, file->record_bytes);
    record->floor = fmaxf(worst, best - LOGITS_RANGE);
    record->scale = (best - record->floor) / UINT16_MAX;
    for (int i = 0; i < file->vocabulary_size; i++)
        if (logprobs[i] > record->floor)
            record->codes[i] = (uint16_t)fminf((logprobs[i] - record->floor) / record->scale + 0.5f, UINT16_MAX);
    bool is_written = transfer(file, true, record, file->record_bytes, record_offset(file, index), error);
    free(record);
    return is_written;
}
