#include "checkpoint/fixture.h"

FILE *create_file(const char *path)
{
    remove(path); // some file systems flush a file that is rewritten in place, which is slow
    FILE *file = fopen(path, "wb");
    if (!file)
        stop_test("cannot create %s", path);
    return file;
}

static FILE *create(const char *path, const char *text, bool with_length)
{
    FILE *file = create_file(path);
    const uint64_t length = strlen(text);
    fwrite(&length, sizeof length, with_length, file);
    for (; *text; text++)
        fputc(*text == '\'' ? '"' : *text, file);
    return file;
}

void write_text(const char *path, const char *text)
{
    assert_int_equal(fclose(create(path, text, false)), 0);
}

void write_header(const char *path, const char *header, size_t data_bytes)
{
    FILE *file = create(path, header, true);
    while (data_bytes--)
        fputc(0, file);
    assert_int_equal(fclose(file), 0);
}

static void add_tensor(char *tensor, FILE *header, FILE *data)
{
    const char *name = strsep(&tensor, ":"), *dtype = strsep(&tensor, ":");
    char *shape = strsep(&tensor, "=");
    size_t bytes = 1; // also for a type that mircuda does not know
    for (mircuda_dtype known = 1; known < MIRCUDA_DTYPE_COUNT; known++)
        if (!strcmp(dtype, mircuda_dtype_name(known)))
            bytes = mircuda_dtype_size(known);
    for (char *at = shape; *at; at += *at == ',')
        bytes *= strtoul(at, &at, 10);
    fprintf(header, ",'%s':{'dtype':'%s','shape':[%s],'data_offsets':[%ld,%zu]}", name, dtype,
            shape, ftell(data), ftell(data) + bytes);
    for (char *at = tensor; bytes;) {
        const uint32_t word = at ? strtoul(at, &at, 16) : 0;
        at = at && *at ? at + 1 : tensor;
        bytes -= fwrite(&word, 1, bytes < sizeof word ? bytes : sizeof word, data);
    }
}

void write_tensors(const char *path, const char *tensors)
{
    char *list = strdup(tensors), *header_text, *data_bytes;
    size_t header_size, data_size;
    FILE *header = open_memstream(&header_text, &header_size);
    FILE *data = open_memstream(&data_bytes, &data_size);
    fputs("{'__metadata__':{'format':'pt'}", header);
    for (char *tensor = strtok(list, " "); tensor; tensor = strtok(NULL, " "))
        add_tensor(tensor, header, data);
    fputs(ftell(header) % 2 ? "} " : "}", header);
    fclose(header);
    fclose(data);

    FILE *file = create(path, header_text, true);
    fwrite(data_bytes, 1, data_size, file);
    assert_int_equal(fclose(file), 0);
    free(list);
    free(header_text);
    free(data_bytes);
}

static void put_number(FILE *file, uint64_t number, size_t bytes)
{
    fwrite(&number, 1, bytes, file);
}

static void put_string(FILE *file, const char *text)
{
    put_number(file, strlen(text), 8);
    fputs(text, file);
}

static size_t count_items(const char *list, char separator)
{
    size_t count = *list != 0;
    for (; *list; list++)
        count += *list == separator;
    return count;
}

static void put_key(FILE *file, char *key)
{
    enum { F32 = 6, STRING = 8, ARRAY = 9, F64 = 12 };
    static const uint8_t sizes[] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8, 0};
    put_string(file, strsep(&key, ":"));
    const long type = strtol(strsep(&key, "="), NULL, 10);
    const bool array = *key == '[';
    if (array)
        put_number(file, ARRAY, 4);
    put_number(file, type, 4);
    if (array) {
        key[strlen(key) - 1] = 0;
        put_number(file, count_items(++key, ','), 8);
    }
    for (const char *value; key && *key && (value = strsep(&key, ","));)
        if (type == STRING)
            put_string(file, value);
        else if (type == F32)
            fwrite(&(float){strtof(value, NULL)}, sizeof(float), 1, file);
        else if (type == F64)
            fwrite(&(double){strtod(value, NULL)}, sizeof(double), 1, file);
        else
            put_number(file, strtoull(value, NULL, 10), sizes[type]);
}

// Returns the tensor's bytes. Types that are neither quantized nor F32 or F16 take one an element.
static size_t put_listed(FILE *file, char *tensor, size_t offset)
{
    put_string(file, strsep(&tensor, ":"));
    const int type = (int)strtol(strsep(&tensor, ":"), NULL, 10);
    int32_t weights, bytes;
    if (!mircuda_format_block(MIRCUDA_FORMAT_GGUF + type, &weights, &bytes)) {
        weights = 1;
        bytes = type == 0 ? 4 : type == 1 ? 2 : 1;
    }
    const size_t rank = count_items(tensor, ',');
    size_t shape[MIRCUDA_MAX_RANK], elements = 1;
    for (size_t i = 0; i < rank; i++)
        elements *= shape[rank - 1 - i] = strtoul(strsep(&tensor, ","), NULL, 10);
    put_number(file, rank, 4);
    fwrite(shape, sizeof *shape, rank, file);
    put_number(file, type, 4);
    put_number(file, offset, 8);
    return elements / weights * bytes;
}

void write_gguf(const char *path, const char *keys, const char *tensors)
{
    const char *stated = strstr(keys, "general.alignment:4=");
    const long alignment = stated ? strtol(strchr(stated, '=') + 1, NULL, 10) : 32;
    char *key_list = strdup(keys), *tensor_list = strdup(tensors), *data_bytes;
    size_t data_size;
    FILE *file = create_file(path), *data = open_memstream(&data_bytes, &data_size);
    fputs("GGUF", file);
    put_number(file, 3, 4);
    put_number(file, count_items(tensors, ' '), 8);
    put_number(file, count_items(keys, ' '), 8);
    for (char *key = strtok(key_list, " "); key; key = strtok(NULL, " "))
        put_key(file, key);
    int place = 1;
    for (char *tensor = strtok(tensor_list, " "); tensor; tensor = strtok(NULL, " "), place++) {
        while (ftell(data) % alignment)
            fputc(0, data);
        for (size_t bytes = put_listed(file, tensor, ftell(data)); bytes--;)
            fputc(place, data);
    }
    fclose(data);
    while (*tensors && ftell(file) % alignment)
        fputc(0, file);
    fwrite(data_bytes, 1, data_size, file);
    assert_int_equal(fclose(file), 0);
    free(key_list);
    free(tensor_list);
    free(data_bytes);
}

void write_checkpoint(const char *settings, const char *tensors)
{
    char *config;
    assert_true(asprintf(&config, "{'quantization_config':{%s}}", settings) > 0);
    write_text("config.json", config);
    free(config);
    write_tensors("model.safetensors", tensors);
}

mircuda_checkpoint *open_checkpoint(const char *path)
{
    mircuda_checkpoint *checkpoint;
    assert_ok(mircuda_checkpoint_open(path, &checkpoint));
    return checkpoint;
}

void assert_open_refused(const char *path, mircuda_status status, const char *words)
{
    mircuda_checkpoint *checkpoint;
    assert_refused(mircuda_checkpoint_open(path, &checkpoint), status, words);
    assert_null(checkpoint);
}

void assert_block_is(const struct mircuda_block *b, const char *expected)
{
    static const char *const activations[] = {"",         " silu",  " gelu",
                                              " clamped", " relu2", " clamped_silu"};
    static const char *const scorings[] = {"", " sigmoid", " sqrt_softplus"};
    const struct mircuda_routing *r = &b->routing;
    const struct {
        const char *format;
        double value;
    } fields[] = {
        {scorings[r->scoring], true},
        {" groups=%g", r->groups},
        {" top_groups=%g", r->top_groups},
        {" best_two", r->groups_by_best_two},
        {" renormalize", r->renormalize},
        {" score_scale=%g", r->score_scale},
        {" weight_scale=%g", r->weight_scale},
        {" choice_bias=%g", b->choice_bias.data ? r->choice_bias_dtype : 0},
        {" expert_scale=%g", b->expert_scale.data ? r->expert_scale_dtype : 0},
        {" norm=%g", b->router_norm_weight.data ? b->norm_epsilon : 0},
        {" router_bias", !!b->router.bias.data},
        {" token_experts=%g", b->token_experts.shape[0]},
        {" on_input", b->weight_on_input},
        {activations[b->activation], true},
        {" limit=%g", b->activation_limit},
        {" shared=%g", b->shared.up.outputs},
        {" shared_gate", b->shared_gate.format},
    };
    char text[256] = "";
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++)
        if (fields[i].value != 0)
            sprintf(text + strlen(text), fields[i].format, fields[i].value);
    assert_string_equal(text, expected);
    assert_true(r->struct_size == sizeof *r && r->experts == 8 && r->top_k == 2);
}
