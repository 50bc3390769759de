/* The few parts of onnxruntime's C API that a custom operator needs. Its wheel has no header.
 *
 * The API is a table of functions that only ever grows at its end, so each function is found by its place there.
 */
#include <stddef.h>
#include <stdint.h>

enum { ORT_VERSION = 16, ORT_FAIL = 1, ORT_FLOAT = 1 };

typedef void *Status; /* NULL for success */
typedef void (*Function)(void);

typedef struct {
    const Function *(*table)(uint32_t version);
} ApiBase;

static const Function *ort_table;

#define ORT(place, ...) ((Status (*)(__VA_ARGS__))ort_table[place])
#define ort_status ORT(0, int, const char *)
#define ort_new_domain ORT(26, const char *, void **)
#define ort_add_operator ORT(27, void *, const void *)
#define ort_add_domain ORT(28, void *, void *)
#define ort_data ORT(51, const void *, float **)
#define ort_rank ORT(61, const void *, size_t *)
#define ort_dimensions ORT(62, const void *, int64_t *, size_t)
#define ort_element_count ORT(64, const void *, size_t *)
#define ort_shape ORT(65, const void *, void **)
#define ort_integer_attribute ORT(86, const void *, const char *, int64_t *)
#define ort_input ORT(90, const void *, size_t, const void **)
#define ort_output ORT(91, void *, size_t, const int64_t *, size_t, void **)
#define ort_release_shape ((void (*)(void *))ort_table[99])

#define ORT_TRY(call) \
    for (Status status = (call); status;) return status

/* An OrtCustomOp of this version. onnxruntime does not call the functions that are left NULL. */
typedef struct {
    uint32_t version;
    Function create_without_status;
    const char *(*name)(const void *op);
    const char *(*provider)(const void *op);
    int (*input_type)(const void *op, size_t index);
    size_t (*input_count)(const void *op);
    int (*output_type)(const void *op, size_t index);
    size_t (*output_count)(const void *op);
    Function compute_without_status;
    void (*destroy)(void *kernel);
    int (*input_is_optional)(const void *op, size_t index);
    int (*output_is_optional)(const void *op, size_t index);
    int (*input_memory)(const void *op, size_t index);
    Function for_variadic_operators[4];
    Status (*create)(const void *op, const void *api, const void *info, void **kernel);
    Status (*compute)(void *kernel, void *context);
} Operator;
