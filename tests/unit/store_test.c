// One store: what it finds, shares, gives up and survives.
#include "common/clock.h"
#include "common/memory.h"
#include "statestore/codec.h"
#include "statestore/tables/checkpoints.h"
#include "statestore/tables/pieces.h"
#include "tests/unit/check.h"
#include "tests/unit/store_fixture.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MIB = 1 << 20, STATE = 40000, TOKEN = 64 };

static StoreBench bench;
static Talk talk, other;

TEST(the_longest_checkpoint_is_found_at_any_position) {
    bench_open(&bench, 1, 64 * MIB, STATE, TOKEN);
    talk_init(&talk, "", 1, 0);
    const int positions[] = {1, 255, 256, 257, 511, 512, 700, 701, 4096};
    for (size_t i = 0; i < COUNT_OF(positions); i++)
        talk_put(&bench, &talk, positions[i]);
    talk_init(&other, "", 2, 0);
    memcpy(other.tokens, talk.tokens, 600 * sizeof(int32_t));
    talk_put(&bench, &other, 650);
    bench_stop(&bench, 0);
    bench_start(&bench, 0);
    bench_connect(&bench, 0);
    for (size_t i = 0; i < COUNT_OF(positions); i++) {
        CHECK_EQUAL(talk_resume(&bench, &talk, positions[i], NULL), positions[i]);
        CHECK_EQUAL(talk_resume(&bench, &talk, positions[i] - 1, NULL), i ? positions[i - 1] : 0);
    }
    CHECK_EQUAL(talk_resume(&bench, &other, 4096, NULL), 650);
    talk_put(&bench, &other, 660); // which is written after the uses before it
    CHECK_EQUAL(bench_sums(&bench, 0).hits, 2 * COUNT_OF(positions));
    bench_close(&bench);
}

TEST(only_what_is_lacking_moves) {
    bench_open(&bench, 1, 64 * MIB, 5 * MIB + 4, 2000);
    talk_init(&talk, "", 1, 0);
    talk_put(&bench, &talk, 1000);
    CHECK_EQUAL(talk.pieces_moved, 3 + 4);
    CHECK(talk.traffic.wire_bytes < talk.traffic.bytes);
    talk_put(&bench, &talk, 1000);
    CHECK_EQUAL(talk.pieces_moved, 0);
    talk_put(&bench, &talk, 1100);
    CHECK_EQUAL(talk.pieces_moved, 3 + 2);
    memset(talk.blocks, 0, sizeof talk.blocks); // as on another node, which reads every block but sends few
    talk_put(&bench, &talk, 1200);
    CHECK_EQUAL(talk.traffic.bytes, bench.model.state_bytes + (1200 - 1024) * 2000);
    CHECK_EQUAL(bench_sums(&bench, 0).unique_bytes, 3 * bench.model.state_bytes + (1024 + 232 + 76 + 176) * 2000);

    StoreFound found;
    Error error;
    CHECK_OK(store_find(bench.client, &talk.sequence, 1000, &found, &error), error);
    CHECK(found.count == 2 && found.checkpoints[0].block_count == 5);
    CHECK(key_equal(&found.checkpoints[0].blocks[3], &talk.blocks[3]));
    talk.pieces_moved = 0;
    const bool skip[] = {true, true, false, true, false};
    CHECK_OK(store_fetch(bench.client, &found.checkpoints[0], skip, talk_check_piece, &talk, NULL, &error), error);
    CHECK_EQUAL(talk.pieces_moved, 3 + 2);
    store_found_free(&found);
    bench_close(&bench);
}

static const void *refuse_last_block(void *context, const Piece *piece, void *buffer, Error *error) {
    (void)context;
    if (piece->kind == PIECE_STATE || piece->block < 3)
        return memset(buffer, piece->block, piece->size);
    error_set(error, ERROR_SYSTEM, "the device is lost");
    return NULL;
}

TEST(an_unfinished_put_is_absent_and_its_pieces_are_swept) {
    bench_open(&bench, 1, 64 * MIB, STATE, TOKEN);
    talk_init(&talk, "", 1, 0);
    talk.sequence.token_count = 1000;
    Error error;
    CHECK_FAILS(store_put(bench.client, &talk.sequence, talk.blocks, refuse_last_block, NULL, NULL, &error), error,
                "lost");
    CHECK_EQUAL(talk_resume(&bench, &talk, 4096, NULL), 0);
    CHECK(bench_sums(&bench, 0).pieces > 0);
    CHECK_OK(store_expire(bench.stores[0], clock_wall_ms() + 11 * 60000, &error), error);
    CHECK_EQUAL(bench_sums(&bench, 0).used_bytes, 0);
    bench_close(&bench);
}

TEST(misses_are_explained_and_tenants_share_nothing) {
    bench_open(&bench, 1, 64 * MIB, STATE, TOKEN);
    talk_init(&talk, "ann", 1, 0);
    talk_put(&bench, &talk, 150);
    talk_put(&bench, &talk, 520);
    StoreMiss miss;
    CHECK(talk_resume(&bench, &talk, 900, &miss) == 520 && miss == STORE_MISS_NONE);
    CHECK(talk_resume(&bench, &talk, 350, &miss) == 150 && miss == STORE_MISS_NONE);
    talk_init(&other, "bob", 1, 0);
    CHECK(talk_resume(&bench, &other, 900, &miss) == 0 && miss == STORE_MISS_NONE);
    uint64_t pieces = bench_sums(&bench, 0).pieces;
    talk_put(&bench, &other, 520);
    CHECK_EQUAL(bench_sums(&bench, 0).pieces, pieces + 4);

    talk.tokens[333]++;
    talk.sequence.token_count = 900;
    StoreFound found;
    Error error;
    CHECK_OK(store_find(bench.client, &talk.sequence, 0, &found, &error), error);
    CHECK(found.miss == STORE_MISS_HISTORY_CHANGED && found.changed_message == 3);
    store_found_free(&found);
    talk.tokens[333]--;

    bench.model.fingerprint[31] ^= 1;
    bench_connect(&bench, 0);
    CHECK(talk_resume(&bench, &talk, 900, &miss) == 0 && miss == STORE_MISS_OTHER_WEIGHTS);
    bench.model.fingerprint[31] ^= 1;
    bench_connect(&bench, 0);
    CHECK_OK(store_expire(bench.stores[0], clock_wall_ms() + 2 * bench.options[0].ttl_ms, &error), error);
    CHECK(talk_resume(&bench, &talk, 900, &miss) == 0 && miss == STORE_MISS_EVICTED);
    StoreSums sums = bench_sums(&bench, 0);
    CHECK(sums.expired == 3 && sums.pieces == 0);

    bench_stop(&bench, 0);
    CHECK_FAILS(store_find(bench.client, &talk.sequence, 0, &found, &error), error, bench.options[0].url);
    CHECK(error.status == ERROR_UNAVAILABLE && found.miss == STORE_MISS_UNREACHABLE);
    bench_close(&bench);
}

// Flips a bit wherever the store's file has these bytes.
static void damage(int store, const void *bytes, size_t size) {
    char *path = string_format("%s/checkpoints.mdb", bench.options[store].directory);
    int file = open(path, O_RDWR), hits = 0;
    size_t length = (size_t)lseek(file, 0, SEEK_END);
    uint8_t *map = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    for (uint8_t *at = map; (at = memmem(at, length - (size_t)(at - map), bytes, size)); hits++)
        *at ^= 1;
    munmap(map, length);
    close(file);
    free(path);
    CHECK(hits > 0);
}

static void damage_block(int store, int block) {
    uint8_t *bytes = talk_bytes(&talk, &(Piece){PIECE_BLOCK, block, 0, 64});
    damage(store, bytes, 64);
    free(bytes);
}

TEST(damage_costs_only_the_checkpoints_that_have_it) {
    bench_open(&bench, 1, 64 * MIB, STATE, TOKEN);
    talk_init(&talk, "", 1, 0);
    for (int position = 300; position <= 900; position += 300)
        talk_put(&bench, &talk, position);
    damage_block(0, 1);
    CHECK_EQUAL(talk_resume(&bench, &talk, 4096, NULL), 300);
    StoreSums sums = bench_sums(&bench, 0);
    CHECK(sums.damaged == 2 && sums.checkpoints == 1 && sums.pieces == 3);
    talk_put(&bench, &talk, 900);
    CHECK_EQUAL(talk_resume(&bench, &talk, 4096, NULL), 900);

    damage(0, talk.blocks, 2 * sizeof(Digest)); // only the longer manifest has these two in a row
    CHECK_EQUAL(talk_resume(&bench, &talk, 4096, NULL), 300);
    talk_put(&bench, &talk, 900);
    CHECK_EQUAL(talk_resume(&bench, &talk, 4096, NULL), 900);
    Error error;
    CHECK_OK(store_expire(bench.stores[0], clock_wall_ms() + 2 * bench.options[0].ttl_ms, &error), error);
    CHECK_EQUAL(bench_sums(&bench, 0).pieces, 0);
    bench_close(&bench);
}

typedef struct {
    Key checkpoint;
    int piece;
    enum { LOSE_PIECE, LOSE_CHUNK, CUT_CHUNK, CUT_PIECE, HARM_COUNT } kind;
} Harm;

static void do_harm(Txn *txn, void *context) {
    const Harm *harm = context;
    Store__Manifest *manifest = checkpoint_get(txn, &harm->checkpoint);
    struct {
        Digest digest;
        uint8_t number;
    } chunk = {*manifest_digest(manifest, harm->piece)};
    message_free(manifest);
    static uint8_t bytes[2 * STATE];
    PieceRow row;
    CHECK(piece_find(txn, &chunk.digest, &row) && piece_read(txn, &chunk.digest, &row, bytes));
    row.encoded_size -= 7;
    if (harm->kind == LOSE_PIECE)
        piece_delete(txn, &chunk.digest);
    else if (harm->kind == LOSE_CHUNK)
        txn_delete(txn, TABLE_CHUNKS, BYTES_OF(&chunk));
    else
        txn_put(txn, TABLE_CHUNKS, BYTES_OF(&chunk), (Bytes){bytes, row.encoded_size});
    if (harm->kind == CUT_PIECE)
        txn_put(txn, TABLE_PIECES, BYTES_OF(&chunk.digest), BYTES_OF(&row));
}

TEST(a_missing_or_cut_piece_leaves_an_older_checkpoint_and_can_be_put_again) {
    bench_open(&bench, 1, 64 * MIB, STATE, TOKEN);
    for (int round = 0; round < 2 * HARM_COUNT; round++) {
        talk_init(&talk, "", (uint64_t)round, 0);
        talk_put(&bench, &talk, 300);
        talk_put(&bench, &talk, 600);
        StoreFound found;
        Directory directory;
        Error error;
        CHECK_OK(store_find(bench.client, &talk.sequence, 0, &found, &error), error);
        Harm harm = {found.checkpoints[0].key, round % 2 ? 2 : 0, round / 2}; // a block, or the state
        store_found_free(&found);
        bench_stop(&bench, 0);
        CHECK_OK(directory_open(&directory, bench.options[0].directory, DIRECTORY_WRITE, &error) &&
                     database_write(directory.checkpoints, do_harm, &harm, true, &error),
                 error);
        directory_close(&directory);
        bench_start(&bench, 0);
        bench_connect(&bench, 0);
        CHECK_EQUAL(talk_resume(&bench, &talk, 4096, NULL), 300);
        CHECK_EQUAL(bench_sums(&bench, 0).damaged, round + 1);
        talk_put(&bench, &talk, 600);
        CHECK_EQUAL(talk_resume(&bench, &talk, 4096, NULL), 600);
    }
    bench_close(&bench);
}

TEST(a_damaged_replica_costs_nothing_and_is_mended) {
    bench_open(&bench, 2, 64 * MIB, STATE, TOKEN);
    talk_init(&talk, "", 1, 0);
    talk_put(&bench, &talk, 900);
    damage_block(0, 1);
    damage_block(0, 2);
    CHECK_EQUAL(talk_resume(&bench, &talk, 4096, NULL), 900);
    for (int64_t deadline_ms = clock_now_ms() + BENCH_PATIENCE_MS; !bench_sums(&bench, 0).damaged; clock_sleep_ms(5))
        CHECK(clock_now_ms() < deadline_ms);
    bench_await_checkpoints(&bench, 2);
    bench_stop(&bench, 1);
    CHECK_EQUAL(talk_resume(&bench, &talk, 4096, NULL), 900);
    bench_close(&bench);
}

static void churn(uint64_t capacity, int rounds) {
    uint64_t seed = capacity;
    for (int i = 0; i < rounds; i++) {
        talk_init(&talk, "", check_random(&seed) % 40, 512);
        int position = 1 + (int)(check_random(&seed) % 1000);
        talk_put(&bench, &talk, position);
        CHECK_EQUAL(talk_resume(&bench, &talk, position, NULL), position);
    }
    StoreSums sums = bench_sums(&bench, 0);
    CHECK(sums.evicted > 0 && sums.used_bytes <= capacity && sums.file_bytes <= capacity + capacity / 4);
}

TEST(the_capacity_holds_under_churn_and_when_it_is_lowered) {
    bench_open(&bench, 1, 12 * MIB, 400000, 600);
    churn(12 * MIB, 80);
    CHECK(bench_sums(&bench, 0).used_bytes > 9 * MIB);
    bench_stop(&bench, 0);
    bench.options[0].capacity = 3 * MIB;
    bench_start(&bench, 0);
    bench_connect(&bench, 0);
    churn(3 * MIB, 20);
    uint64_t held = bench_sums(&bench, 0).checkpoints;
    bench.model.state_bytes = 4 * MIB;
    bench_connect(&bench, 0);
    Error error;
    CHECK_FAILS(talk_try_put(&bench, &talk, 10, &error), error, "--capacity");
    CHECK_EQUAL(bench_sums(&bench, 0).checkpoints, held);
    CHECK_OK(store_expire(bench.stores[0], INT64_MAX, &error), error);
    CHECK_EQUAL(bench_sums(&bench, 0).used_bytes, 0);
    bench_close(&bench);
}

// A limit on the size of files fails writes as a full disk does.
TEST(a_full_disk_loses_nothing_and_the_store_goes_on) {
    bench_open(&bench, 1, 64 * MIB, 300000, 200);
    struct rlimit before;
    CHECK(getrlimit(RLIMIT_FSIZE, &before) == 0 && signal(SIGXFSZ, SIG_IGN) != SIG_ERR);
    CHECK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){4 * MIB + 1000, before.rlim_max}) == 0);
    int stored = 0;
    Error error;
    do
        talk_init(&talk, "", (uint64_t)stored, 0);
    while (talk_try_put(&bench, &talk, 1000, &error) && ++stored < 30);
    CHECK(stored > 3 && stored < 30);
    CHECK_CONTAINS(error.message, "checkpoints.mdb");
    for (int i = 0; i <= stored; i++) {
        talk_init(&talk, "", (uint64_t)i, 0);
        CHECK_EQUAL(talk_resume(&bench, &talk, 1000, NULL), i < stored ? 1000 : 0);
    }
    CHECK(setrlimit(RLIMIT_FSIZE, &before) == 0);
    talk_put(&bench, &talk, 1000);
    CHECK_EQUAL(bench_sums(&bench, 0).checkpoints, stored + 1);
    bench_close(&bench);
}

TEST(a_directory_is_private_and_refuses_a_second_writer_a_newer_format_and_a_cut_file) {
    bench_open(&bench, 1, 64 * MIB, MIB, TOKEN);
    talk_init(&talk, "", 1, 0);
    talk_put(&bench, &talk, 1000);
    Error error;
    bench.options[1].directory = bench.options[0].directory;
    CHECK_FAILS(store_open(&bench.options[1], &error), error, "in use by another process");
    bench_stop(&bench, 0);
    const char *names[] = {"a", "a/FORMAT", "a/checkpoints.mdb", "a/checkpoints.mdb-lock", "a/responses.mdb"};
    struct stat file;
    for (size_t i = 0; i < COUNT_OF(names); i++)
        CHECK(stat(check_temporary_path(names[i]), &file) == 0 && (file.st_mode & 077) == 0);
    CHECK(truncate(check_temporary_path("a/checkpoints.mdb"), MIB / 2) == 0);
    CHECK_FAILS(store_open(&bench.options[0], &error), error, "cut short");
    check_temporary_file("a/FORMAT", "baton-store 2\n", 14);
    CHECK_FAILS(store_open(&bench.options[0], &error), error, "\"baton-store 2\"");
    bench_close(&bench);
}

TEST(pieces_come_back_exactly_and_damage_is_noticed) {
    uint64_t seed = 1;
    for (int round = 0; round < 300; round++) {
        size_t size = 1 + check_random(&seed) % (round % 10 ? 600 : 200000), encoded_size;
        uint8_t *bytes = memory_alloc(size, 1), *back = memory_alloc(size, 1);
        uint64_t masks = check_random(&seed);
        masks &= masks >> 32;
        for (size_t i = 0; i < size; i++)
            bytes[i] = (uint8_t)(check_random(&seed) & (i % 2 ? masks >> i % 4 * 8 : 255));
        Digest digest = codec_digest(&(Key){0}, bytes, size);
        uint8_t *encoded = codec_encode(bytes, size, 1 << round % 3, &encoded_size);
        CHECK(codec_decode(encoded, encoded_size, back, size) && memcmp(bytes, back, size) == 0);
        CHECK(codec_is_intact(&digest, encoded, encoded_size) && !codec_is_intact(&digest, encoded, encoded_size - 1));
        encoded[check_random(&seed) % encoded_size] ^= (uint8_t)(1 << round % 8);
        if (codec_decode(encoded, encoded_size, back, size))
            CHECK_EQUAL(codec_matches(&digest, back, size), memcmp(bytes, back, size) == 0);
        free(encoded);
        free(back);
        free(bytes);
    }
}

// tests/formats holds what release 0.1 wrote. It is never regenerated: a new format adds files of its own.
TEST(a_directory_of_the_first_release_still_opens) {
    bench_open(&bench, 1, MIB, 4000, 8);
    bench_stop(&bench, 0);
    const char *names[] = {"FORMAT", "checkpoints.mdb", "responses.mdb"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        char path[64];
        static char bytes[MIB];
        (void)snprintf(path, sizeof path, "tests/formats/store-1/%s", names[i]);
        int file = open(path, O_RDONLY);
        ssize_t size = read(file, bytes, sizeof bytes);
        CHECK(size > 0 && close(file) == 0);
        (void)snprintf(path, sizeof path, "a/%s", names[i]);
        check_temporary_file(path, bytes, (size_t)size);
    }
    bench_start(&bench, 0);
    bench_connect(&bench, 0);
    talk_init(&talk, "ann", 1, 0);
    CHECK_EQUAL(talk_resume(&bench, &talk, 4096, NULL), 600);
    CHECK_EQUAL(talk_resume(&bench, &talk, 599, NULL), 300);
    Error error;
    size_t size;
    char *response = store_response_get(bench.client, "ann", "resp_1", &size, &error);
    CHECK_OK(response, error);
    CHECK_STRING(response, "kept");
    free(response);
    talk_put(&bench, &talk, 700);
    CHECK_EQUAL(talk.traffic.bytes, 4000 + (700 - 512) * 8); // its blocks have the same names as ever
    CHECK_OK(store_expire(bench.stores[0], INT64_MAX, &error), error);
    CHECK_EQUAL(bench_sums(&bench, 0).used_bytes, 0);
    bench_close(&bench);
}
