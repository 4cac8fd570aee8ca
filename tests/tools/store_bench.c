// Times the state tier without a model, on Gaussian bytes of the 35B's sizes. docs/cache.md has the results.
//
//     store_bench resume URL TOKENS [KEY_FILE]   puts a checkpoint to a running store, and fetches it. Run again,
//                                                it finds it there, and so times a new process's first fetch
//     store_bench lookup DIR COUNT               fills a directory with small checkpoints, and looks them up
//     store_bench codec
#include "common/clock.h"
#include "statestore/codec.h"
#include "statestore/store.h"
#include "statestore/tables/checkpoints.h"
#include "statestore/tables/pieces.h"

#include <math.h>
#include <stdio.h>
#include <sys/resource.h>

enum { STATE_BYTES = 65863680, TOKEN_BYTES = 10880, SAMPLE_BYTES = 4 << 20, ROUNDS = 7, PROMPT_TOKENS = 32768 };

static uint8_t floats[SAMPLE_BYTES], halves[SAMPLE_BYTES], codes[SAMPLE_BYTES];
static int32_t tokens[STORE_MAX_TOKENS];

static void make_samples(void) {
    for (size_t i = 0; i < SAMPLE_BYTES; i++) {
        float value = (float)(sqrt(-2 * log(1 - drand48())) * cos(2 * M_PI * drand48()));
        uint32_t bits;
        memcpy(&bits, &value, sizeof bits);
        uint16_t half = (uint16_t)((bits >> 16 & 0x8000) | ((bits - (112U << 23)) >> 13 & 0x7fff));
        memcpy(floats + i / 4 * 4, &value, sizeof value);
        memcpy(halves + i / 2 * 2, &half, sizeof half);
        codes[i] = (uint8_t)(int)fmaxf(-127, fminf(127, value * 52));
    }
}

static double cpu_ms(void) {
    return (double)clock() * 1000 / CLOCKS_PER_SEC;
}

static long page_faults(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_minflt;
}

static bool time_codec(void) {
    const struct {
        const char *name;
        const uint8_t *bytes;
        int value_bytes;
    } kinds[] = {{"f32", floats, 4}, {"f16", halves, 2}, {"q8", codes, 1}};
    static uint8_t back[SAMPLE_BYTES];
    enum { SIZE = 2 << 20, REPEATS = 100 };
    bool ok = true;
    for (size_t kind = 0; kind < COUNT_OF(kinds); kind++) {
        double spent[4] = {0};
        size_t size = 0;
        for (int i = 0; i < REPEATS; i++) {
            double times[5] = {cpu_ms()};
            Digest digest = codec_digest((const Key *)codes, kinds[kind].bytes, SIZE);
            times[1] = cpu_ms();
            void *encoded = codec_encode(kinds[kind].bytes, SIZE, kinds[kind].value_bytes, &size);
            times[2] = cpu_ms();
            ok &= codec_decode(encoded, size, back, SIZE);
            times[3] = cpu_ms();
            ok &= codec_matches(&digest, back, SIZE);
            times[4] = cpu_ms();
            free(encoded);
            for (int step = 0; step < 4; step++)
                spent[step] += (times[step + 1] - times[step]) / REPEATS * 1e6;
        }
        printf("%s: ratio %.2f; GB/s of one core: digest %.1f, encode %.1f, decode %.1f, check %.1f\n",
               kinds[kind].name, (double)SIZE / (double)size, SIZE / spent[0], SIZE / spent[1], SIZE / spent[2],
               SIZE / spent[3]);
    }
    return ok;
}

static const void *read_piece(void *context, const Piece *piece, void *buffer, Error *error) {
    (void)context, (void)error;
    const size_t unique[] = {(size_t)tokens[0], piece->offset, (size_t)piece->block};
    return memcpy(memcpy(buffer, piece->kind == PIECE_STATE ? floats : codes, piece->size), unique, sizeof unique);
}

static bool drop_piece(void *context, const Piece *piece, const void *bytes, Error *error) {
    (void)context, (void)piece, (void)bytes, (void)error;
    return true;
}

static StoreClient *open_client(const char *url, const ClusterKey *key, const KeyModel *model, Error *error) {
    static uint8_t buffers[64 << 20];
    memset(buffers, 1, sizeof buffers); // a GPU node's are pinned, so they are there from the start
    return store_client_open(&(StoreClientOptions){&url, 1, key, 1, *model, "bench", buffers}, error);
}

static bool time_resume(const char *url, int count, const char *key_file, Error *error) {
    ClusterKey key;
    if (key_file && !cluster_key_load(key_file, &key, error))
        return false;
    StoreClient *client =
        open_client(url, key_file ? &key : NULL, &(KeyModel){{1}, "q8", STATE_BYTES, TOKEN_BYTES}, error);
    static Digest blocks[STORE_MAX_TOKENS / KEY_BLOCK_TOKENS];
    tokens[0] = count;
    StoreSequence sequence = {.tokens = tokens, .token_count = count};
    bool ok = client != NULL;
    for (int round = 0; ok && round <= ROUNDS; round++) {
        StoreFound found = {0};
        StoreTraffic traffic = {0};
        double start = clock_seconds(), cpu = cpu_ms();
        long faults = page_faults();
        if (round == 0)
            ok = store_put(client, &sequence, blocks, read_piece, NULL, &traffic, error);
        else
            ok = store_find(client, &sequence, 0, &found, error) &&
                 (found.count || error_set(error, ERROR_NOT_FOUND, "the checkpoint is gone")) &&
                 store_fetch(client, found.checkpoints, NULL, drop_piece, NULL, &traffic, error);
        printf("%s %.0f MB (%.0f sent): %.1f ms, with %.0f ms of the client's CPU and %ld page faults\n",
               round ? "fetch" : "put", (double)traffic.bytes / 1e6, (double)traffic.wire_bytes / 1e6,
               (clock_seconds() - start) * 1000, cpu_ms() - cpu, page_faults() - faults);
        store_found_free(&found);
    }
    store_client_close(client);
    return ok;
}

static const KeyModel small_model = {{2}, "q8", 4, 1};
enum { SHARED_TOKENS = 300, BATCH = 10000 };

// All conversations share their first block and part within the second, which is the hardest case for the index.
static int small_position(int index) {
    return SHARED_TOKENS + 1 + index % (2 * KEY_BLOCK_TOKENS - SHARED_TOKENS - 1);
}

static void add_small_checkpoints(Txn *txn, void *context) {
    Key root = key_root(&small_model, &(KeyOwner){0}), base = key_after(&root, tokens, KEY_BLOCK_TOKENS);
    for (int index = *(int *)context; index < *(int *)context + BATCH; index++) {
        tokens[SHARED_TOKENS] = index;
        Key key = key_after(&base, tokens + KEY_BLOCK_TOKENS, small_position(index) - KEY_BLOCK_TOKENS);
        const uint32_t encoded[] = {4, 1, 4, 0, 0, 0, 0}; // four zero bytes
        Digest shared = codec_digest(&root, &encoded[6], 4);
        Digest digests[] = {codec_digest(&key, &encoded[6], 4), shared, shared};
        piece_add(txn, &digests[0], BYTES_OF(&encoded), 1);
        piece_add(txn, &shared, BYTES_OF(&encoded), 1);
        Store__Manifest manifest = STORE__MANIFEST__INIT;
        manifest.key = manifest.conversation = key_field(&key);
        manifest.base_key = manifest.fingerprint = key_field(&base);
        manifest.position = (uint32_t)small_position(index);
        manifest.state_bytes = manifest.state_piece_bytes = 4;
        manifest.token_bytes = 1;
        manifest.digests = (ProtobufCBinaryData){sizeof digests, (uint8_t *)digests};
        manifest.model = manifest.kv_type = manifest.tenant = "";
        checkpoint_add(txn, &manifest, clock_wall_ms(), &(PieceNumbers){0});
    }
}

static int count_checkpoints(const Directory *directory) {
    Txn txn;
    database_read(directory->checkpoints, &txn);
    int count = (int)txn_count(&txn, TABLE_CHECKPOINTS);
    database_read_end(&txn, &(Error){0});
    return count;
}

static int by_value(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static bool time_lookups(const char *path, int count, Error *error) {
    Directory directory;
    bool ok = directory_open(&directory, path, DIRECTORY_CREATE, error) &&
              database_set_limit(directory.checkpoints, 16ULL << 30, error);
    for (int first = ok ? count_checkpoints(&directory) : 0; ok && first < count; first += BATCH)
        ok = database_write(directory.checkpoints, add_small_checkpoints, &first, true, error);
    directory_close(&directory);
    Store *store = ok ? store_open(&(StoreOptions){"tcp://127.0.0.1:0", path}, error) : NULL;
    StoreClient *client = store ? open_client(store_url(store), NULL, &small_model, error) : NULL;
    ok = client != NULL;
    for (int length = PROMPT_TOKENS / 32; ok && length <= PROMPT_TOKENS; length *= 32) {
        double times[1000], cpu = cpu_ms();
        for (size_t i = 0; ok && i < COUNT_OF(times); i++) {
            int index = tokens[SHARED_TOKENS] = (int)(lrand48() % count);
            StoreFound found;
            double start = clock_seconds();
            ok =
                store_find(client, &(StoreSequence){.tokens = tokens, .token_count = length}, 0, &found, error) &&
                (found.checkpoints[0].position == small_position(index) || error_set(error, ERROR_NOT_FOUND, "a miss"));
            times[i] = (clock_seconds() - start) * 1000;
            store_found_free(&found);
        }
        qsort(times, COUNT_OF(times), sizeof *times, by_value);
        printf("lookup of %d tokens among %d checkpoints: median %.2f ms, p99 %.2f ms; %.2f ms of CPU at both ends\n",
               length, count, times[500], times[990], (cpu_ms() - cpu) / 1000);
    }
    store_client_close(client);
    store_close(store);
    return ok;
}

int main(int count, char **arguments) {
    Error error = {ERROR_INVALID, "usage: store_bench resume URL TOKENS [KEY_FILE] | lookup DIR COUNT | codec"};
    int number = count > 3 ? (int)strtol(arguments[3], NULL, 10) : 0;
    make_samples();
    bool ok = false;
    if (count == 2 && strcmp(arguments[1], "codec") == 0)
        ok = time_codec();
    else if (number > 0 && number <= STORE_MAX_TOKENS && strcmp(arguments[1], "resume") == 0)
        ok = time_resume(arguments[2], number, arguments[4], &error);
    else if (number > 0 && strcmp(arguments[1], "lookup") == 0)
        ok = time_lookups(arguments[2], number, &error);
    if (!ok)
        fprintf(stderr, "%s\n", error.message);
    return !ok;
}
