// Untrusted JSON through json-c: parsing within limits, and fields of a given type.
#ifndef MC_JSON_FIELDS_H
#define MC_JSON_FIELDS_H

#include <json.h>

#include "checkpoint/json_limits.h"

// Each gives an object, which the caller releases. A file that does not exist gives NULL.
mircuda_status mc_json_parse(struct mc_json_text text, json_object **object);
mircuda_status mc_json_load(const char *path, enum mc_json_kind kind, json_object **object);

mircuda_status mc_json_expect(const char *name, json_object *value, json_type type);

// In the readers below, `keys` is a key or several spellings of it ("bits|wbits"), which must not
// disagree. An absent or null field leaves `*value` as it was, and `object` may be NULL.
// They change nothing in `object`, so threads may share it.
mircuda_status mc_json_field(json_object *object, const char *keys, json_type type,
                             json_object **value);
mircuda_status mc_json_bool(json_object *object, const char *keys, bool *value);
mircuda_status mc_json_positive(json_object *object, const char *keys, float *value);

// The field must be there if `*value` starts as MC_REQUIRED.
enum { MC_REQUIRED = INT_MIN };
mircuda_status mc_json_int(json_object *object, const char *keys, int *value);
mircuda_status mc_json_count(json_object *object, const char *keys, int least, int most,
                             int *count);

// Two positive sizes, such as the rows and inputs of an FP8 block.
mircuda_status mc_json_pair(json_object *object, const char *keys, int *first, int *second);

// The string's place in `choices` ("int|float"), whatever its case. Any other is unsupported.
// `value` may be NULL.
mircuda_status mc_json_choice(json_object *object, const char *keys, const char *choices,
                              int *value);

// The same place for a value at hand, or -1.
int mc_json_place(json_object *value, const char *list);

// Whether `list` ("a|b") has `word`, in the same case.
bool mc_listed(const char *list, const char *word);

// Whether `object` has any of `keys`.
bool mc_json_has(json_object *object, const char *keys);

// Whether `value` is the string `word`, whatever its case.
bool mc_json_is(json_object *value, const char *word);

#endif
