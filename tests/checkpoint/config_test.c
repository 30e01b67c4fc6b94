// The values of config.json, through a checkpoint and on their own.
#include "checkpoint/fixture.h"

static void finds_nested_values_and_those_of_the_text_model(void **state)
{
    (void)state;
    write_text("config.json", "{'model_type':'outer','tied':true,'heads':null,'text_config':{"
                              "'model_type':'inner','eps':1e-6,'tied':null,'heads':32.0,"
                              "'rope':{'factor':8},'kinds':['full',{'window':128}]}}");
    write_tensors("model.safetensors", "t:F16:1");
    mircuda_checkpoint *checkpoint = open_checkpoint(".");
    const mircuda_config *config = mircuda_checkpoint_config(checkpoint);
    double number;
    int64_t integer;
    bool flag = false;
    const char *text;
    assert_true(!mircuda_config_number(config, "eps", &number) && number == 1e-6);
    assert_true(!mircuda_config_number(config, "rope.factor", &number) && number == 8);
    assert_true(!mircuda_config_integer(config, "heads", &integer) && integer == 32);
    assert_true(!mircuda_config_integer(config, "kinds.1.window", &integer) && integer == 128);
    assert_true(!mircuda_config_bool(config, "tied", &flag) && flag);
    assert_true(!mircuda_config_string(config, "model_type", &text) && !strcmp(text, "inner"));
    assert_true(!mircuda_config_string(config, ".model_type", &text) && !strcmp(text, "outer"));
    assert_int_equal(mircuda_config_count(config, "kinds"), 2);
    assert_int_equal(mircuda_config_count(config, "rope"), 1);
    const char *absent[] = {".heads", "kinds.2", "kinds.-1", "kinds.0x",
                            "eps.0",  "rope.",   "",         NULL};
    for (size_t i = 0; i < sizeof absent / sizeof *absent; i++)
        assert_int_equal(mircuda_config_count(config, absent[i]), 0);
    mircuda_checkpoint_close(checkpoint);
}

static void names_what_is_absent_or_of_another_type(void **state)
{
    (void)state;
    mircuda_config *config;
    assert_refused(mircuda_config_open(".", &config), MIRCUDA_ERROR_FILE, "config.json: no such");
    int64_t integer = 7;
    assert_refused(mircuda_config_integer(config, "a", &integer), MIRCUDA_ERROR_FILE,
                   "a: expected a JSON int, got nothing");
    write_text("other.json", "{'half':0.5,'huge':1e30,'word':'true'}");
    assert_ok(mircuda_config_open("other.json", &config));
    assert_refused(mircuda_config_integer(config, "half", &integer), MIRCUDA_ERROR_FILE, "got 0.5");
    assert_refused(mircuda_config_integer(config, "huge", &integer), MIRCUDA_ERROR_FILE, "64-bit");
    assert_refused(mircuda_config_bool(config, "word", &(bool){0}), MIRCUDA_ERROR_FILE,
                   "word: expected a JSON boolean");
    assert_refused(mircuda_config_string(config, "word", NULL), MIRCUDA_ERROR_ARGUMENT, "value");
    assert_int_equal(integer, 7);
    mircuda_config_close(config);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        folder_test(finds_nested_values_and_those_of_the_text_model),
        folder_test(names_what_is_absent_or_of_another_type),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
