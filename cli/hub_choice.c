#include "cli/hub_choice.h"

#include <fnmatch.h>
#include <stdio.h>

#include "common/buffer.h"

#define PART_NUMBER "[0-9][0-9][0-9][0-9][0-9]"

static const char *const usual_quantisations[] = {"MXFP4_MOE", "Q4_K_M", "Q8_0"};
static const size_t split_suffix_length = sizeof "-00001-of-00002.gguf" - 1;

static bool matches(const char *pattern, const char *path) {
    return fnmatch(pattern, path, FNM_CASEFOLD) == 0;
}

static bool is_split(const char *path) {
    return matches("*-" PART_NUMBER "-of-" PART_NUMBER ".gguf", path);
}

// A file that -m could name.
static bool is_gguf_model(const char *path) {
    return matches("*.gguf", path) && !matches("*mmproj*", path) && !matches("*imatrix*", path) &&
           (!is_split(path) || matches("*-00001-of-*", path));
}

static size_t stem_length(const char *path) {
    return strlen(path) - (is_split(path) ? split_suffix_length : strlen(".gguf"));
}

// Of "X-Q4_K_M.gguf" and "X-UD-Q4_K_M.gguf", "Q4_K_M" means the shorter.
static HubFile *find_quantisation(HubFiles *files, const char *tag) {
    HubFile *best = NULL;
    for (size_t i = 0; i < files->count; i++) {
        HubFile *file = &files->items[i];
        if (!is_gguf_model(file->path) || stem_length(file->path) <= strlen(tag))
            continue;
        const char *end = file->path + stem_length(file->path) - strlen(tag);
        if (strchr("-./", end[-1]) && strncasecmp(end, tag, strlen(tag)) == 0 &&
            (!best || strlen(file->path) < strlen(best->path)))
            best = file;
    }
    return best;
}

static HubFile *find_file(HubFiles *files, const char *wanted) {
    HubFile *found = NULL;
    size_t model_count = 0;
    for (size_t i = 0; i < files->count; i++) {
        if (wanted && strcmp(files->items[i].path, wanted) == 0)
            return &files->items[i];
        if (is_gguf_model(files->items[i].path))
            found = model_count++ ? NULL : &files->items[i];
    }
    if (wanted)
        return find_quantisation(files, wanted);
    for (size_t i = 0; !found && i < COUNT_OF(usual_quantisations); i++)
        found = find_quantisation(files, usual_quantisations[i]);
    return found;
}

static const char *choose_parts(HubFiles *files, HubFile *named, Error *error) {
    named->chosen = true;
    if (!is_split(named->path))
        return named->path;
    size_t stem = stem_length(named->path);
    long expected = strtol(named->path + stem + strlen("-00001-of-"), NULL, 10), found = 0;
    const char *first = NULL;
    for (size_t i = 0; i < files->count; i++) {
        HubFile *file = &files->items[i];
        file->chosen =
            is_split(file->path) && stem_length(file->path) == stem && !strncmp(file->path, named->path, stem);
        found += file->chosen;
        if (file->chosen && is_gguf_model(file->path))
            first = file->path;
    }
    if (first && found == expected)
        return first;
    error_set(error, ERROR_NOT_FOUND, "it has %ld of the %ld parts of %s", found, expected, named->path);
    return NULL;
}

static bool choose_safetensors(HubFiles *files) {
    bool has_weights = false;
    for (size_t i = 0; i < files->count; i++) {
        const char *path = files->items[i].path;
        bool is_weights = matches("*.safetensors", path);
        files->items[i].chosen = !strchr(path, '/') && (is_weights || matches("*.json", path) ||
                                                        matches("*.jinja", path) || matches("merges.txt", path));
        has_weights |= is_weights && files->items[i].chosen;
    }
    return has_weights;
}

static long count_matches(const HubFiles *files, const char *pattern) {
    long count = 0;
    for (size_t i = 0; i < files->count; i++)
        count += matches(pattern, files->items[i].path);
    return count;
}

bool hub_has_whole_folder(const HubFiles *files) {
    static const char shard[] = "model*-" PART_NUMBER "-of-" PART_NUMBER ".safetensors";
    long expected = 0;
    for (size_t i = 0; i < files->count; i++)
        if (matches(shard, files->items[i].path))
            expected = strtol(strrchr(files->items[i].path, '-') + 1, NULL, 10);
    return count_matches(files, "config.json") && count_matches(files, "tokenizer.json") &&
           (count_matches(files, "model.safetensors") ||
            (count_matches(files, "model.safetensors.index.json") && count_matches(files, shard) >= expected));
}

const char *hub_choose(HubFiles *files, const char *wanted, Error *error) {
    HubFile *named = find_file(files, wanted);
    if (named)
        return choose_parts(files, named, error);
    Buffer models = {0};
    for (size_t i = 0; i < files->count; i++)
        if (is_gguf_model(files->items[i].path))
            buffer_printf(&models, "%s%s", models.size ? ", " : "; it has ", files->items[i].path);
    if (wanted)
        error_set(error, ERROR_NOT_FOUND, "no file there matches %s%s", wanted, buffer_string(&models));
    else if (models.size)
        error_set(error, ERROR_INVALID, "add :FILE to say which model%s", models.data);
    else if (choose_safetensors(files))
        return "";
    else
        error_set(error, ERROR_NOT_FOUND, "it has neither GGUF nor safetensors files");
    buffer_free(&models);
    return NULL;
}
