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
