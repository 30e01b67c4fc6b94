// Packing must not cost much more memory, or bandwidth, than the checkpoint's own bytes.
#include "harness/random_cases.h"
#include "support/testing.h"

// Codebooks and nested scales are expanded, and so are codes of under three bits.
static bool may_grow(const struct mircuda_matrix *matrix)
{
    const struct gguf_type *type = gguf_type_of(matrix->format);
    return type ? type->codebook || 8 * type->bytes < 3 * type->weights
                : matrix->nested_scales.data != NULL;
}

static void packed_weights_stay_near_the_size_of_the_file(void **state)
{
    (void)state;
    int too_large = 0;
    for (int i = 0; i < DECODER_FORMATS; i++) {
        struct trial_case layer = {.recipes = {decoder_format(i).recipe}};
        layer.recipes[0].inputs = 2048;
        layer.recipes[0].outputs = 256;
        struct mircuda_matrix matrix = random_matrix(layer.recipes);
        mircuda_layout *layout;
        assert_ok(
            mircuda_layout_create(NULL, mircuda_weights_params(.matrices = {&matrix}), &layout));
        const double ratio =
            (double)mircuda_layout_bytes(layout) / (double)reference_matrix_bytes(&matrix);
        if (ratio > 1.06 && !may_grow(&matrix)) {
            print_error("%s: %.3f times its bytes\n", trial_label(&layer, NULL).text, ratio);
            too_large++;
        }
        mircuda_layout_destroy(layout);
        random_matrix_free(&matrix);
    }
    assert_int_equal(too_large, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(packed_weights_stay_near_the_size_of_the_file),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
