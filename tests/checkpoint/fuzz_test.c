// A short seeded run of the fuzz targets, which needs no libFuzzer.
#include <ctype.h>

#include "checkpoint/fuzz.h"
#include "reference/random.h"
#include "runtime/numbers.h"

enum { RUNS = 5000 };

static size_t below(size_t bound)
{
    static uint64_t draws;
    return random_bits(1, draws++) % bound;
}

struct span {
    size_t start, bytes;
};

// A word or number, or else one byte. Never the first, which picks the checkpoint.
static struct span some_token(const struct fuzz_input *input)
{
    size_t start = 1 + below(input->bytes - 1), end = start + 1;
    while (isalnum(input->data[start]) && start > 1 && isalnum(input->data[start - 1]))
        start--;
    while (isalnum(input->data[start]) && end < input->bytes && isalnum(input->data[end]))
        end++;
    return (struct span){start, end - start};
}

static void replace(struct fuzz_input *input, struct span old, const void *text, size_t bytes)
{
    uint8_t *at = input->data + old.start;
    memmove(at + bytes, at + old.bytes, input->bytes - old.start - old.bytes);
    memcpy(at, text, bytes);
    input->bytes += bytes - old.bytes;
}

// Most changes swap whole tokens, since JSON that no longer parses reaches little of a reader.
static void mutate(struct fuzz_input *input, const struct fuzz_input *donor)
{
    static const char *const edges[] = {
        "",      "0",   "-1",   "3",  "0.5", "2147483647", "4294967296", "4611686018427387904",
        "1e999", "NaN", "null", "[]", "{}",  "\\u0000"};
    const struct span token = some_token(input), given = some_token(donor);
    const char *edge = edges[below(COUNT_OF(edges))];
    switch (below(4)) {
    case 0:
        input->data[token.start] ^= 1 << below(8);
        break;
    case 1:
        replace(input, token, donor->data + given.start, given.bytes);
        break;
    default:
        replace(input, token, edge, strlen(edge));
    }
}

// GGUF has no tokens, and its counts and offsets must keep their places.
static void mutate_in_place(struct fuzz_input *input)
{
    static const uint64_t edges[] = {
        0, 1, 3, 32, 255, INT32_MAX, UINT32_MAX, UINT64_C(1) << 62, UINT64_MAX};
    uint8_t *at = input->data + 1 + below(MIN(input->bytes - sizeof *edges, 1000));
    if (below(2))
        *at ^= 1 << below(8);
    else
        memcpy(at, &edges[below(COUNT_OF(edges))], 1 << below(4));
}

static void fuzz(enum fuzz_target target)
{
    static struct fuzz_input seeds[FUZZ_SEEDS];
    fuzz_prepare(target, seeds);
    for (int i = 0; i < FUZZ_SEEDS; i++)
        assert_ok(fuzz_run(target, seeds[i].data, seeds[i].bytes));

    int accepted = 0, refused_late = 0;
    for (int run = 0; run < RUNS; run++) {
        struct fuzz_input input = seeds[run % FUZZ_SEEDS];
        for (size_t changes = 1 + below(2); changes; changes--)
            if (target == FUZZ_GGUF)
                mutate_in_place(&input);
            else
                mutate(&input, &seeds[below(FUZZ_SEEDS)]);
        const mircuda_status status = fuzz_run(target, input.data, input.bytes);
        accepted += !status;
        refused_late += status == MIRCUDA_ERROR_ARGUMENT;
    }
    // Otherwise the mutations no longer get past the parser.
    assert_true(accepted > RUNS / 100 && refused_late > RUNS / 100);
}

static void survives_damaged_weights(void **state)
{
    (void)state;
    fuzz(FUZZ_SAFETENSORS);
}

static void survives_damaged_settings(void **state)
{
    (void)state;
    fuzz(FUZZ_SETTINGS);
}

static void survives_damaged_gguf(void **state)
{
    (void)state;
    fuzz(FUZZ_GGUF);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        folder_test(survives_damaged_weights),
        folder_test(survives_damaged_settings),
        folder_test(survives_damaged_gguf),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
