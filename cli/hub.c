#include "cli/hub.h"

#include <dirent.h>
#include <errno.h>
#include <fts.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/download.h"
#include "cli/http.h"
#include "cli/hub_choice.h"
#include "common/files.h"
#include "common/text_file.h"
#include "engine/model/model.h"

#define NAME_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_."

enum { SMALL_FILE_LIMIT = 4096, SHA1_LETTERS = 40, SHA256_LETTERS = 64 };

typedef struct {
    const char *repository, *wanted; // the second may be NULL
    const char *endpoint, *token;
    const char *folder; // the repository's, in the cache
    const char *commit;
    HubFiles files;
    Owned owned;
} Hub;

static const char *variable(const char *name, const char *otherwise) {
    const char *value = getenv(name);
    return value && *value ? value : otherwise;
}

// The first word of a small file, or NULL.
static const char *read_word(Hub *hub, const char *folder, const char *name) {
    Buffer text = {0};
    Error ignored;
    if (!text_file_read(owned_add(&hub->owned, string_format("%s/%s", folder, name)), SMALL_FILE_LIMIT, &text,
                        &ignored))
        return NULL;
    char *rest = NULL;
    return strtok_r(owned_add(&hub->owned, buffer_take(&text)), " \t\n", &rest);
}

static bool is_digest(const char *text) {
    size_t length = strspn(text, "0123456789abcdef");
    return !text[length] && (length == SHA1_LETTERS || length == SHA256_LETTERS);
}

static bool is_repository(const char *name) {
    const char *slash = name + strspn(name, NAME_LETTERS);
    return slash > name && *slash == '/' && slash[1] && !slash[1 + strspn(slash + 1, NAME_LETTERS)] &&
           !strstr(name, "..");
}

static bool hub_open(Hub *hub, const char *name, Error *error) {
    char *rest = owned_add(&hub->owned, string_copy(name));
    hub->repository = strsep(&rest, ":");
    hub->wanted = rest && *rest ? rest : NULL;
    int owner_length = (int)strspn(hub->repository, NAME_LETTERS);
    const char *slash = hub->repository + owner_length;
    if (!is_repository(hub->repository))
        return error_set(error, ERROR_INVALID, "expected hf:OWNER/REPO or hf:OWNER/REPO:FILE");

    char *endpoint = owned_add(&hub->owned, string_copy(variable("HF_ENDPOINT", "https://huggingface.co")));
    if (endpoint[strlen(endpoint) - 1] == '/')
        endpoint[strlen(endpoint) - 1] = '\0';
    hub->endpoint = endpoint;
    const char *home = variable("HF_HOME", owned_add(&hub->owned, files_cache_path("huggingface")));
    const char *cache = variable("HF_HUB_CACHE", owned_add(&hub->owned, string_format("%s/hub", home)));
    hub->folder =
        owned_add(&hub->owned, string_format("%s/models--%.*s--%s", cache, owner_length, hub->repository, slash + 1));
    hub->token = variable("HF_TOKEN", read_word(hub, home, "token"));
    return true;
}

static void hub_close(Hub *hub) {
    owned_free(&hub->owned);
    array_free(&hub->files);
}

static char *snapshot_path(const Hub *hub, const char *path) {
    return string_format("%s/snapshots/%s%s%s", hub->folder, hub->commit, *path ? "/" : "", path);
}

static char *find_in_snapshot(Hub *hub, const char *commit) {
    hub->commit = commit;
    char *roots[] = {owned_add(&hub->owned, snapshot_path(hub, "")), NULL};
    FTS *walk = fts_open(roots, FTS_LOGICAL, NULL);
    if (!walk)
        return NULL;
    for (FTSENT *entry; (entry = fts_read(walk));)
        if (entry->fts_info == FTS_F && entry->fts_level > 0)
            array_push(&hub->files,
                       (HubFile){.path = owned_add(&hub->owned, string_copy(entry->fts_path + strlen(roots[0]) + 1))});
    fts_close(walk);
    Error ignored;
    const char *path = hub_choose(&hub->files, hub->wanted, &ignored);
    if (path && !*path && !hub_has_whole_folder(&hub->files))
        path = NULL;
    hub->files.count = 0;
    return path ? snapshot_path(hub, path) : NULL;
}

static int64_t modified_ns(const struct stat *status) {
    return (int64_t)status->st_mtim.tv_sec * 1000000000 + status->st_mtim.tv_nsec;
}

// Fetching another file of the repository may have moved `main` on since this one came, so older snapshots count too.
static char *find_in_cache(Hub *hub) {
    const char *main_commit = read_word(hub, hub->folder, "refs/main");
    char *found = main_commit ? find_in_snapshot(hub, main_commit) : NULL;
    DIR *snapshots =
        main_commit && !found ? opendir(owned_add(&hub->owned, string_format("%s/snapshots", hub->folder))) : NULL;
    if (!snapshots)
        return found;
    int64_t newest_ns = INT64_MIN;
    for (struct dirent *entry; (entry = readdir(snapshots));) {
        char *path = is_digest(entry->d_name) ? find_in_snapshot(hub, entry->d_name) : NULL;
        struct stat link;
        if (path && lstat(path, &link) == 0 && modified_ns(&link) > newest_ns) {
            newest_ns = modified_ns(&link);
            found = path;
        }
        owned_add(&hub->owned, path);
    }
    closedir(snapshots);
    return found ? string_copy(found) : NULL;
}

static json_object *ask(Hub *hub, const char *what, const char *query, Error *error) {
    char *url =
        owned_add(&hub->owned, string_format("%s/api/models/%s/%s%s", hub->endpoint, hub->repository, what, query));
    json_object *answer = http_json(&(HttpRequest){.url = url, .bearer = hub->token}, error);
    if (!answer && (error->status == ERROR_INVALID || error->status == ERROR_NOT_FOUND))
        error_set(error, error->status, "%s (check the name; a private or gated model needs HF_TOKEN)", error->message);
    return answer;
}

// What the server says becomes paths on this machine, so it must not lead out of the cache.
static bool add_listed_file(Hub *hub, json_object *entry, Error *error) {
    const char *path = json_text_at(entry, "/path");
    const char *digest = json_text_at(entry, json_at(entry, "/lfs") ? "/lfs/oid" : "/oid");
    int64_t size = json_object_get_int64(json_at(entry, "/size"));
    const char *framed = owned_add(&hub->owned, string_format("/%s/", path));
    if (strstr(framed, "/../") || strstr(framed, "/./") || strstr(framed, "//") || !is_digest(digest) || size < 0)
        return error_set(error, ERROR_CORRUPT, "the hub lists %s with a bad path, size or checksum", path);
    array_push(&hub->files,
               (HubFile){owned_add(&hub->owned, string_copy(path)), owned_add(&hub->owned, string_copy(digest)), size});
    return true;
}

static bool list_remote(Hub *hub, Error *error) {
    json_object *revision = ask(hub, "revision/main", "", error);
    if (!revision)
        return false;
    hub->commit = owned_add(&hub->owned, string_copy(json_text_at(revision, "/sha")));
    json_object_put(revision);
    if (!is_digest(hub->commit))
        return error_set(error, ERROR_CORRUPT, "%s named no commit; is HF_ENDPOINT a model hub?", hub->endpoint);
    json_object *tree =
        ask(hub, owned_add(&hub->owned, string_format("tree/%s", hub->commit)), "?recursive=true", error);
    bool ok = tree != NULL;
    for (size_t i = 0; ok && i < json_item_count(tree); i++)
        if (strcmp(json_text_at(json_item(tree, i), "/type"), "file") == 0)
            ok = add_listed_file(hub, json_item(tree, i), error);
    json_object_put(tree);
    return ok;
}

static bool make_parent(Hub *hub, const char *path, Error *error) {
    return files_make_folders(owned_add(&hub->owned, string_format("%.*s", (int)(strrchr(path, '/') - path), path)),
                              0755, error);
}

static bool fetch_blob(Hub *hub, const HubFile *file, Error *error) {
    Buffer url = {0};
    buffer_printf(&url, "%s/%s/resolve/%s/", hub->endpoint, hub->repository, hub->commit);
    for (const char *letter = file->path; *letter; letter++)
        buffer_printf(&url, strchr(NAME_LETTERS "/", *letter) ? "%c" : "%%%02X", (unsigned char)*letter);
    Download download = {owned_add(&hub->owned, buffer_take(&url)), hub->token, file->path, file->size, file->digest};
    const char *blob = owned_add(&hub->owned, string_format("%s/blobs/%s", hub->folder, file->digest));
    return make_parent(hub, blob, error) && download_file(&download, blob, error);
}

static bool link_blob(Hub *hub, const HubFile *file, Error *error) {
    Buffer target = {0};
    for (const char *slash = file->path; (slash = strchr(slash, '/')); slash++)
        buffer_append_string(&target, "../");
    buffer_printf(&target, "../../blobs/%s", file->digest);
    const char *blob = owned_add(&hub->owned, buffer_take(&target)),
               *link = owned_add(&hub->owned, snapshot_path(hub, file->path));
    return make_parent(hub, link, error) &&
           (symlink(blob, link) == 0 || errno == EEXIST ||
            error_set(error, ERROR_SYSTEM, "cannot create the link %s: %s", link, strerror(errno)));
}

static bool for_chosen(Hub *hub, bool (*action)(Hub *, const HubFile *, Error *), Error *error) {
    for (size_t i = 0; i < hub->files.count; i++)
        if (hub->files.items[i].chosen && !action(hub, &hub->files.items[i], error))
            return false;
    return true;
}

static bool check_config(Hub *hub, const HubFile *file, Error *error) {
    return strcmp(file->path, "config.json") != 0 ||
           (fetch_blob(hub, file, error) &&
            model_check_config(owned_add(&hub->owned, string_format("%s/blobs", hub->folder)), file->digest, error));
}

// The links come after all the downloads, so that the cache never shows half a model.
static char *fetch(Hub *hub, bool must_run, Error *error) {
    const char *path = list_remote(hub, error) ? hub_choose(&hub->files, hub->wanted, error) : NULL;
    const char *reference = owned_add(&hub->owned, string_format("%s/refs/main", hub->folder));
    bool ok = path && (!must_run || for_chosen(hub, check_config, error)) && for_chosen(hub, fetch_blob, error) &&
              for_chosen(hub, link_blob, error) && make_parent(hub, reference, error) &&
              files_replace(reference, hub->commit, strlen(hub->commit), 0644, error);
    return ok ? snapshot_path(hub, path) : NULL;
}

// Other programs take a repository's bare name, or its address.
static bool check_is_path(const char *name, Error *error) {
    bool is_remote = strstr(name, "://") || (is_repository(name) && *name != '.' && !strstr(name, ".gguf"));
    return !is_remote || access(name, F_OK) == 0 ||
           error_set(error, ERROR_NOT_FOUND,
                     "there is no file or folder %s; a model on Hugging Face is named hf:OWNER/REPO[:FILE]", name);
}

char *hub_resolve(const char *name, bool update, Error *error) {
    if (strstr(name, HUB_PREFIX) != name)
        return check_is_path(name, error) ? string_copy(name) : NULL;
    Hub hub = {0};
    char *path = NULL;
    if (hub_open(&hub, name + strlen(HUB_PREFIX), error)) {
        path = update ? NULL : find_in_cache(&hub);
        path = path ? path : fetch(&hub, !update, error);
    }
    hub_close(&hub);
    if (!path)
        error_wrap(error, "%s", name);
    return path;
}
