// What the libFuzzer targets of engine/model share.
#pragma once

#include "common/files.h"
#include "engine/model/survey.h"
#include "engine/text/tokenizer.h"

#include <assert.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

// Zeros follow a header, so that an input of a few kilobytes can be a whole model, whose tensors overlap.
enum { WEIGHT_BYTES = 1 << 20 };

static char folder[] = "/tmp/baton-fuzz-XXXXXX";

static void remove_folder(void) {
    files_remove_tree(folder);
}

int LLVMFuzzerInitialize(int *count, char ***arguments) {
    (void)count, (void)arguments;
    return !mkdtemp(folder) || atexit(remove_folder);
}

// Returns its path, which lasts until the next call.
static const char *write_file(const char *name, const void *bytes, size_t size, size_t zeros) {
    static char path[128];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    int file = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    if (write(file, bytes, size) != (ssize_t)size || ftruncate(file, (off_t)(size + zeros)) != 0 || close(file) != 0)
        abort();
    return path;
}

static void open_and_read(const char *path, FolderWeights weights) {
    Error error = {0};
    Model *model = model_open_as(path, weights, &error);
    assert(model || (error.status != ERROR_NONE && *error.message));
    if (!model)
        return;
    model_survey(model, false);
    tokenizer_close(tokenizer_open(&model->vocabulary, &error));
    model_close(model);
}
