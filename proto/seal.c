#include "proto/seal.h"

#include "common/memory.h"
#include "common/text_file.h"

#include <ctype.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>
#include <openssl/sha.h>
#include <stdlib.h>
#include <string.h>

enum { MIN_SECRET = 32, MAX_KEY_FILE = 4096, SALT_BYTES = 16, TAG_BYTES = 16, SESSION_COUNT = 16384, WINDOW = 4096 };

bool cluster_key_load(const char *path, ClusterKey *key, Error *error) {
    Buffer text = {0};
    if (!text_file_read(path, MAX_KEY_FILE, &text, error))
        return error_wrap(error, "--cluster-key");
    size_t start = 0, end = text.size;
    while (start < end && isspace((unsigned char)text.data[start]))
        start++;
    while (end > start && isspace((unsigned char)text.data[end - 1]))
        end--;
    SHA256((const uint8_t *)buffer_string(&text) + start, end - start, key->bytes);
    buffer_free(&text);
    return end - start >= MIN_SECRET ||
           error_set(error, ERROR_INVALID,
                     "the cluster key in %s has under %d characters; make one with `openssl rand -hex 32`", path,
                     MIN_SECRET);
}

// Each frame has a key of its own, so the nonce can be constant and no count of frames wears the cluster key out.
static bool run_cipher(const ClusterKey *key, uint8_t *bytes, size_t clear_size, size_t size, bool encrypt) {
    static const uint8_t nonce[12];
    uint8_t frame_key[SHA256_DIGEST_LENGTH], *salt = bytes + size, *tag = salt + SALT_BYTES;
    uint8_t *secret = bytes + clear_size;
    int moved;
    EVP_CIPHER_CTX *cipher = EVP_CIPHER_CTX_new();
    bool ok = cipher && HMAC(EVP_sha256(), key->bytes, sizeof key->bytes, salt, SALT_BYTES, frame_key, NULL) &&
              EVP_CipherInit_ex(cipher, EVP_aes_256_gcm(), NULL, frame_key, nonce, encrypt) &&
              EVP_CipherUpdate(cipher, NULL, &moved, bytes, (int)clear_size) &&
              EVP_CipherUpdate(cipher, secret, &moved, secret, (int)(size - clear_size)) &&
              (encrypt || EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_GCM_SET_TAG, TAG_BYTES, tag)) &&
              EVP_CipherFinal_ex(cipher, tag, &moved) > 0 &&
              (!encrypt || EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_GCM_GET_TAG, TAG_BYTES, tag));
    EVP_CIPHER_CTX_free(cipher);
    return ok;
}

bool seal(const ClusterKey *key, uint8_t *bytes, size_t clear_size, size_t size) {
    return RAND_bytes(bytes + size, SALT_BYTES) == 1 && run_cipher(key, bytes, clear_size, size, true);
}

bool unseal(const ClusterKey *key, uint8_t *bytes, size_t clear_size, size_t size) {
    return run_cipher(key, bytes, clear_size, size, false);
}

uint64_t seal_random(void) {
    uint64_t value;
    if (RAND_bytes((uint8_t *)&value, sizeof value) != 1)
        abort(); // the system has no randomness to give, and nothing safe can be done without
    return value;
}

typedef struct {
    uint64_t id; // random, but for its remainder by SESSION_COUNT, which is its slot
    uint64_t highest;
    uint8_t used[WINDOW / 8]; // a ring of bits for the counts up to `highest`
} Session;

struct Sessions {
    unsigned begun;
    Session slots[SESSION_COUNT];
};

Sessions *sessions_new(void) {
    return memory_zeroed(1, sizeof(Sessions));
}

uint64_t sessions_begin(Sessions *sessions, uint64_t count) {
    unsigned slot = sessions->begun++ % SESSION_COUNT;
    Session *session = &sessions->slots[slot];
    session->id = (seal_random() | 1ULL << 63) / SESSION_COUNT * SESSION_COUNT + slot;
    session->highest = count;
    memset(session->used, 0xff, sizeof session->used);
    return session->id;
}

bool sessions_admit(Sessions *sessions, Ticket ticket) {
    Session *session = &sessions->slots[ticket.session % SESSION_COUNT];
    if (ticket.session == 0 || session->id != ticket.session)
        return false;
    if (ticket.count > session->highest) {
        for (uint64_t back = 0; back < WINDOW && back < ticket.count - session->highest; back++)
            session->used[(ticket.count - back) % WINDOW / 8] &= (uint8_t) ~(1U << (ticket.count - back) % 8);
        session->highest = ticket.count;
    }
    uint8_t *byte = &session->used[ticket.count % WINDOW / 8], bit = (uint8_t)(1U << ticket.count % 8);
    if (session->highest - ticket.count >= WINDOW || (*byte & bit))
        return false;
    *byte |= bit;
    return true;
}
