// The limits of docs/formats.md, and what it costs to be at or past them.
#include <dlfcn.h>
#include <fnmatch.h>
#include <malloc.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "checkpoint/fixture.h"
#include "runtime/numbers.h"

#define WEIGHTS "model.safetensors"
#define EMPTY_TENSOR "{'dtype':'F16','shape':[0,4096],'data_offsets':[0,0]}"
#define USUAL_TENSOR "'model.layers.10.mlp.experts.%d.down_proj.qweight':" EMPTY_TENSOR ","
#define GPTQ_CONFIG "{'quantization':{'sym':true,'bits':3,'group_size':32,"
#define EIGHT(text) text text text text text text text text

// `item` is a printf format that may use its number. The caller frees the text.
static char *repeat(const char *start, const char *item, int count, const char *end)
{
    char *text;
    size_t bytes;
    FILE *out = open_memstream(&text, &bytes);
    fputs(start, out);
    for (int i = 0; i < count; i++)
        fprintf(out, item, i);
    fputs(end, out);
    fclose(out);
    return text;
}

// JSON that repeats `item`. It is the header of a file whose name says safetensors.
struct long_file {
    const char *path, *start, *item;
    int count;
    const char *end;
};

static void write_long(struct long_file file)
{
    char *text = repeat(file.start, file.item, file.count, file.end);
    if (fnmatch("*.safetensors", file.path, 0))
        write_text(file.path, text);
    else
        write_header(file.path, text, 0);
    free(text);
}

struct cost {
    double seconds, megabytes;
};

// Processor time, which a busy machine does not stretch, and resident memory, mapped files
// included. A child process has a peak of its own.
static struct cost cost_in_child(bool opening)
{
    const pid_t child = fork();
    if (!child) {
        mircuda_checkpoint *checkpoint;
        if (opening)
            mircuda_checkpoint_open(".", &checkpoint);
        _exit(0);
    }
    int status;
    struct rusage used;
    assert_int_equal(wait4(child, &status, 0, &used), child);
    assert_int_equal(status, 0);
    timeradd(&used.ru_utime, &used.ru_stime, &used.ru_utime);
    return (struct cost){(double)used.ru_utime.tv_sec + (double)used.ru_utime.tv_usec / 1e6,
                         (double)used.ru_maxrss * 1024 / 1e6};
}

static struct cost cost_of_opening(void)
{
    malloc_trim(0); // or the child would reuse what is resident already
    const struct cost idle = cost_in_child(false), busy = cost_in_child(true);
    const struct cost cost = {busy.seconds - idle.seconds, busy.megabytes - idle.megabytes};
    print_message("# %.3f s, %.0f MB\n", cost.seconds, cost.megabytes);
    return cost;
}

// Their own time and memory would be measured.
static bool under_a_sanitizer(void)
{
    return dlsym(RTLD_DEFAULT, "__sanitizer_print_stack_trace");
}

static void assert_refused_cheaply(const char *words)
{
    if (!under_a_sanitizer()) {
        const struct cost cost = cost_of_opening();
        assert_true(cost.seconds < 1 && cost.megabytes < 100);
    }
    assert_open_refused(".", MIRCUDA_ERROR_FILE, words);
}

// Where it can, the excess comes after as much good text as is allowed.
static void refuses_a_file_past_the_limits(void **state)
{
    (void)state;
    const struct {
        struct long_file file;
        const char *words;
    } cases[] = {
        {{WEIGHTS, "{", USUAL_TENSOR, 250000, "'':{}}"}, "at most 250000 tensors"},
        {{WEIGHTS, "{", USUAL_TENSOR, 249000, "'x':{'shape':[" EIGHT("1,") "1]}}"},
         "x: shape: expected at most 8 numbers, got 9"},
        {{WEIGHTS, "{", USUAL_TENSOR, 249000, "'x':" EIGHT("[[[[")}, "nested at most 32 deep"},
        {{WEIGHTS, "{'", "x", 1025, "':{}}"}, "at most 1024 bytes"},
        {{"model.safetensors.index.json", "{'weight_map':{", "'%1$d':'%1$d',", 10000, "'':'x'}}"},
         "at most 10000"},
        {{"model.safetensors.index.json", "{'weight_map':{", "'%1$d':'%1$d',", 1900000, "'':'x'}}"},
         "at most 10000"},
        {{"config.json", "{", "'%d':{},", 249000, "'x':" EIGHT("[[[[")}, "nested at most 32 deep"},
        {{"config.json", "{'a':[", "0,", 2000000, "0]}"}, "2000000 values"},
        {{"config.json", GPTQ_CONFIG "'dynamic':{", "'%d':{},", 20000, "'':{}}}}"},
         "at most 20000 regular expressions"},
        // Every layer is tried against each of these.
        {{"config.json", "{'compression_config':{'ignore':[", "'Linear',", 20000, "'Linear']}}"},
         "at most 20000 regular expressions and classes"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        // Settings are judged after the weights, and an index only without them.
        write_tensors(WEIGHTS, "");
        if (strstr(cases[i].file.path, "index"))
            assert_false(remove(WEIGHTS));
        write_long(cases[i].file);
        assert_refused_cheaply(cases[i].words);
    }
    assert_false(truncate("config.json", 100000001));
    assert_refused_cheaply("at most 100000000 bytes");
}

static void accepts_a_file_at_the_limits(void **state)
{
    (void)state;
    write_long((struct long_file){
        WEIGHTS, "{'__metadata__':{'a':'\\'" EIGHT("[[[[[") "'},'", "x", 1024,
        "':{'dtype':'U8','shape':[0,1,1,1,1,1,1,1],'more':[" EIGHT("1,") "1],"
                                                                         "'data_offsets':[0,0]}}"});
    write_long((struct long_file){"config.json", "{'b':{'shape':[" EIGHT("1,") "1]},'a':", "[", 31,
                                  "0" EIGHT("]]]") "]]]]]]]}"});
    mircuda_checkpoint *checkpoint = open_checkpoint(".");
    assert_int_equal(strlen(mircuda_checkpoint_tensor_name(checkpoint, 0)), 1024);
    mircuda_checkpoint_close(checkpoint);
}

// Makes `count` shards of the file 0.safetensors.
static void link_shards(int count)
{
    for (int i = 1; i < count; i++) {
        char name[32];
        snprintf(name, sizeof name, "%d.safetensors", i);
        assert_false(symlink("0.safetensors", name));
    }
}

static void refuses_too_many_tensors_over_all_shards(void **state)
{
    (void)state;
    write_long((struct long_file){"0.safetensors", "{", USUAL_TENSOR, 230000, "'':{}}"});
    link_shards(9);
    assert_refused_cheaply("at most 2000000 tensors");
}

static void refuses_too_many_bytes_of_headers(void **state)
{
    (void)state;
    write_long((struct long_file){"0.safetensors", "{", "%100d", 1000, "}"});
    link_shards(5000);
    assert_refused_cheaply("500000000 bytes of headers");

    const uint64_t length = 100000001;
    FILE *file = create_file("0.safetensors");
    fwrite(&length, sizeof length, 1, file);
    assert_false(fclose(file) || truncate("0.safetensors", sizeof length + length));
    assert_refused_cheaply("a header of 2 to 100000000 bytes");
}

// Punctuation at random is what the processor predicts worst. The last shard is nested too deep.
static void refuses_headers_that_are_slow_to_scan(void **state)
{
    (void)state;
    enum { SHARD_BYTES = 4000000, SHARDS = 124 };
    static const struct {
        unsigned spacing;
        const char *words;
    } cases[] = {{1, "at most 48000000 quotes"},
                 {4, "at most 48000000 quotes"},
                 {11, "nested at most 32 deep"}};
    static char text[SHARD_BYTES + 1];
    write_header("z.safetensors", EIGHT("[[[[["), 0);
    link_shards(SHARDS);
    unsigned seed = 1;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        for (int at = 0; at < SHARD_BYTES; at++)
            text[at] = rand_r(&seed) % cases[i].spacing ? 'x' : "'\\,"[rand_r(&seed) % 3];
        write_header("0.safetensors", text, 0);
        assert_refused_cheaply(cases[i].words);
    }
}

static void ten_times_the_tensors_cost_about_ten_times_as_much(void **state)
{
    (void)state;
    if (under_a_sanitizer())
        skip();
    struct cost costs[2];
    for (int i = 0; i < 2; i++) {
        write_long((struct long_file){WEIGHTS, "{", USUAL_TENSOR, i ? 160000 : 16000,
                                      "'':" EMPTY_TENSOR "}"});
        costs[i] = cost_of_opening();
    }
    mircuda_checkpoint_close(open_checkpoint("."));
    assert_true(costs[1].seconds < 30 * costs[0].seconds);
    assert_true(costs[1].megabytes < 12 * costs[0].megabytes);
}

// To search the list again for each entry would run into the test's timeout.
static void reads_many_overrides_beside_many_quantizers(void **state)
{
    (void)state;
    char *start = repeat(GPTQ_CONFIG "'meta':{'quantizer':[", "'',", 1000000, "'']},'dynamic':{");
    write_long((struct long_file){"config.json", start, "'%d':{},", 19000, "'l':{'bits':4}}}}"});
    free(start);
    write_tensors(WEIGHTS, "l.qweight:I32:8,16 l.scales:F16:2,16 l.qzeros:I32:2,2=77777777");
    mircuda_checkpoint *checkpoint = open_checkpoint(".");
    assert_ok(mircuda_checkpoint_matrix(checkpoint, "l", mircuda_matrix()));
    mircuda_checkpoint_close(checkpoint);
}

// Anything quadratic in the tensors or in the per-path entries would run into the test's timeout.
static void opens_160000_tensors(void **state)
{
    (void)state;
    enum { LAYERS = 80000 };
    char *tensors = repeat("", "%1$d.weight:F8_E4M3:1,1 %1$d.weight_scale:F32:1 ", LAYERS, "");
    char *settings = repeat("'quant_method':'compressed-tensors','format':'float-quantized',"
                            "'config_groups':{'a':{'weights':{'num_bits':8},'targets':[",
                            "'%d',", LAYERS, "'']}}");
    write_checkpoint(settings, tensors);
    free(settings);
    free(tensors);
    mircuda_checkpoint *checkpoint = open_checkpoint(".");
    assert_int_equal(mircuda_checkpoint_layer_count(checkpoint), LAYERS);
    for (int i = 0; i < LAYERS; i++)
        assert_ok(mircuda_checkpoint_matrix(
            checkpoint, mircuda_checkpoint_layer_name(checkpoint, i), mircuda_matrix()));
    mircuda_checkpoint_close(checkpoint);
}

#define EXPERT_TENSORS(name) "b.%1$d.switch_mlp." name ".weight:F16:2,1,1 "

static void reads_40000_blocks(void **state)
{
    (void)state;
    enum { BLOCKS = 40000 };
    char *tensors = repeat("",
                           "b.%1$d.gate.weight:F16:2,1 " EXPERT_TENSORS("gate_proj")
                               EXPERT_TENSORS("up_proj") EXPERT_TENSORS("down_proj"),
                           BLOCKS, "");
    write_tensors("model.safetensors", tensors);
    free(tensors);
    write_text("config.json", "{'model_type':'mixtral','hidden_size':1,'intermediate_size':1,"
                              "'num_local_experts':2,'num_experts_per_tok':1}");
    mircuda_checkpoint *checkpoint = open_checkpoint(".");
    assert_int_equal(mircuda_checkpoint_block_count(checkpoint), BLOCKS);
    struct mircuda_block block = {sizeof block};
    for (int i = 0; i < BLOCKS; i++)
        assert_ok(mircuda_checkpoint_block(checkpoint, mircuda_checkpoint_block_name(checkpoint, i),
                                           &block));
    mircuda_checkpoint_close(checkpoint);
}

// Six parts, each with a header of nearly 100 MB that is an array of 4,000,000 strings.
static void refuses_too_many_bytes_of_gguf_headers(void **state)
{
    (void)state;
    for (int part = 0; part < 6; part++) {
        char path[32], keys[64];
        sprintf(path, "m-%05d-of-00006.gguf", part + 1);
        sprintf(keys, "split.no:2=%d split.count:2=6 a:8=[]", part);
        write_gguf(path, keys, "");
        FILE *file = fopen(path, "r+");
        const uint64_t count_and_first_length[] = {4000000, 67000000};
        assert_false(fseek(file, -8, SEEK_END));
        fwrite(count_and_first_length, sizeof count_and_first_length, 1, file);
        assert_false(fclose(file) || truncate(path, 100000000));
    }
    assert_refused_cheaply("bytes of headers in all files");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        folder_test(refuses_a_file_past_the_limits),
        folder_test(accepts_a_file_at_the_limits),
        folder_test(refuses_too_many_tensors_over_all_shards),
        folder_test(refuses_too_many_bytes_of_headers),
        folder_test(refuses_too_many_bytes_of_gguf_headers),
        folder_test(refuses_headers_that_are_slow_to_scan),
        folder_test(ten_times_the_tensors_cost_about_ten_times_as_much),
        folder_test(reads_many_overrides_beside_many_quantizers),
        folder_test(opens_160000_tensors),
        folder_test(reads_40000_blocks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
